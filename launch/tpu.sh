#!/usr/bin/env bash
# Run jaxntp on every worker of a Cloud TPU slice, and make the slice again whenever it is preempted.
#
#   launch/tpu.sh ACTION NAME --zone ZONE [OPTION...] [-- COMMAND [ARGUMENT...]]
#   launch/tpu.sh run pod --zone us-west4-a --type v5e-64 --spot -- \
#       train llama-1b --data gs://BUCKET/corpus --out gs://BUCKET/runs/1b
#
#   create    queue for the slice, unless it exists, and wait for it
#   install   put jaxntp and the --copy files on every worker
#   run       create, install, run the command and follow its log; if it is running already, follow it.
#             A slice that `run` made is deleted when it ends, for whatever reason
#   stop      make the command save and exit, as Ctrl-C in `run` does
#   delete    give the slice up. One that `create` made is billed until then
#
#   --zone ZONE
#   --project PROJECT   (default: gcloud's)
#   --type TYPE         such as v4-32, v5e-256, v5p-64 or v6e-16; needed whenever the slice has to be made
#   --spot              ask for Spot VMs, which may be preempted
#   --keep              leave the slice running after `run`, even if `run` made it
#   --create-flag=FLAG  one more flag for `queued-resources create`, such as --create-flag=--reserved; may be repeated
#   --source FROM       a checkout, or git+https://HOST/jaxntp.git@COMMIT (default: this checkout)
#   --copy PATH         a file or folder, here or in gs://, that the command reads by its last name; may be repeated
#   --extra NAME        one more extra to install, such as wandb; may be repeated
#   --env NAME[=VALUE]  a variable for the command; may be repeated. Give a secret by its NAME alone, after exporting it
#   --restarts N        restarts after failures on one slice; preemptions do not count (default: 3)
#   --dry-run           print the commands and run none
set -euo pipefail
# shellcheck source=parts/common.sh
. "$(dirname "$0")/parts/common.sh"

action='' name='' zone='' project='' type='' source=$root restarts=3 keep=false temporary='' stage=''
where=() create_flags=() copies=() downloads=()
pause=${JAXNTP_POLL_SECONDS:-30}
patience=${JAXNTP_PATIENCE_POLLS:-120}
# A worker's boot disk has 100 GiB, and no flag makes it larger. The image and the installation need the rest.
room_gib=80

# What `leave` must undo: a slice that is ours to delete, a command that may be running on it, and a local process.
ours=false started=false child=''
state='' seen=false

option() {
  case $1 in
    --zone) zone=$2 where+=("--zone=$2") ;;
    --project) project=--project=$2 where+=("--project=$2") ;;
    --type) type=${2/#v5e-/v5litepod-} ;;
    --spot) create_flags+=(--spot) ;;
    --keep) keep=true ;;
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

# Bash would put off a signal until a command in the foreground has ended, which may take days.
interruptibly() {
  local status=0
  "$@" <&0 &
  child=$!
  wait "$child" || status=$?
  child=''
  return "$status"
}

rest() { interruptibly sleep "$pause"; }

# Nothing if there is no such slice. `list` tells that apart from a failure to ask, which `describe` does not.
listed() {
  gcloud compute tpus "$1" list "${where[@]}" "--format=value(name.basename(),$2)" |
    awk -v "name=$name" '$1 == name { print ($2 ? $2 : "STATE_UNSPECIFIED") ($3 == "USER" ? "_BY_USER" : "") }'
}

request_state() { listed queued-resources state.state,state.stateInitiator; }

# Sets `state`. A request stays ACTIVE while its node is repaired or lost, so then it is the node's, as NODE_READY.
look() {
  local node
  state=$(request_state) || return
  if [[ $state == ACTIVE* ]]; then
    node=$(listed tpu-vm state) || return
    state=NODE_${node:-ABSENT}
  fi
}

first_look() { look || fail "Cannot ask after $name. Check --zone, --project and gcloud auth."; }

# For when hours of work depend on it: an outage of the network or the API is waited out.
look_again() {
  until rest && look; do say "cannot ask after $name; trying again"; done
}

