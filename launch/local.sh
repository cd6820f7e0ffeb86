#!/usr/bin/env bash
# Run jaxntp as several processes on this machine's CPU, joined over loopback: a rehearsal for many hosts.
#
#   launch/local.sh [OPTION...] -- COMMAND [ARGUMENT...]
#   launch/local.sh --processes 2 --devices 2 -- train mesh.fsdp=2 --out runs/rehearsal
#
#   --processes N   how many (default: 2)
#   --devices N     CPU devices in each (default: 1)
#   --port PORT     where process 0 listens (default: a free one)
#   --extra NAME    install this checkout with an extra, such as wandb, and run that; may be repeated
#   --venv FOLDER   the environment that --extra makes or reuses (default: .venv-local in this checkout)
#   --env NAME[=VALUE]  a variable for the command, which also gets all that are exported here; may be repeated
#   --dry-run       print the commands and run none
#
# Without --extra it runs the jaxntp on PATH, or else the one in this checkout's .venv.
# Ctrl-C and SIGTERM reach every process.
set -euo pipefail
# shellcheck source=parts/common.sh
. "$(dirname "$0")/parts/common.sh"

processes=2 devices=1 port='' venv=$root/.venv-local program=jaxntp

option() {
  case $1 in
    --processes) processes=$2 ;;
    --devices) devices=$2 ;;
    --port) port=$2 ;;
    --venv) venv=$2 ;;
    *) return 1 ;;
  esac
}

parse '--processes --devices --port --venv' "$@"
require_words
require_count --processes "$processes" 1
require_count --devices "$devices" 1
: "${port:=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')}"
require_count --port "$port" 1
((port < 65536)) || fail "--port must be below 65536, not $port."
if [[ -n $extras ]]; then
  make_environment "$venv" "$root" "${extras#,}"
  program=$venv/bin/jaxntp
else
  PATH=$PATH:$root/.venv/bin
  need jaxntp "Install it: pip install $(quote "$root")"
fi
act export JAX_PLATFORMS=cpu "JAX_NUM_CPU_DEVICES=$devices"

if ! joins_hosts; then
  say "${words[0]} runs as one process"
  act_with_variables exec "$program" "${words[@]}"
  exit
fi

running='' status=0

# shellcheck disable=SC2086  # a list of process ids
signal_all() { kill -s "$1" $running 2>/dev/null || true; }

trap 'signal_all INT' INT
trap 'signal_all TERM' TERM HUP
# Job control gives each process a group of its own, so that one Ctrl-C arrives once, and is not ignored.
set -m
for ((id = 0; id < processes; id++)); do
  command=("$program" "${words[0]}"
    --coordinator "127.0.0.1:$port" --processes "$processes" --process-id "$id" "${words[@]:1}")
  if $dry_run; then
    printf '%s &\n' "$(act_with_variables "${command[@]}")"
  else
    act_with_variables exec "${command[@]}" </dev/null &
    running="$running $!"
  fi
done
set +m
$dry_run && echo wait

# The first failure is the cause of the others. Those left would wait minutes for a peer that has gone.
while [[ -n $running ]]; do
  sleep 0.1 || true
  alive=''
  for pid in $running; do
    if kill -0 "$pid" 2>/dev/null; then
      alive="$alive $pid"
    else
      wait "$pid" || { ended=$? && ((status)) || status=$ended failed_at=$SECONDS; }
    fi
  done
  running=$alive
  if ((status && SECONDS - ${failed_at:-0} > ${JAXNTP_GRACE_SECONDS:-15})); then signal_all KILL; fi
done
exit "$status"
