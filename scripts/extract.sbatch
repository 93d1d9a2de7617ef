#!/usr/bin/env bash
# sbatch scripts/extract.sbatch PROBLEMS --model NAME --out DUMP.h5 [--tensor-parallel K]
# With --tensor-parallel K, each K workers share one copy of the model. Keep a group on one node.
# WTV_COMMAND=memorization, or any other command that takes --gpus, runs that one instead.
# A pre-empted job is requeued by Slurm, one near its time limit requeues itself, and either
# resumes. Do not pass --overwrite: every restart would begin again.
#SBATCH --job-name=wtv
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

# One a card. For a model without a parallel plan, 4 gives each worker two cards for its layers.
workers_a_node=${WORKERS_A_NODE:-8}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$workers_a_node" \
    --rdzv-backend c10d --rdzv-endpoint "$head:${MASTER_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    --no-python wtv "${WTV_COMMAND:-extract}" "$@" &
wait $!
