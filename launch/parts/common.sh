# shellcheck shell=bash
# Sourced by every launcher. It keeps to bash 3.2, which is what macOS has.

# shellcheck disable=SC2034  # the launchers read it
root=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
dry_run=false
# What --extra adds to the installation, each after a comma, and what --env adds to the environment, as NAME=VALUE.
extras='' variables=()

# In a subshell, so that a reader who has gone away does not take the launcher along.
say() { (printf '%s: %s\n' "${0##*/}" "$*" >&2) || true; }

fail() {
  say "error: $*"
  exit 2
}

# The comment at the top of the launcher is its manual.
show_help() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
  exit 0
}

# The words as one line that any POSIX shell splits back into the same words.
quote() {
  local word line='' apostrophe="'" escaped="'\"'\"'"
  for word in "$@"; do
    case $word in
      '' | =* | *[![:alnum:]_./:=,@%+-]*) word=$apostrophe${word//$apostrophe/$escaped}$apostrophe ;;
    esac
    line="$line $word"
  done
  printf '%s\n' "${line# }"
}

# Run a command that changes something, or in a dry run print it.
act() {
  if $dry_run; then quote "$@"; else "$@"; fi
}

need() {
  $dry_run || command -v "$1" >/dev/null || fail "$1 is not on PATH. $2"
}

require_count() {
  [[ $2 =~ ^(0|[1-9][0-9]{0,5})$ && $2 -ge $3 ]] || fail "$1 must be a whole number from $3, not '$2'."
}

add_extra() {
  [[ $1 =~ ^[a-z][a-z0-9-]*(,[a-z][a-z0-9-]*)*$ ]] || fail "--extra takes the name of an extra, such as wandb, not '$1'."
  extras=$extras,$1
}

# A value may be a secret, so it is never printed, nor given to another program as an argument.
add_variable() {
  [[ $1 =~ ^[A-Za-z_][A-Za-z0-9_]*(=|$) ]] || fail "--env takes NAME or NAME=VALUE, such as --env HF_TOKEN."
  if [[ $1 == *=* ]]; then
    variables+=("$1")
  else
    printenv "$1" >/dev/null || fail "--env names a variable that is not exported here. Give its name, without a \$."
    variables+=("$1=${!1}")
  fi
}

variable_names() {
  local variable names=''
  for variable in ${variables[@]+"${variables[@]}"}; do names=$names,${variable%%=*}; done
  printf '%s\n' "${names#,}"
}

# As `act`, with the variables of --env.
act_with_variables() {
  if ((${#variables[@]})); then
    if $dry_run; then echo "# with $(variable_names) in the environment:"; else export "${variables[@]}"; fi
  fi
  act "$@"
}

shared_or_own_option() {
  case $1 in
    --extra) add_extra "$2" ;;
    --env) add_variable "$2" ;;
    *) option "$@" ;;
  esac
}

# Hand each word before `--` to the launcher's `option NAME [VALUE]`, and leave those after it in `words`.
# The options listed in the first argument take a value, after a space or an equals sign.
parse() {
  local valued=" $1 --extra --env "
  shift
  words=()
  while (($#)); do
    case $1 in
      -h | --help) show_help ;;
      --dry-run) dry_run=true ;;
      --)
        shift
        (($#)) && words=("$@")
        return 0
        ;;
      *)
        if [[ $1 != --* || $valued != *" ${1%%=*} "* ]]; then
          option "$1" || fail "Cannot make sense of '$1'. jaxntp's own arguments go after --. See --help."
        elif [[ $1 == *=* ]]; then
          shared_or_own_option "${1%%=*}" "${1#*=}"
        else
          [[ $# -ge 2 && $2 != --* ]] || fail "$1 needs a value. See --help."
          shared_or_own_option "$1" "$2"
          shift
        fi
        ;;
    esac
    shift
  done
}

require_words() {
  [[ ${#words[@]} -gt 0 && ${words[0]} =~ ^[a-z]+$ ]] ||
    fail "Name a jaxntp command after --, such as: -- train minintp-1 --out RUN"
  joins_hosts || [[ -f $root/jaxntp/cli/${words[0]}.py ]] || fail "jaxntp has no command '${words[0]}'. See jaxntp --help."
}

# Whether the command takes --cluster and --coordinator. The others reject them.
joins_hosts() { [[ ${words[0]} =~ ^(train|sweep|eval|certify|compare|doctor)$ ]]; }

# Turn --source into an absolute path, unless it is a git URL.
resolve_source() {
  case $1 in
    git+*://*) printf '%s\n' "$1" ;;
    *)
      [[ -f $1/setup.cfg && -d $1/jaxntp ]] ||
        fail "--source must be a checkout of jaxntp or a URL such as git+https://HOST/jaxntp.git@COMMIT, not '$1'."
      (CDPATH='' cd -- "$1" && pwd)
      ;;
  esac
}

# pip and uv only warn of an extra that does not exist. Those of a git URL cannot be known here.
require_extras() {
  local extra known
  [[ -d $1 ]] || return 0
  known=$(sed -n '/^\[options.extras_require\]/,/^\[/s/^\([a-z0-9-]*\) *=.*/\1/p' "$1/setup.cfg" | tr '\n' ' ')
  for extra in ${extras//,/ }; do
    [[ " $known" == *" $extra "* ]] || fail "jaxntp has no extra '$extra'. It has: ${known% }."
  done
}

# Make the environment $1 from the source $2 with JAX's build for CUDA $3, unless that has been done.
install_for_cuda() {
  case $3 in
    12) make_environment "$1" "$2" "cuda12$extras" 13 ;;
    13) make_environment "$1" "$2" "cuda$extras" 12 ;;
    *) fail "--cuda must be 12 or 13, not '$3'." ;;
  esac
}

# Make the environment $1 from the source $2 with the extras $3, and without JAX's plugin for CUDA $4 if that is given.
make_environment() {
  local venv=$1 source=$2 extra=$3 other=${4-none} python=${PYTHON:-python3} stamp
  require_extras "$source"
  stamp=$venv/.installed-$(printf '%s' "$source${extra#cuda}" | cksum | tr -d ' ')
  [[ -e $stamp && ! $source/setup.cfg -nt $stamp ]] && return 0
  $dry_run || "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "jaxntp needs Python 3.11 or newer. Name one, as in: PYTHON=python3.12 $0 ..."
  act "$python" -m venv "$venv"
  act find "$venv" -maxdepth 1 -name '.installed-*' -delete
  # JAX would load both plugins.
  if [[ -n $(find "$venv/lib" -maxdepth 3 -name "jax_cuda${other}_plugin" 2>/dev/null) ]]; then
    act "$venv/bin/pip" uninstall --quiet --yes "jax-cuda$other-plugin" "jax-cuda$other-pjrt"
  fi
  if [[ -d $source ]]; then
    act "$venv/bin/pip" install --quiet --editable "${source}[$extra]"
  else
    act "$venv/bin/pip" install --quiet "jaxntp[$extra] @ $source"
  fi
  act touch "$stamp"
}
