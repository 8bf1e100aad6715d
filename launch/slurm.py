"""The two SLURM commands that a login node needs."""

import shutil
import subprocess
from pathlib import Path

from distgan.errors import UserError
from distgan.run_folder import RunFolder, read_object

SQUEUE_SECONDS = 10


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise UserError("There is no `sbatch` here. Submit from a login node, or see the script with --dry-run.")


def sbatch(script: Path, *options: str) -> str:
    """The id of the queued job."""
    done = subprocess.run(["sbatch", "--parsable", *options, script], capture_output=True, text=True)
    if done.returncode or not done.stdout.strip():
        raise UserError(f"SLURM did not take {script}. Change the options and submit again.\n{done.stderr.strip()}")
    return done.stdout.split()[-1].partition(";")[0]


def queued_jobs(folders: list[RunFolder]) -> dict[Path, tuple[str, str]]:
    """The id and state of each run's last submitted job, where SLURM still has it."""
    ids = {folder.root: job for folder in folders if (job := read_object(folder.job).get("id"))}
    if not ids or not shutil.which("squeue"):
        return {}
    jobs = ",".join({job.partition("_")[0] for job in ids.values()})
    command = ["squeue", "--noheader", "--array", f"--jobs={jobs}", "--format=%i %T"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=SQUEUE_SECONDS).stdout
    except subprocess.TimeoutExpired:
        return {}
    states = dict(line.partition(" ")[::2] for line in listing.splitlines())
    return {root: (job, states[job].lower()) for root, job in ids.items() if job in states}
