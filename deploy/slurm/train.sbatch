#!/usr/bin/env bash
# sbatch --nodes 4 --gpus-per-node 8 deploy/slurm/train.sbatch train.py --lr 3e-4
#
# The run is named JOB_NAME-JOB_ID. Export GRADAUDIT_AUDITOR, GRADAUDIT_TLS_CA and
# GRADAUDIT_TOKEN_FILE before sbatch; without them each node audits its own ranks.
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

readonly STOPPED=86 RETRIES=3
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# srun exits with the highest status of its tasks. If it killed the other nodes' tasks at the
# first failure, their 137 would hide an 86; they fail by themselves once their peers are gone.
srun --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  gradaudit run --on-nonfinite "${GRADAUDIT_ON_NONFINITE:-stop}" \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${NPROC_PER_NODE:-gpu}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "$head_node:$((20000 + SLURM_JOB_ID % 10000))" \
  "$@"
status=$?

# After `stop`, a retry would meet the same fault. Other failures get a new attempt of the run.
((status != 0 && status != STOPPED)) || exit "$status"

# The id of an array's last task is also that of the whole array.
job=$SLURM_JOB_ID
[ -z "${SLURM_ARRAY_JOB_ID:-}" ] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# Slurm itself sees to a job that is being preempted or cancelled.
state=$(scontrol show job "$job")
[[ $state != *JobState=RUNNING* || $state =~ PreemptTime=[0-9] ]] && exit "$status"

# SLURM_RESTART_COUNT takes in preemptions, so it serves only if failures cannot be counted.
tally=${GRADAUDIT_DIR:-.gradaudit}/slurm/$SLURM_JOB_ID.failures
if mkdir -p "${tally%/*}" && echo "$status" >> "$tally"; then
  failures=$(wc -l < "$tally")
else
  failures=$((${SLURM_RESTART_COUNT:-0} + 1))
fi
((failures > RETRIES)) || scontrol requeue "$job"
exit "$status"
