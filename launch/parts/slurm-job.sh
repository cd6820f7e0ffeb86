#!/usr/bin/env bash
# The batch script that slurm.sh submits: slurm-job.sh RESTARTS PROGRAM COMMAND [ARGUMENT...]
# Slurm runs a copy of it from elsewhere, so it can source nothing.
set -u
restarts=$1
shift

# The warning before the time limit goes to the tasks alone. If this shell is signalled too, the job was cancelled or
# preempted, and what happens next is Slurm's decision.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

[[ $2 == doctor ]] || export JAX_PLATFORMS=cuda,cpu
# The first task to save and exit must not get the others killed.
srun --kill-on-bad-exit=0 --wait=300 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "$@"
status=$?

if ((status == 143)) && ! $ended_by_slurm; then
  if ((${SLURM_RESTART_COUNT:-0} < restarts)); then
    exec scontrol requeue "$SLURM_JOB_ID"
  fi
  echo "The job has used its $restarts restarts. Submit it again to resume." >&2
fi
exit "$status"
