#!/bin/bash
# Trains with distgan, and requeues itself until the run has finished.
# Copy it, edit the part above the rule, and give it to sbatch. `distgan submit` writes that part for you.
#SBATCH --job-name=distgan
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=48
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Set-up, such as `module load cuda`, goes here.
export DISTGAN_CACHE=${DISTGAN_CACHE:-$HOME/.cache/distgan} # must outlast a requeue

RUNS=(runs/a) # each task of a job array takes the one at its index
RUN=${RUNS[${SLURM_ARRAY_TASK_ID:-0}]}
ARGUMENTS=(biggan-imagenet128 data.path=shards)
GPUS_PER_NODE=8  # 0 gives one CPU process a node
MAX_STALLS=3     # starts in a row that may end without a new checkpoint
SRUN=()          # such as (--container-image=image.sqsh)
PREFIX=()        # such as (apptainer exec --nv image.sif)
PYTHON=python3

# ---------------------------------------------------------------------------------------------------------------------

set +eu # whatever the set-up has switched on
say() { echo "[$(date '+%F %T')] $*"; }
job=$SLURM_JOB_ID
# The last task of an array has the id of the whole array.
[[ -n ${SLURM_ARRAY_TASK_ID:-} ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
mkdir -p "$RUN/logs"

# A signal would kill the launcher, so SLURM's warning reaches the ranks as a file. They all save at one step and exit.
export DISTGAN_STOP_FILE=$RUN/logs/$job.stop DISTGAN_VERDICT_FILE=$RUN/logs/$job.verdict
rm -f "$DISTGAN_STOP_FILE" "$DISTGAN_VERDICT_FILE"
terminated=
trap 'say "Warned; saving."; : >"$DISTGAN_STOP_FILE"' USR1
trap 'terminated=yes; : >"$DISTGAN_STOP_FILE"' TERM

# Counts the starts of this job that found the same checkpoints as now.
out_of_tries() {
    held=$(ls "$RUN/checkpoints" 2>/dev/null | cksum)
    tries=$(grep -cx "from $held" "$RUN/logs/$job.starts" 2>/dev/null)
    ((${tries:-0} >= MAX_STALLS)) && say "Giving up: $tries starts in a row made no new checkpoint."
}
((${SLURM_RESTART_COUNT:-0})) || rm -f "$RUN/logs/$job.starts"
out_of_tries && exit 1
echo "from $held" >>"$RUN/logs/$job.starts"

# The ranks meet at the first node, on a port that differs between jobs and is not in use.
nodes=${SLURM_JOB_NUM_NODES:-1}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
port=$((20000 + (SLURM_JOB_ID * 16) % 12000))
while grep -qs ":$(printf %04X $port) " /proc/net/tcp /proc/net/tcp6; do ((port++)); done

processes=$((GPUS_PER_NODE > 0 ? GPUS_PER_NODE : 1))
cpus=${SLURM_CPUS_PER_TASK:-} # unset under --cpus-per-gpu, which srun inherits
((GPUS_PER_NODE > 0)) || export ACCELERATE_USE_CPU=true
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((GPUS_PER_NODE > 0 ? 1 : ${cpus:-1}))}
export WANDB_MODE=${WANDB_MODE:-offline} # compute nodes may have no network

# Becomes Python under the prefix. A prefix may clear the environment, so the variables that matter go as words too.
become_python() {
    local name words=()
    for name in ${!DISTGAN_@} CUDA_VISIBLE_DEVICES OMP_NUM_THREADS ACCELERATE_USE_CPU WANDB_MODE \
        SLURM_JOB_ID SLURM_RESTART_COUNT SLURM_CLUSTER_NAME; do
        [[ -n ${!name:-} ]] && words+=("$name=${!name}")
    done
    local fill='until [ "$1" = -- ]; do printenv "${1%%=*}" >/dev/null || export "$1"; shift; done; shift; exec "$@"'
    [[ -n ${CONTAINER_PYTHON:-} ]] && "${PREFIX[@]}" "$CONTAINER_PYTHON" -m distgan --help &>/dev/null &&
        PYTHON=$CONTAINER_PYTHON
    ((${#PREFIX[@]})) || exec "$PYTHON" "$@"
    exec "${PREFIX[@]}" sh -c "$fill" sh "${words[@]}" -- "$PYTHON" "$@"
}

# Runs on each node, where SLURM_NODEID is that node's own.
start_node() {
    local launcher=()
    ((nodes * processes > 1)) && launcher=(
        -m distgan.runtime.launcher --quiet --multi_gpu --gpu_ids all --mixed_precision no --dynamo_backend no
        --num_machines "$nodes" --num_processes $((nodes * processes)) --machine_rank "$SLURM_NODEID"
        --main_process_ip "${address:-$first_node}" --main_process_port "$port" --rdzv_backend static
    )
    become_python "${launcher[@]}" -m distgan train "${ARGUMENTS[@]}" "run.dir=$RUN"
}

say "Job $job, start $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST."
# In the background, since bash runs no trap while it waits for a command in the foreground.
srun "${SRUN[@]}" --ntasks="$nodes" --ntasks-per-node=1 ${cpus:+"--cpus-per-task=$cpus"} --kill-on-bad-exit=1 \
    --export=ALL bash -c "
    $(declare -p nodes processes address first_node port PREFIX PYTHON CONTAINER_PYTHON ARGUMENTS RUN 2>/dev/null)
    $(declare -f become_python start_node)
    start_node" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done # a trap ends the wait early
wait $step
code=$?

verdict=$(cat "$DISTGAN_VERDICT_FILE" 2>/dev/null)
rm -f "$DISTGAN_STOP_FILE" "$DISTGAN_VERDICT_FILE"
case $verdict in
finished) exit 0 ;;
?*) say "Not requeued ($verdict); the cause is above." && exit 1 ;;
esac

record=$(scontrol show job "$job" 2>/dev/null)
field() { grep -o "[[:space:]]$1=[^ ]*" <<<"$record" | head -n 1 | cut -d= -f2; }
if [[ -n $terminated || $(field JobState) == @(COMPLETING|CANCELLED) ]]; then
    # SLURM is ending the job. Unless that is for its time limit or another job, the user has cancelled it.
    preempted=$(field PreemptTime)
    if [[ $(field Reason) != TimeLimit && ${preempted:-None} != "$(field EndTime)" ]]; then
        say "Cancelled, or requeued by SLURM itself."
        exit 1
    fi
fi
out_of_tries && exit 1
say "Unfinished (exit code $code); requeueing."
scontrol requeue "$job" || exit 1