request_slice() {
  local version answer was_ours=$ours
  version=$(runtime)
  local command=(gcloud compute tpus queued-resources create "$name" "${where[@]}" "--node-id=$name"
    "--accelerator-type=$type" "--runtime-version=$version" ${create_flags[@]+"${create_flags[@]}"})
  $keep || [[ ! " ${words[*]-}" =~ \ --out[\ =] || " ${words[*]}" =~ \ --out[\ =]gs:// ]] ||
    fail "${words[0]} writes to a worker's disk, which would go with the slice. Add --keep."
  # Before asking: gcloud may fail, or be interrupted, after the request has been accepted.
  $keep || ours=true
  if $dry_run; then
    quote "${command[@]}"
    return
  fi
  say "asking for $name"
  answer=$("${command[@]}" 2>&1) && return
  say "$answer"
  if ! $was_ours && [[ $answer =~ ALREADY_EXISTS|already\ exists ]]; then
    ours=false
    fail "Something else has the name $name. Choose another, or run this again to use that slice."
  fi
}

deletion() { quote gcloud compute tpus queued-resources delete "$name" "${where[@]}" --force --quiet "$@"; }

# Until the slice is seen to be gone. gcloud's output is caught, since it would die of writing to a closed pipe.
delete_slice() {
  local failures=0 answer
  if $dry_run; then
    deletion
    return
  fi
  while true; do
    state=$(request_state 2>/dev/null) || state=unreachable
    [[ -n $state ]] || return 0
    say "deleting $name, which is $state"
    answer=$(eval "$(deletion)" 2>&1) && return 0 # in a trap, a bare return gives the status from before the trap
    # A request cannot be deleted between two states, and provisioning may take hours.
    if [[ ! $state =~ ^(CREATING|PROVISIONING|SUSPENDING|DELETING) ]]; then
      say "$answer"
      ((++failures < patience)) || return 1
    fi
    rest
  done
}

# Returns when the node is ready, after asking for it or replacing it if need be.
create_slice() {
  local shown='' requests=0 unready=0 retries=0 reason
  if $dry_run; then
    request_slice
    return
  fi
  # A slice that replaces another may be refused for a while, as its quota is still counted.
  if $seen; then retries=$restarts; else first_look; fi
  while [[ $state != NODE_READY ]]; do
    [[ $state == NODE_* ]] && ((++unready > patience)) && state=NODE_STUCK
    ! $seen || [[ -n $state && $state != DELETING* && $state != *_BY_USER ]] ||
      fail "$name has been deleted. The same command makes it again and resumes."
    case $state in
      '')
        ((requests++ <= retries)) || fail "The request for $name was not accepted."
        request_slice
        ;;
      FAILED* | SUSPENDED* | NODE_PREEMPTED | NODE_TERMINATED | NODE_STOPPED | NODE_UNKNOWN | NODE_STUCK)
        if [[ $state == FAILED* ]] && ((requests > retries)); then
          reason=$(gcloud compute tpus queued-resources describe "$name" "${where[@]}" \
            '--format=value(state.failedData.error.message)') || true
          fail "The request for $name failed: ${reason:-gcloud does not say why.}"
        fi
        runtime >/dev/null
        say "$name is $state; making it again"
        [[ $state == FAILED* ]] || requests=0
        delete_slice || fail "$name cannot be deleted, so it cannot be made again."
        state='' seen=false started=false unready=0
        continue
        ;;
      *)
        [[ $state == "$shown" ]] || say "$name is $state"
        shown=$state
        # One that was on its way out when we came is no loss.
        [[ $state == DELETING* || $state == *_BY_USER ]] || seen=true
        ;;
    esac
    look_again
  done
  seen=true
}

