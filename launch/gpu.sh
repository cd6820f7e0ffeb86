#!/usr/bin/env bash
# Run jaxntp on this machine's NVIDIA GPUs, all from one process. The first run installs it.
#
#   launch/gpu.sh [OPTION...] -- COMMAND [ARGUMENT...]
#   launch/gpu.sh --gpus 0,1 -- train minintp-4 data.train=corpus/ --out runs/minintp-4
#
#   --gpus LIST     which GPUs, as in CUDA_VISIBLE_DEVICES (default: all that are visible)
#   --cuda 12|13    which of JAX's builds to install (default: 13, unless the driver or a GPU is too old for it)
#   --venv FOLDER   the environment to make or reuse (default: .venv-cuda in this checkout)
#   --source FROM   a checkout, or git+https://HOST/jaxntp.git@COMMIT (default: this checkout)
#   --extra NAME    one more extra to install, such as wandb; may be repeated
#   --env NAME[=VALUE]  a variable for the command, which also gets all that are exported here; may be repeated
#   --dry-run       print the commands and run none
#
# PYTHON names the interpreter that makes the environment, if python3 is older than 3.11.
set -euo pipefail
# shellcheck source=parts/common.sh
. "$(dirname "$0")/parts/common.sh"

venv=$root/.venv-cuda source=$root cuda='' settings=()

option() {
  case $1 in
    --gpus)
      [[ -n $2 ]] || fail "--gpus is empty. Give a list such as 0,1."
      settings+=("CUDA_VISIBLE_DEVICES=$2")
      ;;
    --cuda) cuda=$2 ;;
    --venv) venv=$2 ;;
    --source) source=$2 ;;
    *) return 1 ;;
  esac
}

# CUDA 13 needs driver 580 and compute capability 7.5. A driver that cannot be asked for the capability is older.
newest_cuda() {
  local found
  found=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader) || found=0,0
  awk -F, '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { print old ? 12 : 13 }' <<<"$found"
}

parse '--gpus --cuda --venv --source' "$@"
require_words
source=$(resolve_source "$source")
$dry_run || nvidia-smi --list-gpus >&2 || fail "nvidia-smi finds no GPU. Install NVIDIA's driver, or run jaxntp itself."
$dry_run || : "${cuda:=$(newest_cuda)}"
install_for_cuda "$venv" "$source" "${cuda:-13}"
# With the platforms named, a broken CUDA installation is an error and not a slow run on the CPU. doctor explains one.
[[ ${words[0]} == doctor ]] || settings+=('JAX_PLATFORMS=cuda,cpu')
((${#settings[@]} == 0)) || act export "${settings[@]}"
act_with_variables exec "$venv/bin/jaxntp" "${words[@]}"
