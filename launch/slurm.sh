#!/usr/bin/env bash
# Submit jaxntp to Slurm, one task for each GPU. Near its time limit the job saves and goes back into the queue.
#
#   launch/slurm.sh [OPTION...] -- COMMAND [ARGUMENT...]
#   launch/slurm.sh --nodes 2 --gpus-per-node 8 --time=12:00:00 -- train llama-1b data.train=corpus/ --out runs/1b
#
#   --nodes N                 (default: 1)
#   --gpus-per-node [TYPE:]N  (default: 1)
#   --restarts N              how often the job may requeue itself (default: 20)
#   --cuda 12|13              which of JAX's builds to install; 13 needs driver 580 on the nodes (default: 13)
#   --venv FOLDER             the environment to make or reuse, on a disk that all nodes see
#                             (default: .venv-cuda in this checkout)
#   --source FROM             a checkout, or git+https://HOST/jaxntp.git@COMMIT (default: this checkout)
#   --extra NAME              one more extra to install, such as wandb; may be repeated
#   --env NAME[=VALUE]        a variable for the command, whatever --export says; may be repeated
#   --dry-run                 print the commands and run none
#   --NAME[=VALUE]            any other long option goes to sbatch, such as --partition=gpu or --mem=0
#
# The job is warned 5 minutes before its limit, or a quarter of --time if that is less; --signal=TERM@SECONDS sets that.
# The environment is made here, before submitting. PYTHON names its interpreter, if python3 is older than 3.11.
set -euo pipefail
# shellcheck source=parts/common.sh
. "$(dirname "$0")/parts/common.sh"

nodes=1 gpus=1 restarts=20 cuda=13 venv=$root/.venv-cuda source=$root
# The user's options come after these, and so override them.
cpus=--cpus-per-task=4
sbatch_options=(--job-name=jaxntp --requeue --open-mode=append)
limit=${SBATCH_TIMELIMIT-} least_limit='' signal='' exported=${SBATCH_EXPORT:-ALL}

option() {
  case $1 in
    --nodes) nodes=$2 ;;
    --gpus-per-node) gpus=$2 ;;
    --restarts) restarts=$2 ;;
    --cuda) cuda=$2 ;;
    --venv) venv=$2 ;;
    --source) source=$2 ;;
    --gpus-per-task* | --gpu-bind* | --ntasks* | --tasks-per-node* | --tres-per-task=*gpu* | --tres-bind=*gpu*)
      fail "Leave out $1. JAX needs a task for each GPU, and every task must see all of its node's GPUs."
      ;;
    --gpus=* | --gpus-per-socket* | --gres=gpu* | --gres=*,gpu*)
      fail "Leave out $1, and ask for GPUs with --nodes and --gpus-per-node, which also set the number of tasks."
      ;;
    --cpus-per-gpu=*) cpus='' sbatch_options+=("$1") ;; # sbatch refuses it beside --cpus-per-task
    --time=*) limit=${1#*=} sbatch_options+=("$1") ;;
    --time-min=*) least_limit=${1#*=} sbatch_options+=("$1") ;;
    --signal=*) signal=${1#*=} ;;
    --export=*) exported=${1#*=} sbatch_options+=("$1") ;;
    --?*) sbatch_options+=("$1") ;;
    *) fail "Cannot make sense of '$1'. Write sbatch's options as --name=value, and jaxntp's arguments after --." ;;
  esac
}

# A time limit in seconds, which Slurm rounds up to whole minutes. It is 0 for no limit, and for what sbatch will refuse.
seconds_of() {
  local days=0 hours=0 minutes=0 seconds=0
  if [[ $1 =~ ^[0-9]+-[0-9]+(:[0-9]+){0,2}$ ]]; then
    IFS=-: read -r days hours minutes seconds <<<"$1"
  elif [[ $1 =~ ^[0-9]+:[0-9]+:[0-9]+$ ]]; then
    IFS=: read -r hours minutes seconds <<<"$1"
  elif [[ $1 =~ ^[0-9]+(:[0-9]+)?$ ]]; then
    IFS=: read -r minutes seconds <<<"$1"
  fi
  echo $((60 * (1440 * 10#$days + 60 * 10#$hours + 10#${minutes:-0} + (10#${seconds:-0} + 59) / 60)))
}

# Sets `needed`, the shortest limit under which the job works before it is warned. Slurm may warn a minute early, and a
# job that is warned as it starts would only go round the queue.
choose_warning() {
  local seconds lead=300
  seconds=$(seconds_of "$least_limit")
  ((seconds)) || seconds=$(seconds_of "$limit")
  if [[ -n $signal ]]; then
    [[ $signal =~ ^[^@]+(@([0-9]{1,5}))?$ ]] || fail "--signal must be like TERM@900, not '$signal'."
    lead=$((10#${BASH_REMATCH[2]:-60}))
  elif ((seconds && seconds / 4 < lead)); then
    lead=$((seconds / 4))
  fi
  needed=$((lead + 120))
  if ((seconds == 0 || seconds >= needed)); then
    sbatch_options+=("--signal=${signal:-TERM@$lead}")
  elif [[ -n $signal ]]; then
    fail "--signal=$signal would stop a job of $seconds seconds as it starts. Give a --time of $needed seconds or more."
  else
    say "a job of $seconds seconds is too short to be warned, so it ends at its limit and is not requeued"
  fi
}

# sbatch takes the value of a variable that --export only names from its own environment.
export_variables() {
  ((${#variables[@]})) || return 0
  case $exported in
    [Aa][Ll][Ll]) ;;
    [Nn][Oo][Nn][Ee] | [Nn][Ii][Ll]) sbatch_options+=("--export=$(variable_names)") ;;
    *) sbatch_options+=("--export=$exported,$(variable_names)") ;;
  esac
}

parse '--nodes --gpus-per-node --restarts --cuda --venv --source' "$@"
require_words
require_count --nodes "$nodes" 1
require_count --gpus-per-node "${gpus#*:}" 1
require_count --restarts "$restarts" 0
choose_warning
export_variables
source=$(resolve_source "$source")
[[ $venv == /* ]] || venv=$PWD/$venv
tasks=${gpus#*:}
if joins_hosts; then
  words=("${words[0]}" --cluster slurm "${words[@]:1}")
else
  ((nodes == 1)) || fail "${words[0]} runs as one process. Leave out --nodes."
  tasks=1
fi
need sbatch "Run this on the cluster's login node."
install_for_cuda "$venv" "$source" "$cuda"
act_with_variables sbatch "--nodes=$nodes" "--gpus-per-node=$gpus" "--ntasks-per-node=$tasks" ${cpus:+"$cpus"} \
  "${sbatch_options[@]}" "$root/launch/parts/slurm-job.sh" "$restarts" "$needed" "$venv/bin/jaxntp" "${words[@]}"
