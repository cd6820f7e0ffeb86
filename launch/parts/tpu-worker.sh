#!/usr/bin/env bash
# What tpu.sh runs on each worker:
#   install SOURCE EXTRAS [gs://PATH...] | run ATTEMPT LAST_RESORT COMMAND [ARGUMENT...] | stop
#
# The command outlives its ssh connection and holds `lock` while it lives. gcloud repeats a command when the
# connection drops, so a `run` that was started before, or finds its command running, only follows it.
# LAST_RESORT, unless empty, is a shell command that deletes the slice. See `outlive`.
set -euo pipefail
cd "$(dirname "$0")"
[[ $1 == outlive ]] || exec 9>lock

install() {
  local requirement="jaxntp[$2] @ $1"
  if ! flock --nonblock 9; then
    echo "jaxntp is running on $HOSTNAME, so it is not installed again." >&2
    return
  fi
  [[ $1 == git+* ]] || requirement="jaxntp[$2] @ file://$PWD/$1"
  # The images' own Python may be too old. uv fetches another if it must.
  [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --target tools uv
  [[ -x venv/bin/python ]] || tools/bin/uv venv --quiet --python 3.12 venv
  tools/bin/uv pip install --quiet --python venv/bin/python --reinstall-package jaxntp "$requirement"
  (($# == 2)) || gcloud storage cp --recursive --no-clobber "${@:3}" files/
}

start() {
  echo "$attempt" >attempt
  printf '%s\0' "$@" >arguments
  rm -f status pid
  [[ ! -e log ]] || cat log >>earlier.log
  : >log
  setsid --fork bash tpu-worker.sh outlive "$last_resort" "$@" <variables >>log 2>&1
}

# Runs the command, with the variables that its input holds.
# If after that no launcher starts another or deletes the slice, the launcher is dead.
outlive() {
  local status=0 own
  # shellcheck disable=SC2016  # for the inner shell to expand
  bash -c 'echo $$ >pid
    while IFS= read -rd ""; do export "$REPLY"; done
    cd files && exec ../venv/bin/jaxntp "$@" </dev/null 9>&-' jaxntp "${@:2}" || status=$?
  own=$(<pid)
  echo "$status" >status
  exec 9>&- >>last-resort.log 2>&1
  SECONDS=0
  while [[ -n $1 && $(cat pid) == "$own" ]]; do
    if ((SECONDS >= ${JAXNTP_ABANDONED_SECONDS:-7200})); then
      sh -c "$1" && return
      SECONDS=0
    fi
    sleep 1
  done
}

run() {
  attempt=$1 last_resort=$2
  shift 2
  if flock --nonblock 9; then
    [[ -e attempt && $(<attempt) == "$attempt" ]] || start "$@"
  elif printf '%s\0' "$@" | cmp --silent - arguments; then
    echo "$attempt" >attempt
  else
    rm -f variables
    echo "Another jaxntp command is running on $HOSTNAME. End it with: tpu.sh stop" >&2
    exit 2
  fi
  rm -f variables # they may be secrets, and the launcher sends them again before every start
  exec 9>&-
  flock --shared lock true &
  tail --lines=+1 --follow --sleep-interval=0.1 "--pid=$!" log
  # No status means that the worker was rebooted under the command.
  [[ -s status ]] || exit 1
  exit "$(<status)"
}

stop() {
  flock --nonblock 9 && return
  kill -s INT "$(<pid)"
  flock --timeout 600 9
}

"$@"
