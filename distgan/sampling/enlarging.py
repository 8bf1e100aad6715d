"""Super-resolution of images of any size, in tiles."""

import functools
import itertools
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from distgan.conditions import kind_of
from distgan.conditions.kinds import FACTOR, bicubic, shrink
from distgan.core.errors import UserError
from distgan.data.images import survey
from distgan.data.images.fitting import with_channels
from distgan.data.sources.files import Folder
from distgan.data.sources.items import Item, is_image, read_file
from distgan.models.generator import Generator
from distgan.sampling.generation import noise, to_uint8
from distgan.sampling.grids import as_picture, draw_sheet, save_picture
from distgan.snapshots.snapshot import load_snapshot

BLOCK = 16  # noise is drawn in squares of this side; an output pixel depends on less than one around it
TILE = 8 * BLOCK
MAX_PIXELS = 4096 * 4096


@torch.no_grad()
def enlarge(generator: Generator, pixels: np.ndarray, seed: int = 0, noises: int = 1) -> np.ndarray:
    """uint8 HWC to four times the side: the mean over `noises` draws. The tiles leave no seams."""
    device = next(generator.parameters()).device
    height, width, channels = pixels.shape
    large = np.empty((height * FACTOR, width * FACTOR, channels), np.uint8)
    for top, left in itertools.product(range(0, height, TILE), range(0, width, TILE)):
        y, x = max(top - BLOCK, 0), max(left - BLOCK, 0)
        small = _to_float(pixels[None, y : top + TILE + BLOCK, x : left + TILE + BLOCK]).to(device)
        shape = generator.noise_shape(small)
        total = torch.zeros((), device=device)
        for draw in range(noises):
            total = total + generator(noise_map(seed, draw, y, x, shape).to(device), small)
        tile = _to_pixels(total / noises)[0, (top - y) * FACTOR :, (left - x) * FACTOR :]
        target = large[top * FACTOR : (top + TILE) * FACTOR, left * FACTOR : (left + TILE) * FACTOR]
        target[:] = tile[: target.shape[0], : target.shape[1]]
    return large


def noise_map(seed: int, draw: int, top: int, left: int, shape: tuple[int, ...]) -> Tensor:
    """A window, from a block's corner, on one endless map of noise for each seed and draw."""
    depth, height, width = shape
    rows, columns = (
        range(start // BLOCK, -(-(start + side) // BLOCK)) for start, side in ((top, height), (left, width))
    )
    blocks = noise(seed, [draw << 40 | row << 20 | column for row in rows for column in columns], (depth, BLOCK, BLOCK))
    whole = blocks.unflatten(0, (len(rows), len(columns))).permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)
    return whole[None, :, :height, :width]


def enlarge_files(model: str, source: Path, out: Path, seed: int, noises: int, device: torch.device) -> int:
    """An image to an image, or a folder's images to PNG files in the same arrangement."""
    if not source.exists():
        raise UserError(f"There is no image or folder at '{source}'.")
    if source.is_dir():
        names = [name for name in Folder(source).files if is_image(name)]
        jobs = {out / (name if name.endswith(".png") else f"{name}.png"): source / name for name in names}
        if not jobs or len(jobs) < len(names):
            raise UserError(f"'{source}' must hold images, and no two named like a.jpg and a.jpg.png.")
    elif out.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff"):
        jobs = {out: source}
    else:
        raise UserError(f"For one image, --out names a picture, such as {source.stem}-large.png.")
    if taken := next((target for target in jobs if target.exists()), None):
        raise UserError(f"'{taken}' exists already. Remove it, or use another --out.")
    snapshot = load_snapshot(model, device)
    spec = snapshot.spec
    if not kind_of(spec.condition).spatial:
        raise UserError(f"'{model}' is no super-resolution model. Train one from the preset light-superres.")
    items = [Item(str(path), 0, functools.partial(read_file, str(path))) for path in jobs.values()]
    reading = survey.Reading.of(items, spec.intensity_range, spec.bands)
    if objection := survey.objection(survey.table(map(reading.examine, items)), lambda n: items[n].name, reading):
        raise UserError(f"{objection} That is an option of `distgan pack`, which the model's data did not have.")
    for target, item in zip(tqdm(jobs, "enlarging", unit="image", disable=None), items, strict=True):
        pixels, _ = reading(item)
        if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
            raise UserError(f"'{item.name}' has more than {MAX_PIXELS:,} pixels. Cut it into parts.")
        save_picture(
            as_picture(enlarge(snapshot.generator, with_channels(pixels, spec.channels), seed, noises)), target
        )
    return len(jobs)


def save_comparison_grid(generator: Generator, images: Tensor, path: Path) -> None:
    """Real uint8 NHWC images under their shrunk, bicubic and generated versions."""
    real = images[:8].cpu().numpy()
    small = shrink(_to_float(real))
    rows = [
        ("input", _to_pixels(F.interpolate(small, scale_factor=FACTOR))),
        ("bicubic", _to_pixels(bicubic(small))),
        ("generated", np.stack([enlarge(generator, pixels) for pixels in _to_pixels(small)])),
        ("real", real),
    ]
    save_picture(draw_sheet(rows), path)


def _to_float(pixels: np.ndarray) -> Tensor:
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def _to_pixels(images: Tensor) -> np.ndarray:
    return to_uint8(images).permute(0, 2, 3, 1).cpu().numpy()
