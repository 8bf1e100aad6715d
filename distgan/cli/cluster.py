"""`distgan submit`, which loads no torch, and `distgan doctor`, which checks the nodes."""

import os
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from distgan.cli.train import Config, Overrides
from distgan.config.loading import AUTO
from distgan.core.errors import UserError, notify
from distgan.core.files import cache_root
from distgan.core.pretrained import BACKBONE_MODEL, alignment_folder, backbone_folder
from distgan.runs.folder import RunFolder

Check = StrEnum("Check", "versions devices precision compiler storage weights slurm ranks")


def submit(
    config: Config,
    overrides: Overrides = None,
    nodes: Annotated[int, Option(min=1)] = 1,
    gpus_per_node: Annotated[int | None, Option(min=0, help="By default 1. 0 runs one CPU process a node.")] = None,
    time: Annotated[str, Option(help="Limit of each start, such as 12:00:00. The job requeues itself.")] = "4:00:00",
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    cpus: Annotated[
        int | None, Option("--cpus", "--cpus-per-task", min=1, help="On each node. By default 6 for each GPU.")
    ] = None,
    memory: Annotated[str | None, Option("--mem", "--memory", help="On each node, such as 200G.")] = None,
    name: Annotated[str | None, Option("--job-name", help="By default the run folder's.")] = None,
    setup: Annotated[list[str] | None, Option(help="A shell line to run first, such as 'module load cuda'.")] = None,
    prefix: Annotated[str | None, Option(help="Words before Python, such as 'apptainer exec --nv x.sif'.")] = None,
    python: Annotated[str | None, Option(help="By default this one, or a container's own.")] = None,
    sbatch: Annotated[list[str] | None, Option(help="Any other sbatch option, such as constraint=h100.")] = None,
    srun: Annotated[list[str] | None, Option(help="An srun option, such as container-image=x.sqsh.")] = None,
    cache: Annotated[Path | None, Option(help="Root of all caches. By default DISTGAN_CACHE.")] = None,
    sweep: Annotated[list[str] | None, Option(help="KEY=A,B,C or KEY=0..4: a run for each, as one array.")] = None,
    score: Annotated[bool, Option("--eval", help="Also queue a job that scores the snapshots afterwards.")] = False,
    score_only: Annotated[bool, Option("--eval-only", help="Queue only a job that scores the snapshots.")] = False,
    warning: Annotated[int | None, Option(min=1, help="Seconds before the limit at which to save (300).")] = None,
    max_stalls: Annotated[
        int | None, Option(min=1, help="Give up after this many starts in a row without progress (3).")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check, and print the script; write and queue nothing.")] = False,
) -> None:
    """Train under SLURM, in a job that requeues itself until the run has finished."""
    from distgan.evaluation.downloads import check_weights_present
    from distgan.launch import slurm
    from distgan.launch.options import sbatch_options, srun_words
    from distgan.launch.scripts import Job, scoring_script, training_script
    from distgan.launch.submission import Submission

    if score_only and (warning or max_stalls):
        raise UserError("--warning and --max-stalls apply to training, and --eval-only queues none. Leave them out.")
    named = {"partition": partition, "account": account, "qos": qos, "cpus-per-task": cpus, "mem": memory}
    options, gpus_per_node = sbatch_options(nodes, gpus_per_node, named | {"job-name": name}, sbatch or ())
    if score_only and max(nodes, gpus_per_node) > 1:
        notify("Scoring takes one node and at most one GPU, whatever --nodes and --gpus-per-node say.")
    cache = (cache or cache_root()).expanduser().absolute()
    os.environ["DISTGAN_CACHE"] = str(cache)  # so that weights are fetched to where the job will look
    job = Job(nodes, gpus_per_node, time, cache, options, srun_words(srun or ()), setup or (), prefix, python)
    plan = Submission(config, overrides or (), sweep or (), trains=not score_only)
    training = None
    if plan.todo and not score_only:
        plan.check_trainable(world_size=nodes * max(1, gpus_per_node))
        training = training_script(plan, job, warning, max_stalls)
    scoring = scoring_script(plan, job, after_training=bool(training)) if score or score_only else None
    plan.check_settings(scores=bool(scoring))
    for way in {settings.eval for settings in plan.runs}:
        check_weights_present(way.model_copy(update={"every": 1}) if scoring else way)
    for teacher in {each.loss.alignment_network for each in plan.runs if each.loss.alignment and training}:
        alignment_folder(teacher)
    for backbone in {each.discriminator.backbone for each in plan.runs if each.discriminator.backbone and training}:
        backbone_folder(backbone)
    if training and plan.origin.preset == AUTO:
        with suppress(UserError):  # the job then says that it does without
            backbone_folder(BACKBONE_MODEL)

    if not (training or scoring):
        notify(f"{plan.root} has no steps left. Raise train.steps to go on.")
    elif dry_run:
        print(*filter(None, (training, scoring)), sep="\n", end="")
    else:
        slurm.require_sbatch()
        queued = plan.queue_training(training) if training else None
        if queued:
            print(f"Submitted batch job {queued}")
        if scoring:
            print(f"Submitted scoring job {plan.queue_scoring(scoring, after=queued)}")
        notify(f"The logs are in {RunFolder(plan.root).logs}; `distgan status` shows the progress.")


def doctor(
    config: Annotated[str | None, Argument(help="A preset or YAML file, to check against what it needs.")] = None,
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="As for train.")] = None,
    only: Annotated[list[Check] | None, Option(help="Run this check alone. Repeat it for more.")] = None,
) -> None:
    """Say what would stop a run here. Start it as you start training, to check every rank."""
    from distgan.doctor.checks import examine
    from distgan.runs.resuming import load_for_run

    settings = load_for_run(config, overrides or ()) if config else None
    if not examine([check.value for check in only or Check], settings):
        raise Exit(1)
