"""One writer for each run folder, without `flock` and without comparing the clocks of two machines.

Claims are numbered files, and the highest one counts. Creating a file exclusively is atomic on NFS, Lustre and GPFS
too, so only one of two jobs gets the next number. The holder touches its file as a sign of life.
"""

import json
import os
import re
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from distgan.core.errors import UserError, notify
from distgan.core.waits import repeating
from distgan.runs.folder import RunFolder, numbered, read_object

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0
ORPHAN_SECONDS = 120.0


class Claim:
    """`Claim(folder)` only looks. `hold` fails if another job has come in since, so what was read between is valid."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._number = _highest(folder) + 1
        self._previous = folder.claims / str(self._number - 1)
        self._path = folder.claims / str(self._number)
        self.holder = read_object(self._previous)

    def wait_until_free(self) -> None:
        deadline, launcher = time.monotonic() + ORPHAN_SECONDS, self.holder.get("launcher")
        while launcher and self.holder_alive() and not _is_running(launcher) and time.monotonic() < deadline:
            time.sleep(0.1)  # it has lost its launcher, and is saving
        alive = self.holder_alive()
        if alive is None:
            notify(f"Waiting up to {SILENCE_SECONDS:.0f} s for a sign of life from {self._describe_holder()}.")
            alive = self._holder_beats()
        if alive:
            raise self._in_use()

    def seems_held(self) -> bool:
        """A quick answer for a login node, which does compare clocks. No write relies on it."""
        alive = self.holder_alive()
        return time.time() - _last_beat(self._previous) < SILENCE_SECONDS if alive is None else alive

    def refuse_if_held(self) -> None:
        if self.seems_held():
            raise self._in_use()

    def holder_alive(self) -> bool | None:
        """None where only watching the claim for a while can tell."""
        if self._number == 1 or self.holder.get("released"):
            return False
        if self.holder.get("machine") == _machine():
            return _is_running(self.holder["process"]) and not self._is_copy()
        job, restarts = _slurm_job()
        if job and job == self.holder.get("job") and restarts > self.holder["restarts"]:
            return False
        return None

    @contextmanager
    def hold(self) -> Iterator[None]:
        self._folder.claims.mkdir(parents=True, exist_ok=True)
        try:
            file = self._path.open("x")
        except FileExistsError:
            raise self._lost() from None
        try:
            with file:
                json.dump(_identity() | {"inode": os.fstat(file.fileno()).st_ino}, file)
        except OSError:
            self._path.unlink()  # an empty claim would keep the next job waiting
            raise
        try:
            self.check()
            for number, path in numbered(self._folder.claims).items():
                if number < self._number:
                    path.unlink(missing_ok=True)
            with repeating(BEAT_SECONDS, self._beat):
                yield
        finally:
            with suppress(OSError), self._path.open("r+") as released:  # in place, so that it works on a full disk
                released.write('{"released": true}')
                released.truncate()

    def check(self) -> None:
        """Call before each write: a job that was frozen for long may have been taken for dead."""
        if _highest(self._folder) != self._number:
            raise self._lost()

    def _beat(self) -> None:
        with suppress(OSError):
            os.utime(self._path)

    def _holder_beats(self) -> bool:
        first, deadline = _last_beat(self._previous), time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            if _last_beat(self._previous) != first:
                return not read_object(self._previous).get("released")
        return False

    def _is_copy(self) -> bool:
        """The copy of a live run's folder is nobody's."""
        with suppress(FileNotFoundError):
            return self._previous.stat().st_ino != self.holder["inode"]
        return False

    def _describe_holder(self) -> str:
        if "host" not in self.holder:
            return "another job"
        job = f" (SLURM job {self.holder['job'].rpartition('/')[2]})" if self.holder["job"] else ""
        return f"process {self.holder['process'][0]} on {self.holder['host']}{job}"

    def _in_use(self) -> UserError:
        holder = self._describe_holder()
        return UserError(f"{self._folder.root} is in use by {holder}. Stop that job, or use another run.dir.")

    def _lost(self) -> UserError:
        return UserError(f"Another job has claimed {self._folder.root}, so this one stops without writing to it.")


def ending_with_launcher() -> AbstractContextManager[None]:
    """A killed launcher leaves its ranks running. They would hold the claim, or join the next job's rendezvous."""
    launcher = os.getppid()

    def follow() -> None:
        adopted = launcher == 1 and not re.search("accelerate|torch", " ".join(psutil.Process(1).cmdline()))
        if adopted or os.getppid() != launcher:
            os.kill(os.getpid(), signal.SIGTERM)

    return repeating(0.25, follow) if _has_launcher() else nullcontext()


def _has_launcher() -> bool:
    """Whether the parent process is `accelerate launch` or torchrun."""
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_MODE" in os.environ


def _highest(folder: RunFolder) -> int:
    return max(numbered(folder.claims), default=0)


def _last_beat(path: Path) -> float:
    try:
        with path.open() as file:  # opening makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return 0.0


def _identity() -> dict[str, Any]:
    job, restarts = _slurm_job()
    return {
        "host": socket.gethostname(),
        "machine": _machine(),
        "process": _process(os.getpid()),
        "launcher": _process(os.getppid()) if _has_launcher() else None,
        "job": job,
        "restarts": restarts,
    }


def _machine() -> str:
    """Equal only where process ids mean the same: one boot of one host, and one container."""
    if not psutil.LINUX:
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"


def _process(pid: int) -> list[float] | None:
    """The id and the start time, since ids are used again."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # Linux counts from the boot, whose date moves when the clock is set.
        return [pid, process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)]
    except psutil.NoSuchProcess:
        return None


def _is_running(process: list[float]) -> bool:
    now = _process(int(process[0]))
    return now is not None and abs(now[1] - process[1]) < 1.5


def _slurm_job() -> tuple[str | None, int]:
    job = os.environ.get("SLURM_JOB_ID")
    cluster = os.environ.get("SLURM_CLUSTER_NAME", "")
    return job and f"{cluster}/{job}", int(os.environ.get("SLURM_RESTART_COUNT", 0))
