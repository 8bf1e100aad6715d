"""Pack, train, sample and report, with the commands that a user would type."""

import shlex
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

from distgan.core.errors import UserError, notify
from distgan.core.files import atomic
from distgan.runs.folder import RunFolder

_IMAGES = resources.files("distgan.demo") / "fashion-mnist.npz"


def write_photos(folder: Path) -> None:
    """The shipped Fashion-MNIST images, a folder for each class, on a black margin that makes them 32 pixels wide."""
    with _IMAGES.open("rb") as file, atomic(folder) as partial:
        for name, images in np.load(file).items():
            (partial / name).mkdir(parents=True)
            for index, pixels in enumerate(images):
                Image.fromarray(np.pad(pixels, 2)).save(partial / name / f"{index:03}.png")


def _holds_our_photos(folder: Path) -> bool:
    with _IMAGES.open("rb") as file:
        return all((folder / name / "000.png").exists() for name in np.load(file))


def run_demo(folder: Path, overrides: Sequence[str], command: Callable[[list[str]], object]) -> None:
    photos, shards, run, grid = (folder / name for name in ("photos", "shards", "run", "grid.png"))
    if (photos.exists() or grid.exists()) and not _holds_our_photos(photos):
        raise UserError(f"'{folder}' holds `photos` or grid.png, which the demo did not write. Use another --out.")
    if not photos.exists():
        write_photos(photos)
    for words in (
        ["pack", f"{photos}", f"{shards}", "--size", "32"],
        ["train", "tiny", f"data.path={shards}", f"run.dir={run}", *overrides],
        ["sample", f"{run}", "--out", f"{grid}"],
        ["report", f"{run}"],
    ):
        notify(f"$ distgan {shlex.join(words)}")
        command(words)
    print(f"Look at {grid} and {RunFolder(run).report}")
