#!/bin/bash
# Scores every snapshot of a run that has no score yet, into RUN/eval.
# Copy it, edit the part above the rule, and give it to sbatch. `distgan submit --eval` writes that part for you.
#SBATCH --job-name=distgan-eval
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=6
#SBATCH --time=4:00:00

export DISTGAN_CACHE=${DISTGAN_CACHE:-$HOME/.cache/distgan}

RUNS=(runs/a) # each task of a job array takes the one at its index
RUN=${RUNS[${SLURM_ARRAY_TASK_ID:-0}]}
ARGUMENTS=(shards --metrics fid,is)
PREFIX=() # such as (apptainer exec --nv image.sif)
PYTHON=python3

# ---------------------------------------------------------------------------------------------------------------------

exec "${PREFIX[@]}" "$PYTHON" -m distgan eval "$RUN" "${ARGUMENTS[@]}" --all-snapshots
