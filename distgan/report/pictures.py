"""The page's images, as data URIs within a budget."""

import base64
import io
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from distgan.conditions import kind_of
from distgan.conditions.base import spread
from distgan.report.runs import Run
from distgan.runs.ledger import Ledger

MOST_GRIDS = 100
LARGEST_PNG = 400_000  # bytes; larger grids are embedded as JPEG
SAMPLES_PER_CLASS = 6
THUMBNAIL = 64


def without_real_data(run: Run, grids: dict[int, Path]) -> dict[int, Path]:
    """Earlier releases captioned a grid with real rows of labels. Those since say that they do not."""
    if run.enlarges:
        return {}
    if run.folder.ledger.exists():  # the user's own pictures may be of anything; starts without `code` kept no ledger
        since, ledger = min((a["step"] for a in run.attempts if "code" in a), default=math.inf), Ledger(run.folder)
        grids = {step: path for step, path in grids.items() if 0 < step <= since or ledger.owns(path)}
    return {step: path for step, path in grids.items() if not run.has_label_rows or _has_synthetic_captions(path)}


def nearest_real_images(run: Run) -> tuple[int, str] | None:
    """The newest picture of the metric `memorisation`, with its step."""
    pictures = reversed(run.folder.memorisation_pictures().items())
    return next(((step, uri) for step, path in pictures if (uri := _grid_uri(path))), None)


def sample_grids(grids: dict[int, Path], budget: int) -> list[tuple[int, str]]:
    """Evenly spread steps with their grids, in about `budget` bytes. The first and the last are always there."""
    files = list(grids.items())
    newest = next(filter(None, (_grid_uri(path) for _, path in reversed(files))), None)
    if not newest:
        return []
    count = min(MOST_GRIDS, max(2, budget // len(newest)))
    chosen = (files[index] for index in spread(len(files), count))
    return [(step, uri) for step, path in chosen if (uri := _grid_uri(path))]


def class_strips(snapshot_folder: Path, names: Sequence[str], seconds: float) -> dict[str, str]:
    """A strip of samples for each name, in that order, for as many as the CPU makes in the time."""
    from distgan.sampling.generation import Renderer
    from distgan.sampling.grids import as_picture
    from distgan.sampling.plans import make_plan
    from distgan.snapshots.snapshot import load_snapshot

    snapshot = load_snapshot(snapshot_folder)
    spec, render = snapshot.spec, Renderer(snapshot.generator, snapshot.spec.size)
    indices = {name: index for index, name in enumerate(spec.condition.names)}
    known = [name for name in dict.fromkeys(names) if name in indices]
    stride = max(1, render.pass_size // 2)
    strips, deadline = {}, time.monotonic() + seconds
    for start in range(0, len(known), stride):
        part = known[start : start + stride]
        subsets = kind_of(spec.condition).select(snapshot.prior, [f"#{indices[name]}" for name in part], [])
        images = make_plan(subsets, SAMPLES_PER_CLASS * len(subsets)).images(render)
        for member, name in enumerate(part):
            strip = as_picture(np.hstack(list(images[member :: len(subsets)])))
            strip.thumbnail((THUMBNAIL * SAMPLES_PER_CLASS, THUMBNAIL))
            strips[name] = _encoded(strip, "png" if spec.size < THUMBNAIL else "jpeg")
        if time.monotonic() > deadline:
            break
    return strips


def _has_synthetic_captions(path: Path) -> bool:
    with suppress(OSError), Image.open(path) as grid:
        return grid.info.get("captions") == "synthetic"
    return False


def _grid_uri(path: Path) -> str | None:
    with suppress(OSError), Image.open(path) as grid:  # a rollback may have taken it away
        if path.stat().st_size <= LARGEST_PNG:
            return _uri(path.read_bytes(), "png")
        return _encoded(grid.convert("RGB"), "jpeg")
    return None


def _encoded(picture: Image.Image, kind: str) -> str:
    content = io.BytesIO()
    picture.save(content, kind, quality=88, subsampling=0)
    return _uri(content.getvalue(), kind)


def _uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
