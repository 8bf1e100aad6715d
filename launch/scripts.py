"""Batch scripts: a top part made from the user's choices, above the body of the shipped script."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from distgan.config.loading import load_settings
from distgan.config.plugin_code import plugin_names
from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.data.remote.locations import shown
from distgan.launch.options import Options, for_scoring
from distgan.launch.submission import Submission
from distgan.runs.resuming import run_folder_of

RULE = "\n# ----------"
WARNING_SECONDS = 300
MAX_STALLS = 3


@dataclass(frozen=True)
class Job:
    """What the user asks of SLURM, and how a node starts Python."""

    nodes: int
    gpus_per_node: int
    time: str
    cache: Path
    sbatch: Options
    srun: Sequence[str]
    setup: Sequence[str]
    prefix: str | None
    python: str | None


def training_script(plan: Submission, job: Job, warning: int | None, max_stalls: int | None) -> str:
    limit = seconds_of(job.time)
    warning, max_stalls = warning or int(min(WARNING_SECONDS, limit / 4)), max_stalls or MAX_STALLS
    if warning >= limit:
        raise UserError(f"--warning {warning} is not shorter than --time {job.time}, so the job would never train.")
    options: Options = {"signal": f"B:USR1@{warning}"} | ({} if "no-requeue" in job.sbatch else {"requeue": None})
    lines = ['ARGUMENTS=("$RUN/config.yaml")', f"GPUS_PER_NODE={job.gpus_per_node}", f"MAX_STALLS={max_stalls}"]
    return _script("train", replace(job, sbatch=job.sbatch | options), plan, plan.todo, lines)


def scoring_script(plan: Submission, job: Job, after_training: bool) -> str:
    seconds_of(job.time)
    tasks = plan.todo if after_training else [at for at, run in enumerate(plan.folders) if run.snapshot_folders()]
    if not tasks:
        raise UserError(f"{plan.root} has no snapshot to score yet. Use --eval to score after training.")
    cases = [f"{at}) ARGUMENTS=({_eval_arguments(run, after_training)}) ;;" for at, run in enumerate(plan.runs)]
    options = for_scoring(job.sbatch, job.nodes, job.gpus_per_node)
    options["job-name"] = f"{options.get('job-name') or plan.root.name}-eval"
    lines = ["case ${SLURM_ARRAY_TASK_ID:-0} in", *cases, "esac"]
    if plugins := {name for settings in plan.runs for name in plugin_names(settings).values()}:
        lines.append(f"export DISTGAN_PLUGINS={shlex.quote(','.join(sorted(plugins)))},${{DISTGAN_PLUGINS:-}}")
    return _script("score", replace(job, nodes=1, sbatch=options), plan, tasks, lines)


def _eval_arguments(settings: Settings, will_be_stored: bool) -> str:
    """Those of `distgan eval` that score as the run would, without credentials that it finds in config.yaml."""
    way, data, config = settings.eval, settings.data, run_folder_of(settings).config
    real = way.reference or str(data.path)
    if shown(real) != real:
        stored = settings if will_be_stored else load_settings(config) if config.is_file() else Settings()
        real = shown(real) if real in (stored.eval.reference, stored.data.path) else real
    values = way.model_dump(exclude={"every", "reference"}) | {"metrics": ",".join(way.metrics)}
    if not way.reference:
        values |= {"condition": data.condition, "columns": data.label}
    options = (f"--{key.replace('_', '-')}={value}" for key, value in values.items() if value is not None)
    return shlex.join([real, *options])


def seconds_of(time: str) -> float:
    if time.lower() in ("infinite", "unlimited", "0"):
        return float("inf")
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not match:
        raise UserError(f"--time {time} is no time limit. Write minutes, HOURS:MM:SS or DAYS-HOURS, such as 12:00:00.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60) * 60 or float("inf")  # SLURM counts whole minutes


def _script(name: str, job: Job, plan: Submission, tasks: list[int], lines: list[str]) -> str:
    if any(line.lstrip().startswith("#SBATCH") for line in job.setup):
        raise UserError("SLURM would not read an #SBATCH line of --setup. Give the option to --sbatch.")
    if "\\" in str(plan.root):
        raise UserError("SLURM cannot write its log under a path with a backslash. Use another run.dir.")
    try:
        prefix = shlex.split(job.prefix or "")
    except ValueError as error:
        raise UserError(f"--prefix cannot be split into words: {error}.") from None
    may_be_container = (prefix or job.srun) and not job.python
    options: Options = {
        "job-name": plan.root.name,
        "nodes": str(job.nodes),
        "ntasks-per-node": "1",
        "time": job.time,
        "output": f"{str(plan.root).replace('%', '%%')}/logs/{name}-{'%A_%a' if plan.is_sweep else '%j'}.log",
        "open-mode": "append",
        **({"array": ",".join(map(str, tasks))} if plan.is_sweep else {}),
    }
    shipped = (resources.files("distgan.launch") / f"{name}.sbatch").read_text("utf-8")
    top = [
        *shipped.splitlines()[:2],
        "# Written by `distgan submit`. You can edit it and give it to sbatch yourself.",
        *(_directive(*option) for option in (options | job.sbatch).items()),
        "",
        f"cd {shlex.quote(os.getcwd())} || exit",
        *job.setup,
        f"export DISTGAN_CACHE={shlex.quote(str(job.cache))}",
        "",
        f"RUNS=({shlex.join(str(folder.root) for folder in plan.folders)})",
        "RUN=${RUNS[${SLURM_ARRAY_TASK_ID:-0}]}",
        *lines,
        f"SRUN=({shlex.join(job.srun)})",
        f"PREFIX=({shlex.join(prefix)})",
        f"PYTHON={shlex.quote(job.python or sys.executable)}",
        *(["CONTAINER_PYTHON=python3 # used instead, if it has distgan"] if may_be_container else []),
        "",
    ]
    return "\n".join(top) + shipped[shipped.index(RULE) :]


def _directive(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH --{name}"
    if not value.isprintable():
        raise UserError(f"The sbatch option --{name} cannot hold a line break or a control character: {value!r}.")
    quoted = shlex.quote(value.replace("\\", "\\\\"))  # sbatch reads a backslash as an escape, even in quotes
    return f"#SBATCH --{name}={quoted}"
