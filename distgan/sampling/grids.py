"""Captioned sheets of images."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from distgan.conditions import kind_of
from distgan.conditions.base import Subset
from distgan.config.data import DataSpec
from distgan.core.files import atomic
from distgan.data.images.lettering import Lettering
from distgan.data.loading.prior import ConditionPrior
from distgan.models.generator import Generator
from distgan.sampling.generation import Renderer
from distgan.sampling.plans import Plan, make_plan

Row = tuple[str, np.ndarray]  # a caption and its uint8 NHWC images

_GAP = 2
_SMALLEST_CELL = 64
_WIDEST_CAPTION = 18  # in font sizes
_INK = (0, 0, 0)


def overview_shape(size: int) -> tuple[int, int]:
    """Rows at most, and columns, of a grid that nobody asked a count for."""
    return (20, 10) if size <= 64 else (10, 8) if size <= 128 else (6, 4)


def grid_plan(
    spec: DataSpec, prior: ConditionPrior, seed: int, subsets: Sequence[Subset] = (), count: int | None = None
) -> Plan:
    kind, (rows, columns) = kind_of(spec.condition), overview_shape(spec.size)
    if count:  # every class if each can have an image or more; of very many classes, a few full rows
        rows = count if kind.has_classes and len(kind.names) <= rows else -(-count // columns)
    subsets = subsets or kind.overview(prior, rows if count or kind.has_classes else min(rows, 8))
    return make_plan(subsets, count or columns * (len(subsets) if len(subsets) > 1 else columns), seed)


def save_sample_grid(
    generator: Generator, spec: DataSpec, prior: ConditionPrior, path: Path, seed: int = 0, most: int | None = None
) -> None:
    """The grid from fixed noise that training writes, of at most so many images."""
    marks = PngImagePlugin.PngInfo()
    if prior.summary:  # a report leaves out grids whose captions may be real rows
        marks.add_text("captions", "synthetic")
    plan = grid_plan(spec, prior, seed)
    if most and most < len(plan):
        plan = plan[: most - most % min(most, len(plan.subsets))]
    save_picture(draw_sheet(rows_of(plan, plan.images(Renderer(generator, spec.size)))), path, pnginfo=marks)


def save_picture(picture: Image.Image, path: Path, quality: int = 95, **options: Any) -> None:
    with atomic(path) as partial:
        picture.save(partial, quality=quality, **options)


def rows_of(plan: Plan, images: np.ndarray) -> list[Row]:
    """A row for each subset. Long ones wrap, so that the sheet is not much wider than high."""
    members = plan.members.numpy()
    longest = np.bincount(members).max()
    columns = math.ceil(math.sqrt(len(plan)))
    if len(plan.subsets) > 1:
        columns = longest if longest <= max(16, 2 * columns) else max(columns, 10)
    rows = []
    for member in np.unique(members):
        own = images[members == member]
        for start in range(0, len(own), columns):
            rows.append(("" if start else plan.subsets[member].caption, own[start : start + columns]))
    return rows


def draw_sheet(rows: Sequence[Row], headings: Sequence[str] = ()) -> Image.Image:
    """Rows with captions on their left and headings above. Very many rows go on in further panels to the right."""
    size = rows[0][1].shape[1]
    zoom = -(-_SMALLEST_CELL // size)
    pitch = size * zoom + _GAP
    points = max(13, pitch // 12)
    lettering = Lettering(points)
    widest = max(lettering.width(caption) for caption, _ in rows)
    margin = min(widest, _WIDEST_CAPTION * points) + points if widest else 0
    top = 2 * points if any(headings) else 0
    panel = margin + pitch * max(len(images) for _, images in rows)
    panels = max(1, round(math.sqrt(len(rows) * pitch / panel))) if len(rows) > 32 else 1
    height = -(-len(rows) // panels)
    sheet = Image.new("RGB", (-(-len(rows) // height) * panel + _GAP, top + height * pitch + _GAP), "white")
    for index, (caption, images) in enumerate(rows):
        left, y = index // height * panel + margin + _GAP, top + index % height * pitch + _GAP
        start = left - points // 2 - min(lettering.width(caption), margin - points)
        lettering.write(sheet, start, y + pitch // 2 - points * 2 // 3, caption, margin - points, _INK)
        for column, pixels in enumerate(images):
            sheet.paste(as_picture(pixels.repeat(zoom, 0).repeat(zoom, 1)), (left + column * pitch, y))
        for column, heading in enumerate(headings if index % height == 0 else ()):
            room = pitch if len(headings) > 1 else panel - margin
            start = left + column * pitch + max(room - lettering.width(heading), 0) // 2
            lettering.write(sheet, start, points // 3, heading, room, _INK)
    return sheet


def as_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
