#!/usr/bin/env bash
# Run jaxntp on every worker of a Cloud TPU slice, and make the slice again whenever it is preempted.
#
#   launch/tpu.sh ACTION NAME --zone ZONE [OPTION...] [-- COMMAND [ARGUMENT...]]
#   launch/tpu.sh run pod --zone us-west4-a --type v5e-64 --spot --copy gs://BUCKET/corpus -- \
#       train llama-1b data.train=corpus --out gs://BUCKET/runs/1b
#
#   create    queue for the slice, unless it exists, and wait for it
#   install   put jaxntp and the --copy files on every worker
#   run       create, install, run the command and follow its log; if it is running already, follow it
#   stop      make the command save and exit, as Ctrl-C in `run` does
#   delete    give the slice up. Nothing else does, and it is billed until then
#
#   --zone ZONE
#   --project PROJECT   (default: gcloud's)
#   --type TYPE         such as v4-32, v5e-256, v5p-64 or v6e-16; needed whenever the slice has to be made
#   --spot              ask for Spot VMs, which may be preempted
#   --create-flag=FLAG  one more flag for `queued-resources create`, such as --create-flag=--reserved; may be repeated
#   --source FROM       a checkout, or git+https://HOST/jaxntp.git@COMMIT (default: this checkout)
#   --copy PATH         a file or folder, here or in gs://, that the command reads by its last name; may be repeated
#   --restarts N        restarts after failures on one slice; preemptions do not count (default: 3)
#   --dry-run           print the commands and run none
set -euo pipefail
# shellcheck source=parts/common.sh
. "$(dirname "$0")/parts/common.sh"

action='' name='' zone='' type='' source=$root restarts=3 stage=''
where=() create_flags=() copies=() downloads=()
pause=${JAXNTP_POLL_SECONDS:-30}

option() {
  case $1 in
    --zone) zone=$2 where+=("--zone=$2") ;;
    --project) where+=("--project=$2") ;;
    --type) type=${2/#v5e-/v5litepod-} ;;
    --spot) create_flags+=(--spot) ;;
    --create-flag) create_flags+=("$2") ;;
    --source) source=$2 ;;
    --copy)
      [[ -e $2 || $2 == gs://?* ]] || fail "There is no '$2' to copy."
      if [[ $2 == gs://* ]]; then downloads+=("${2%/}"); else copies+=("${2%/}"); fi
      ;;
    --restarts) restarts=$2 ;;
    -*) return 1 ;;
    *) if [[ -z $action ]]; then action=$1; elif [[ -z $name ]]; then name=$1; else return 1; fi ;;
  esac
}

runtime() {
  case $type in
    v4-[1-9]*) echo tpu-ubuntu2204-base ;;
    v5litepod-[1-9]*) echo v2-alpha-tpuv5-lite ;;
    v5p-[1-9]*) echo v2-alpha-tpuv5 ;;
    v6e-[1-9]*) echo v2-alpha-tpuv6e ;;
    *) fail "Making the slice $name needs a --type such as v4-32, v5e-256, v5p-64 or v6e-16${type:+, not $type}." ;;
  esac
}

# Empty if there is no such slice. `list` tells that apart from a failure to ask, which `describe` does not.
slice_state() {
  gcloud compute tpus queued-resources list "${where[@]}" '--format=value(name.basename(),state.state)' |
    awk -v "name=$name" '$1 == name { print $2 }'
}

# The same, for when hours of work depend on it: an outage of the network or the API is waited out.
slice_state_patiently() {
  until slice_state; do
    say "cannot ask after $name; trying again"
    sleep "$pause"
  done
}

request_slice() {
  local version
  version=$(runtime)
  act gcloud compute tpus queued-resources create "$name" "${where[@]}" "--node-id=$name" \
    "--accelerator-type=$type" "--runtime-version=$version" ${create_flags[@]+"${create_flags[@]}"}
}

delete_slice() {
  act gcloud compute tpus queued-resources delete "$name" "${where[@]}" --force --quiet
}

create_slice() {
  local state='' shown='' requested=false
  if $dry_run; then
    request_slice
    return
  fi
  state=$(slice_state)
  while [[ $state != ACTIVE ]]; do
    case $state in
      '')
        ! $requested || fail "The request for $name has been deleted."
        request_slice
        requested=true
        ;;
      SUSPENDED | FAILED)
        [[ $state == SUSPENDED ]] || ! $requested ||
          fail "The request for $name failed. See why: gcloud compute tpus queued-resources describe $name ${where[*]}"
        runtime >/dev/null
        delete_slice
        request_slice
        requested=true
        ;;
      "$shown") ;;
      *) say "$name is $state" && shown=$state ;;
    esac
    sleep "$pause"
    state=$(slice_state_patiently)
  done
}

