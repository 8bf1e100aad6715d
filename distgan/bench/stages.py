"""What the stages' benchmarks share. Each runs in a process of its own, so that its peak memory is its own."""

import gc
import multiprocessing
import pkgutil
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distgan.config.settings import Settings
from distgan.core.errors import UserError

DISTGAN = (sys.executable, "-m", "distgan")
STAGES = {
    "pack": "data:measure_pack",
    "stream": "data:measure_stream",
    "step": "step:measure",
    "checkpoint": "checkpoint:measure",
    "scaling": "scaling:measure",
    "sample": "sampling:measure",
    "score": "scoring:measure",
}


@dataclass
class Timing:
    """One row of `distgan bench`."""

    stage: str
    case: str
    rate: float
    unit: str
    details: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        details = (f"{name} {value:{'' if isinstance(value, str) else '.3g'}}" for name, value in self.details.items())
        rate = f"{self.rate:,.0f}" if self.rate >= 100 else f"{self.rate:.3g}"
        return f"{self.stage:<11}{self.case:<52} {rate:>9} {self.unit}\n{'':<13}{', '.join(details)}"


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    """The median. The collector of garbage stays on, as in real use."""
    return statistics.median(timeit.repeat(work, gc.enable, number=1, repeat=repeats))


def run_stages(settings: Settings, stages: Sequence[str], large: bool) -> Iterator[Timing]:
    if unknown := [stage for stage in stages if stage not in STAGES]:
        raise UserError(f"There is no stage '{unknown[0]}'. The stages are {', '.join(STAGES)}.")
    for stage in stages:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield from process.submit(_run_stage, stage, settings, large).result()


def time_beside(command: str, ours: Timing) -> Timing:
    """Another trainer's step on the same recipe. Its command prints the seconds of one step as its last word."""
    done = subprocess.run(shlex.split(command), stdout=subprocess.PIPE, text=True)
    try:
        done.check_returncode()
        seconds = float(done.stdout.split()[-1])
    except (subprocess.CalledProcessError, IndexError, ValueError):
        raise UserError(f"`{command}` must succeed and end its output with the seconds of one step.") from None
    ratio = seconds / ours.details["seconds"]
    return Timing("beside", command, ours.rate / ratio, ours.unit, {"seconds": seconds, "times ours": ratio})


def _run_stage(stage: str, settings: Settings, large: bool) -> list[Timing]:
    measure, timings = pkgutil.resolve_name(f"distgan.bench.{STAGES[stage]}"), []
    with tempfile.TemporaryDirectory(prefix="distgan-bench-") as scratch:
        for timing in measure(settings, Path(scratch), large):
            peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
            timing.details["peak GB"] = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
            timings.append(timing)
    return timings
