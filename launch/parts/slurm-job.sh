#!/usr/bin/env bash
# The batch script that slurm.sh submits: slurm-job.sh RESTARTS NEEDED_SECONDS PROGRAM COMMAND [ARGUMENT...]
# Slurm runs a copy of it from elsewhere, so it can source nothing.
set -u
restarts=$1 needed=$2
shift 2

# The warning before the time limit goes to the tasks alone. If this shell is signalled too, the job was cancelled or
# preempted, and what happens next is Slurm's decision.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

[[ $2 == doctor ]] || export JAX_PLATFORMS=cuda,cpu
# The first task to save and exit must not get the others killed. srun would otherwise inherit sbatch's --export.
srun --export=ALL --kill-on-bad-exit=0 --wait=300 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "$@"
status=$?

if ((status == 143)) && ! $ended_by_slurm; then
  # The limit may be the partition's, which slurm.sh does not know. Older versions of Slurm do not give these times.
  limit=$((${SLURM_JOB_END_TIME:-0} - ${SLURM_JOB_START_TIME:-0}))
  if ((limit > 0 && limit < needed)); then
    echo "A job of $limit seconds is warned as it starts, so it is not requeued. Submit it again with --time." >&2
  elif ((${SLURM_RESTART_COUNT:-0} < restarts)); then
    exec scontrol requeue "$SLURM_JOB_ID"
  else
    echo "The job has used its $restarts restarts. Submit it again to resume." >&2
  fi
fi
exit "$status"
