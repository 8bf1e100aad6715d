"""Real `distgan` processes for benchmarks to watch."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from distgan.core.errors import UserError
from distgan.runs.folder import RunFolder, read_records

DISTGAN = (sys.executable, "-m", "distgan")


def write_random_set(path: Path, size: int, channels: int, classes: int, count: int) -> None:
    """An .npz of smooth random images, which compress about as photographs do."""
    random = np.random.default_rng(0)
    coarse = random.integers(0, 248, (count, -(-size // 4), -(-size // 4), channels), np.uint8)
    images = coarse.repeat(4, 1).repeat(4, 2)[:, :size, :size]
    np.savez(path, images + random.integers(0, 8, images.shape, np.uint8), np.arange(count) % classes)


@contextmanager
def watched_training(words: Sequence[str], run: RunFolder) -> Iterator[Iterator[tuple[float, dict[str, float]]]]:
    """Start `distgan train` and yield its new log lines, each with the seconds since the start. SIGTERM ends it."""
    seen, started = len(list(read_records(run.metrics))), time.perf_counter()
    output = run.root.with_suffix(".log")

    def lines() -> Iterator[tuple[float, dict[str, float]]]:
        nonlocal seen
        while True:
            running = process.poll() is None
            for record in list(read_records(run.metrics))[seen:]:
                seen += 1
                yield time.perf_counter() - started, record
            if not running:
                raise UserError(f"Training ended before it could be timed:\n{output.read_text()[-2000:]}")
            time.sleep(0.1)

    command = [*DISTGAN, "train", *words, f"run.dir={run.root}"]
    with output.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield lines()
        finally:
            process.terminate()
