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
#   --dry-run                 print the commands and run none
#   --NAME[=VALUE]            any other long option goes to sbatch, such as --partition=gpu or --mem=0
#
# The environment is made here, before submitting. PYTHON names its interpreter, if python3 is older than 3.11.
set -euo pipefail
# shellcheck source=parts/common.sh
. "$(dirname "$0")/parts/common.sh"

nodes=1 gpus=1 restarts=20 cuda=13 venv=$root/.venv-cuda source=$root
# The user's options come after these, and so override them.
cpus=--cpus-per-task=4
sbatch_options=(--job-name=jaxntp --requeue --open-mode=append --signal=TERM@300)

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
    --?*) sbatch_options+=("$1") ;;
    *) fail "Cannot make sense of '$1'. Write sbatch's options as --name=value, and jaxntp's arguments after --." ;;
  esac
}

parse '--nodes --gpus-per-node --restarts --cuda --venv --source' "$@"
require_words
require_count --nodes "$nodes" 1
require_count --gpus-per-node "${gpus#*:}" 1
require_count --restarts "$restarts" 0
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
act sbatch "--nodes=$nodes" "--gpus-per-node=$gpus" "--ntasks-per-node=$tasks" ${cpus:+"$cpus"} "${sbatch_options[@]}" \
  "$root/launch/parts/slurm-job.sh" "$restarts" "$venv/bin/jaxntp" "${words[@]}"