# Made once, so that a slice made after a preemption gets the same code, whatever has been edited since.
stage_files() {
  local temporary=${TMPDIR:-/tmp}/tmp.XXXXXX
  $dry_run || temporary=$(mktemp -d)
  # shellcheck disable=SC2064  # the name is known now and gone by the time of the trap
  $dry_run || trap "rm -rf $(quote "$temporary")" EXIT
  stage=$temporary/jaxntp-launch
  act mkdir -p "$stage/files"
  act cp "$root/launch/parts/tpu-worker.sh" "$stage"
  ((${#copies[@]} == 0)) || act cp -RL -- "${copies[@]}" "$stage/files"
  if [[ -d $source ]]; then
    act tar -czf "$stage/source.tar.gz" --exclude __pycache__ -C "$source" \
      jaxntp configs setup.cfg pyproject.toml README.md
    source=source.tar.gz
  fi
}

on_workers() {
  # Without the keep-alives, ssh would wait for hours on a worker that has vanished.
  act gcloud compute tpus tpu-vm ssh "$name" "${where[@]}" --worker=all --ssh-flag=-oServerAliveInterval=30 \
    "--command=$(quote bash jaxntp-launch/tpu-worker.sh "$@")"
}

install_on_workers() {
  act gcloud compute tpus tpu-vm scp --recurse "$stage" "$name:" "${where[@]}" --worker=all &&
    on_workers install "$source" ${downloads[@]+"${downloads[@]}"}
}

interrupt() {
  trap - INT
  say "stopping the command on $name"
  on_workers stop || true
  leave 130
}

leave() {
  $dry_run || say "$name is billed until you run: $(quote "$0" delete "$name" "${where[@]}")"
  exit "$1"
}

run_until_done() {
  local failures=0 attempt=0 status state
  trap interrupt INT
  while true; do
    create_slice
    status=1 attempt=$((attempt + 1))
    if install_on_workers; then
      status=0
      on_workers run "$$-$RANDOM-$attempt" "${words[0]}" --cluster tpu "${words[@]:1}" || status=$?
    fi
    # Finished, a mistake that a restart would repeat, or stopped on purpose.
    case $status in 0 | 2 | 130) leave "$status" ;; esac
    sleep "$pause"
    state=$(slice_state_patiently)
    case $state in
      '') fail "$name has been deleted. The same command makes it again and resumes." ;;
      ACTIVE)
        ((++failures <= restarts)) || { say "giving up after $restarts restarts" && leave "$status"; }
        say "the command ended with status $status; restart $failures of $restarts"
        ;;
      *)
        say "$name was preempted ($state); making it again"
        failures=0
        ;;
    esac
  done
}

parse '--zone --project --type --create-flag --source --copy --restarts' "$@"
[[ $action =~ ^(create|install|run|stop|delete)$ ]] || fail "Begin with create, install, run, stop or delete. See --help."
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || fail "Name the slice after '$action', in lower-case letters, digits and hyphens."
[[ -n $zone ]] || fail "Give the slice's --zone."
[[ -z $type ]] || runtime >/dev/null
require_count --restarts "$restarts" 0
source=$(resolve_source "$source")
if [[ $action == run ]]; then
  require_words
  [[ ! ${words[0]} =~ ^(train|sweep)$ || " ${words[*]}" =~ \ --out[\ =]gs:// ]] ||
    fail "Give ${words[0]} --out gs://BUCKET/RUN. Workers share no disk, and theirs go with the slice."
  [[ ! " ${words[*]}" =~ \ (data\.(train|test)=|--data[\ =])gs:// ]] ||
    fail "jaxntp reads data from each worker's disk. Give --copy gs://BUCKET/corpus, and then data.train=corpus."
elif ((${#words[@]})); then
  fail "Only 'run' takes a command."
fi
need gcloud "Install the Google Cloud CLI and run: gcloud init"

case $action in
  create) create_slice ;;
  install)
    stage_files
    install_on_workers
    ;;
  run)
    stage_files
    run_until_done
    ;;
  stop) on_workers stop ;;
  delete) delete_slice ;;
esac