require_room() {
  local bytes=0 found path
  for path in ${copies[@]+"${copies[@]}"} ${downloads[@]+"${downloads[@]}"}; do
    if [[ $path != gs://* ]]; then
      # What is sent, which is more than a sparse or compressed file takes here.
      found=$(find -L "$(dirname -- "$path")/${path##*/}" -type f -exec ls -lnL {} + |
        awk '{ sum += $5 } END { printf "%.0f", sum }')
    elif $dry_run || ! found=$(gcloud storage du --summarize "$path" ${project:+"$project"}); then
      say "the size of $path has not been checked"
      continue
    fi
    bytes=$((bytes + ${found%%[!0-9]*} + 0))
  done
  ((bytes <= room_gib << 30)) ||
    fail "--copy brings $((bytes >> 30)) GiB, and a worker's boot disk has room for $room_gib." \
      "Copy less, or put the corpus on a data disk: see docs/hardware.md."
}

# They travel in a file that only its owner can read. On a command line, ps and gcloud's log would show them.
stage_variables() {
  local file=$stage/variables names name
  act install -m 600 /dev/null "$file"
  ((${#variables[@]})) || return 0
  if $dry_run; then
    names=$(variable_names)
    for name in ${names//,/ }; do printf '%s\n' "printf '%s\\0' \"$name=\$$name\" >>$(quote "$file")"; done
  else
    printf '%s\0' "${variables[@]}" >"$file"
  fi
}

# Made once, so that a slice made after a preemption gets the same code, whatever has been edited since.
stage_files() {
  require_room
  $dry_run || temporary=$(mktemp -d)
  stage=${temporary:-${TMPDIR:-/tmp}/tmp.XXXXXX}/jaxntp-launch
  act mkdir -p "$stage/files"
  act cp "$root/launch/parts/tpu-worker.sh" "$stage"
  stage_variables
  ((${#copies[@]} == 0)) || act cp -RL -- "${copies[@]}" "$stage/files"
  if [[ -d $source ]]; then
    act tar -czf "$stage/source.tar.gz" --exclude __pycache__ -C "$source" \
      jaxntp configs setup.cfg pyproject.toml README.md
    source=source.tar.gz
  fi
}

on_slice() {
  if $dry_run; then quote gcloud compute tpus tpu-vm "$@"; else interruptibly gcloud compute tpus tpu-vm "$@"; fi
}

on_workers() {
  # Without the keep-alives, ssh would wait for hours on a worker that has vanished.
  on_slice ssh "$name" "${where[@]}" --worker=all --ssh-flag=-oServerAliveInterval=30 \
    "--command=$(quote bash jaxntp-launch/tpu-worker.sh "$@")"
}

install_on_workers() {
  on_slice scp --recurse "$stage" "$name:" "${where[@]}" --worker=all &&
    on_workers install "$source" "tpu$extras" ${downloads[@]+"${downloads[@]}"}
}

# Every way out comes through here, and no second signal or failure may cut it short.
leave() {
  local status=$1
  trap '' HUP INT QUIT TERM PIPE
  trap - EXIT
  set +e
  [[ -z $child ]] || kill "$child" 2>/dev/null
  if $started && { $ours || ((status == 130)); }; then
    say "stopping the command on $name"
    on_workers stop >/dev/null 2>&1 || say "the command may not have saved"
  fi
  # A request that was under way a moment ago may not be listed yet.
  if $ours && ! $seen && ! $dry_run; then rest; fi
  if $ours && ! delete_slice; then
    say "error: $name COULD NOT BE DELETED. It is billed until you run: $(quote "$0" delete "$name" "${where[@]}")"
    ((status)) || status=1
  elif ! $ours && $seen && [[ -n $state ]]; then
    say "$name is billed until you run: $(quote "$0" delete "$name" "${where[@]}")"
  fi
  [[ -z $temporary ]] || rm -rf "$temporary"
  exit "$status"
}

run_until_done() {
  local failures=0 attempt=0 status last_resort
  if joins_hosts; then words=("${words[0]}" --cluster tpu "${words[@]:1}"); fi
  while true; do
    create_slice
    status=1 attempt=$((attempt + 1)) last_resort=''
    if $ours; then last_resort=$(deletion --async); fi
    if install_on_workers; then
      status=0 started=true
      on_workers run "$$-$RANDOM-$attempt" "$last_resort" "${words[@]}" || status=$?
    fi
    # Finished, or stopped on purpose.
    case $status in 0 | 130) started=false && exit "$status" ;; esac
    # A preemption looks like any failure, a lost peer's status 2 included, and is reported a little after it.
    for _ in 1 2 3; do
      look_again
      [[ $state == NODE_READY ]] || break
    done
    if [[ $state != NODE_READY ]]; then
      failures=0
    elif ((status == 2)); then
      exit 2 # a mistake, which a restart would repeat
    else
      ((++failures <= restarts)) || { say "giving up after $restarts restarts" && exit "$status"; }
      say "the command ended with status $status; restart $failures of $restarts"
    fi
  done
}

parse '--zone --project --type --create-flag --source --copy --restarts' "$@"
[[ $action =~ ^(create|install|run|stop|delete)$ ]] || fail "Begin with create, install, run, stop or delete. See --help."
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || fail "Name the slice after '$action', in lower-case letters, digits and hyphens."
[[ -n $zone ]] || fail "Give the slice's --zone."
[[ -z $type ]] || runtime >/dev/null
require_count --restarts "$restarts" 0
source=$(resolve_source "$source")
require_extras "$source"
if [[ $action == run ]]; then
  require_words
  [[ ! ${words[0]} =~ ^(train|sweep)$ || " ${words[*]}" =~ \ --out[\ =]gs:// ]] ||
    fail "Give ${words[0]} --out gs://BUCKET/RUN. Workers share no disk, and theirs go with the slice."
elif ((${#words[@]} + ${#variables[@]})); then
  fail "Only 'run' takes a command or --env."
fi
need gcloud "Install the Google Cloud CLI and run: gcloud init"

trap 'leave $?' EXIT
trap 'leave 129' HUP
trap 'leave 130' INT
trap 'leave 131' QUIT
trap 'leave 143' TERM

case $action in
  create)
    create_slice
    ours=false
    ;;
  install)
    stage_files
    install_on_workers
    ;;
  run)
    stage_files
    run_until_done
    ;;
  stop) on_workers stop ;;
  delete)
    $dry_run || first_look
    $dry_run || [[ -n $state ]] || say "there is no $name in $zone"
    delete_slice || fail "$name could not be deleted, and is still billed."
    ;;
esac
