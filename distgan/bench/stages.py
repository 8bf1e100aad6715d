"""Runs each stage's benchmark in a process of its own, so that its peak memory is its own."""

import importlib
import multiprocessing
import resource
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from distgan.bench.timing import Timing
from distgan.config.settings import Settings
from distgan.core.errors import UserError

STAGES = {
    "pack": "data:measure_pack",
    "stream": "data:measure_stream",
    "step": "step:measure",
    "checkpoint": "checkpoint:measure",
    "scaling": "scaling:measure",
    "sample": "sampling:measure",
    "score": "scoring:measure",
}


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
    ratio = seconds / float(ours.details["seconds"])
    return Timing("beside", command, ours.rate / ratio, ours.unit, {"seconds": seconds, "times ours": ratio})


def format_row(timing: Timing) -> str:
    details = (
        f"{name} {value if isinstance(value, str) else f'{value:.3g}'}" for name, value in timing.details.items()
    )
    rate = f"{timing.rate:,.0f}" if timing.rate >= 100 else f"{timing.rate:.3g}"
    return f"{timing.stage:<11}{timing.case:<52} {rate:>9} {timing.unit}\n{'':<13}{', '.join(details)}"


def _run_stage(stage: str, settings: Settings, large: bool) -> list[Timing]:
    module, function = STAGES[stage].split(":")
    measure = getattr(importlib.import_module(f"distgan.bench.{module}"), function)
    timings = []
    with tempfile.TemporaryDirectory(prefix="distgan-bench-") as scratch:
        for timing in measure(settings, Path(scratch), large):
            peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
            timing.details["peak GB"] = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
            timings.append(timing)
    return timings
