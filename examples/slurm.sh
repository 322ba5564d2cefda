#!/bin/bash
# Trains on two hosts of four GPUs, and continues after pre-emption or the time limit.
#
#   sbatch examples/slurm.sh --model meta-llama/Llama-2-7b-hf --data rows.jsonl --output out
#
# The data and the output folder must be on a file system that every host sees.
#
#SBATCH --job-name=floe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the limit every rank gets SIGUSR1, and Floe saves a checkpoint and stops.
#SBATCH --signal=USR1@120

# With no checkpoint yet, --resume starts afresh, so submitting this again always carries on.
srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" floe train --save-steps 200 --resume "$@"
