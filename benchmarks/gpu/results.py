"""Running commands against a deadline, with what is known so far always on disk."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from distgan.core.files import write_json

GRACE_SECONDS = 10  # for a run to save when its time is up
KEPT_OUTPUT = 6000


class Results:
    """Each check is `running`, `passed`, `failed`, `out of time` or `skipped`."""

    def __init__(self, path: Path, logs: Path, facts: Mapping[str, Any]) -> None:
        self.path, self.logs, self.facts = path, logs, facts
        self.checks: dict[str, dict[str, Any]] = {}
        self.interrupted = threading.Event()
        self._lock = threading.Lock()
        logs.mkdir(parents=True, exist_ok=True)

    def note(self, name: str, **known: Any) -> None:
        with self._lock:
            before = self.checks.get(name, {})
            if before | known != before:
                self.checks[name] = before | known
                write_json(self.path, {**self.facts, "checks": self.checks})
                if known.get("state", before.get("state")) != before.get("state"):
                    print(f"{name}: {known['state']}", flush=True)

    def run(
        self,
        name: str,
        command: Sequence[object],
        deadline: float,
        findings: Callable[[str], dict[str, Any]] = lambda output: {},
        environment: Mapping[str, str] | None = None,
    ) -> bool:
        """`findings` is asked each second, with the output so far. Gives whether the command succeeded in time."""
        started, log = time.time(), self.logs / f"{name.replace('/', '-')}.log"

        def has_time() -> bool:
            return time.time() < deadline - GRACE_SECONDS and not self.interrupted.is_set()

        if not has_time():
            self.note(name, state="out of time")
            return False
        self.note(name, state="running")
        with log.open("w") as file:
            try:
                env = {**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})}
                process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=env, process_group=0)
            except OSError as error:
                self.note(name, state="failed", output=str(error))
                return False
        while process.poll() is None and has_time():
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self.note(name, **findings(log.read_text(errors="replace")))
        state = {None: "out of time", 0: "passed"}.get(process.poll(), "failed")
        _end(process)
        output, seconds = log.read_text(errors="replace"), round(time.time() - started)
        self.note(name, **{"state": state, "seconds": seconds, "output": output[-KEPT_OUTPUT:], **findings(output)})
        return state == "passed"


def _end(process: subprocess.Popen[bytes]) -> None:
    """With all that it started, which would hold the GPU's memory."""
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            os.killpg(process.pid, signal.SIGTERM)
            for survivor in psutil.wait_procs(family, GRACE_SECONDS)[1]:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()
        process.wait()
