"""The two SLURM commands that a login node needs."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from distgan.core.errors import UserError, notify
from distgan.launch.options import CPUS, GPUS, MEMORY, REQUEUE
from distgan.runs.folder import RunFolder, read_object

SQUEUE_SECONDS = 10
UNKNOWN = "unknown"
# The others are SBATCH_ and the option's name.
_VARIABLES = {
    "time": ["SBATCH_TIMELIMIT"],
    "mem": ["SBATCH_MEM_PER_NODE"],
    "array": ["SBATCH_ARRAY_INX"],
    "switches": ["SBATCH_REQ_SWITCH"],
    "clusters": ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"],
}


class Queued(NamedTuple):
    id: str
    cluster: str | None = None
    """None for the one that the login node belongs to."""

    def __str__(self) -> str:
        return f"{self.id} on cluster {self.cluster}" if self.cluster else self.id

    @property
    def cluster_option(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise UserError("There is no `sbatch` here. Submit from a login node, or see the script with --dry-run.")


def sbatch(script: Path, *options: str) -> Queued:
    command = ["sbatch", "--parsable", *options, str(script)]
    done = subprocess.run(command, capture_output=True, text=True, env=_environment_for(script.read_text("utf-8")))
    answers = re.findall(r"(\d+)(?:;(\S+))?[ \t]*$", done.stdout, re.MULTILINE)  # a site's wrapper may say more
    if done.returncode or not answers:
        raise UserError(f"SLURM did not take {script}. Change the options and submit again.\n{done.stderr.strip()}")
    return Queued(answers[-1][0], answers[-1][1] or None)


def queued_jobs(folders: list[RunFolder]) -> dict[Path, tuple[Queued, str]]:
    """Each run's last submitted job and its state, unless SLURM says that it no longer has it."""
    records = {folder.root: read_object(folder.job) for folder in folders}
    jobs = {root: Queued(record["id"], record.get("cluster")) for root, record in records.items() if record.get("id")}
    if not shutil.which("squeue"):
        return {}
    states: dict[Queued, str] = {}
    for cluster in {job.cluster for job in jobs.values()}:
        states |= _states([job for job in jobs.values() if job.cluster == cluster])
    return {root: (job, states[job]) for root, job in jobs.items() if job in states}


def refuse_if_queued(folders: list[RunFolder]) -> None:
    for root, (job, state) in queued_jobs(folders).items():
        if state == UNKNOWN:
            raise UserError(
                f"SLURM does not say whether job {job} for {root} has ended. Try again when `squeue` answers, or "
                f"delete {RunFolder(root).job} if you know that it has."
            )
        if state != "completing":
            cancel = " ".join(["scancel", *job.cluster_option, job.id])
            raise UserError(f"Job {job} is {state} for {root}. Let it run, or end it with `{cancel}`.")


def _states(jobs: list[Queued]) -> dict[Queued, str]:
    """Of jobs on one cluster."""
    ids = ",".join({job.id.partition("_")[0] for job in jobs})
    command = ["squeue", *jobs[0].cluster_option, "--noheader", "--array", f"--jobs={ids}", "--format=%i %T"]
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=SQUEUE_SECONDS, env=unfiltered)
    except subprocess.TimeoutExpired:
        return dict.fromkeys(jobs, UNKNOWN)
    if done.returncode and "Invalid job id" not in done.stderr:  # which it says of one that has ended
        return dict.fromkeys(jobs, UNKNOWN)
    states = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
    return {job: states[job.id].lower() for job in jobs if job.id in states}


def _environment_for(script: str) -> dict[str, str]:
    """sbatch lets SBATCH_ variables override a script, so those that would are left out."""
    names = {*re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE), *GPUS, *CPUS, "array", "wait"}
    for group in (MEMORY, REQUEUE):
        names.update(group if names.intersection(group) else ())
    if "#SBATCH --gres" not in script and not re.search(r"\bgpu\b", os.environ.get("SBATCH_GRES", "")):
        names.remove("gres")
    variables = (_VARIABLES.get(name, [f"SBATCH_{name.upper().replace('-', '_')}"]) for name in names)
    overriding = {variable for spellings in variables for variable in spellings} & os.environ.keys()
    if overriding:
        notify(f"The job's own options hold, and {', '.join(sorted(overriding))} in the environment does not.")
    return {name: value for name, value in os.environ.items() if name not in overriding}
