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
SRUN=()   # such as (--container-image=image.sqsh)
PREFIX=() # such as (apptainer exec --nv image.sif)
PYTHON=python3

# ---------------------------------------------------------------------------------------------------------------------

set +eu # whatever the set-up has switched on

# Becomes Python under the prefix. A prefix may clear the environment, so the variables that matter go as words too.
become_python() {
    local name words=()
    for name in ${!DISTGAN_@} CUDA_VISIBLE_DEVICES OMP_NUM_THREADS; do
        [[ -n ${!name:-} ]] && words+=("$name=${!name}")
    done
    local fill='until [ "$1" = -- ]; do printenv "${1%%=*}" >/dev/null || export "$1"; shift; done; shift; exec "$@"'
    [[ -n ${CONTAINER_PYTHON:-} ]] && "${PREFIX[@]}" "$CONTAINER_PYTHON" -m distgan --help &>/dev/null &&
        PYTHON=$CONTAINER_PYTHON
    ((${#PREFIX[@]})) || exec "$PYTHON" "$@"
    exec "${PREFIX[@]}" sh -c "$fill" sh "${words[@]}" -- "$PYTHON" "$@"
}

score() { become_python -m distgan eval "$RUN" "${ARGUMENTS[@]}" --all-snapshots; }

((${#SRUN[@]})) || score
exec srun "${SRUN[@]}" --ntasks=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} --export=ALL bash -c "
    $(declare -p PREFIX PYTHON CONTAINER_PYTHON ARGUMENTS RUN 2>/dev/null)
    $(declare -f become_python score)
    score"
