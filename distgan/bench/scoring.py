"""Scoring: the extractor, a whole score from folders, and the distances on their own."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from distgan.bench.stages import Timing, seconds_of
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.evaluation import score
from distgan.evaluation.metrics.classes import class_table
from distgan.evaluation.metrics.frechet import Gaussian, frechet_distance
from distgan.evaluation.metrics.neighbours import Neighbourhoods
from distgan.evaluation.scorer import runtime_on
from distgan.runtime.precision import plain_float32

WIDTH = 2048
INCEPTION_GFLOP = 11.4


def measure(settings: Settings, scratch: Path, large: bool) -> Iterator[Timing]:
    device = runtime_on(None).device
    yield from _distances(device, large)
    try:
        yield from _from_folders(settings.data.size or 32, scratch, device, large)
    except UserError as error:
        notify(f"Scoring from folders was not timed. {error}")


def _distances(device: torch.device, large: bool) -> Iterator[Timing]:
    count, classes = (50_000, 1000) if large else (5000, 100)
    random = torch.Generator().manual_seed(0)
    generated, real = (torch.rand(count, WIDTH, generator=random) for _ in range(2))
    search = Neighbourhoods(generated, real, device)
    members = [(str(index), rows, rows) for index, rows in enumerate(torch.arange(count).chunk(classes))]
    full_rank = [Gaussian.of_rows(rows[: 2 * WIDTH]) for rows in (generated, real)]
    cases: dict[str, Callable[[], object]] = {
        "Fréchet distance, full rank": lambda: frechet_distance(*full_rank),
        f"intra-class FID and floors, {classes:,} classes": lambda: class_table(members, search, ["intra_fid"]),
        f"precision, recall, density, coverage, {count:,} × {count:,}": search.manifold_scores,
    }
    with plain_float32(device):
        durations = {case: seconds_of(work) for case, work in cases.items()}
    yield from (Timing("score", case, seconds, "s") for case, seconds in durations.items())


def _from_folders(size: int, scratch: Path, device: torch.device, large: bool) -> Iterator[Timing]:
    on_gpu = device.type == "cuda"
    count = (2000 if on_gpu else 32) * (10 if large else 1)
    generated, real = (_noise_folder(scratch / f"score-{side}", count, size, side) for side in range(2))
    for metrics, precision in [("fid", "fp32"), ("all", "fp32"), *[("fid", "tf32"), ("fid", "fp16")] * on_gpu]:
        start = time.perf_counter()
        fid = score(generated, real, device=device, metrics=metrics, precision=precision, cache=False)["fid"]
        rate = 2 * count / (time.perf_counter() - start)
        title = f"{metrics} of 2 × {count:,} PNGs of {size} px, {precision}"
        yield Timing("score", title, rate, "images/s", {"fid": fid, "GFLOP/s": rate * INCEPTION_GFLOP})


def _noise_folder(folder: Path, count: int, size: int, seed: int) -> Path:
    random = np.random.default_rng(seed)
    for index in range(count):
        path = folder / f"class-{index % 4}" / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8))
        coarse.resize((size, size), Image.Resampling.BICUBIC).save(path, compress_level=1)
    return folder
