"""Batch scripts: a top part made from the user's choices, above the body of the shipped script."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from distgan.config.settings import Settings
from distgan.errors import UserError

RULE = "\n# ----------"
CPUS_PER_GPU = 6
CPUS_WITHOUT_GPU = 2
WARNING_SECONDS = 300
_SET_BY_OPTIONS = {"--array", "-a", "--nodes", "-N", "--time", "-t", "--ntasks", "-n", "--ntasks-per-node", "--wrap"}


@dataclass(frozen=True)
class Job:
    """What the user asks of SLURM, and how a node starts Python."""

    nodes: int
    gpus_per_node: int
    time: str
    cache: Path
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    cpus: int | None = None
    memory: str | None = None
    name: str | None = None
    setup: Sequence[str] = ()
    prefix: str | None = None
    python: str | None = None
    sbatch: Sequence[str] = ()
    warning: int | None = None
    max_stalls: int = 3

    @property
    def world_size(self) -> int:
        return self.nodes * max(1, self.gpus_per_node)


def training_script(job: Job, root: Path, runs: list[Path], array: list[int] | None) -> str:
    limit = seconds_of(job.time)
    warning = job.warning or int(min(WARNING_SECONDS, limit / 4))
    if warning >= limit:
        raise UserError(f"--warning {warning} is not shorter than --time {job.time}, so the job would never train.")
    options = {"--signal": f"B:USR1@{warning}", "--requeue": None}
    lines = ['ARGUMENTS=("$RUN/config.yaml")', f"GPUS_PER_NODE={job.gpus_per_node}", f"MAX_STALLS={job.max_stalls}"]
    return _script("train", job, root, runs, array, options, lines)


def scoring_script(job: Job, root: Path, runs: list[Path], array: list[int] | None, settings: list[Settings]) -> str:
    lines = ["case ${SLURM_ARRAY_TASK_ID:-0} in"]
    for index, member in enumerate(settings):
        way = member.eval
        values = way.model_dump(exclude={"every", "reference"}, exclude_none=True) | {"metrics": ",".join(way.metrics)}
        words = [way.reference or str(member.data.path)]
        words += [f"--{key.replace('_', '-')}={value}" for key, value in values.items()]
        lines.append(f"{index}) ARGUMENTS=({shlex.join(words)}) ;;")
    gpus = min(1, job.gpus_per_node)
    cpus = job.cpus and max(1, job.cpus // max(1, job.gpus_per_node))
    small = replace(job, nodes=1, gpus_per_node=gpus, cpus=cpus, name=f"{job.name or root.name}-eval")
    return _script("score", small, root, runs, array, {}, [*lines, "esac"])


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


def _script(
    name: str,
    job: Job,
    root: Path,
    runs: list[Path],
    array: list[int] | None,
    options: dict[str, str | None],
    lines: list[str],
) -> str:
    shipped = (resources.files("distgan.launch") / f"{name}.sbatch").read_text("utf-8")
    top = [
        *shipped.splitlines()[:2],
        "# Written by `distgan submit`. You can edit it and give it to sbatch yourself.",
        *(_directive(*option) for option in _options(name, job, root, array, options).items()),
        "",
        f"cd {shlex.quote(os.getcwd())} || exit",
        *job.setup,
        f"export DISTGAN_CACHE={shlex.quote(str(job.cache))}",
        "",
        f"RUNS=({shlex.join(map(str, runs))})",
        "RUN=${RUNS[${SLURM_ARRAY_TASK_ID:-0}]}",
        *lines,
        *_interpreter(job),
        "",
    ]
    return "\n".join(top) + shipped[shipped.index(RULE) :]


def _options(
    name: str, job: Job, root: Path, array: list[int] | None, own: dict[str, str | None]
) -> dict[str, str | None]:
    if "\\" in str(root):
        raise UserError("SLURM cannot write its log under a path with a backslash. Use another run.dir.")
    log = f"{str(root).replace('%', '%%')}/logs/{name}-{'%j' if array is None else '%A_%a'}.log"
    chosen = {
        "--job-name": job.name or root.name,
        "--nodes": job.nodes,
        "--gpus-per-node": job.gpus_per_node,
        "--ntasks-per-node": 1,
        "--cpus-per-task": job.cpus or CPUS_PER_GPU * job.gpus_per_node or CPUS_WITHOUT_GPU,
        "--mem": job.memory,
        "--time": job.time,
        "--partition": job.partition,
        "--account": job.account,
        "--qos": job.qos,
        "--array": array and ",".join(map(str, array)),
        "--output": log,
        "--open-mode": "append",
    }
    options: dict[str, str | None] = {key: str(value) for key, value in chosen.items() if value}
    extra = dict(map(_parse_option, job.sbatch))
    if "gpu" in (extra.get("--gres") or ""):  # some clusters know only this spelling
        options.pop("--gpus-per-node", None)
    return options | own | extra


def _parse_option(text: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(-[A-Za-z]|(?:--)?[a-z][a-z-]+)(?:[= ](.*))?", text.strip(), re.DOTALL)
    if not match:
        raise UserError(f"--sbatch '{text}' is not one option. Write one for each, such as --sbatch constraint=h100.")
    name = match[1] if match[1].startswith("-") else f"--{match[1]}"
    if name in _SET_BY_OPTIONS:
        raise UserError(f"{name} follows from --nodes, --gpus-per-node, --time and --sweep. Leave it out of --sbatch.")
    return name, match[2]


def _directive(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH {name}"
    if not value.isprintable():
        raise UserError(f"The sbatch option {name} cannot hold a line break or a control character: {value!r}.")
    quoted = shlex.quote(value.replace("\\", "\\\\"))  # sbatch reads a backslash as an escape, even in quotes
    return f"#SBATCH {name}{'=' if name.startswith('--') else ' '}{quoted}"


def _interpreter(job: Job) -> list[str]:
    try:
        prefix = shlex.split(job.prefix or "")
    except ValueError as error:
        raise UserError(f"--prefix cannot be split into words: {error}.") from None
    lines = [f"PREFIX=({shlex.join(prefix)})", f"PYTHON={shlex.quote(job.python or sys.executable)}"]
    if prefix and not job.python:
        lines.append('"${PREFIX[@]}" python3 -m distgan --help &>/dev/null && PYTHON=python3 # a container\'s own')
    return lines
