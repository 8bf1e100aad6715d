"""Captioned sheets of images."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.core.files import atomic
from distgan.data.loading.prior import ConditionPrior
from distgan.models.generator import Generator
from distgan.sampling.generation import Renderer
from distgan.sampling.plans import Plan, make_plan

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Row = tuple[str, np.ndarray]  # a caption and its uint8 NHWC images

_GAP = 2
_SMALLEST_CELL = 64
_WIDEST_CAPTION = 18  # in font sizes
_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "DroidSansFallbackFull.ttf")


def overview_shape(size: int) -> tuple[int, int]:
    """Rows at most, and columns, of a grid that nobody asked a count for."""
    return (20, 10) if size <= 64 else (10, 8) if size <= 128 else (6, 4)


def overview_plan(spec: DataSpec, prior: ConditionPrior, seed: int, truncation: float | None = None) -> Plan:
    kind, (most, columns) = kind_of(spec.condition), overview_shape(spec.size)
    subsets = kind.overview(prior, most if kind.has_classes else min(most, 8))
    return make_plan(subsets, columns * (len(subsets) if len(subsets) > 1 else columns), seed, truncation)


def save_sample_grid(generator: Generator, spec: DataSpec, prior: ConditionPrior, path: Path, seed: int = 0) -> None:
    """The grid from fixed noise that training writes."""
    marks = PngImagePlugin.PngInfo()
    if prior.summary:  # a report leaves out grids whose captions may be real rows
        marks.add_text("captions", "synthetic")
    save_grid(Renderer(generator, spec.size), overview_plan(spec, prior, seed), path, pnginfo=marks)


def save_grid(render: Renderer, plan: Plan, path: Path, **options: object) -> None:
    images = render(plan.noise(render.noise_shape), plan.conditions())
    save_picture(draw_sheet(rows_of(plan, images)), path, **options)


def save_picture(picture: Image.Image, path: Path, **options: Any) -> None:
    with atomic(path) as partial:
        picture.save(partial, quality=95, **options)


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
    widest = max(_font_for(caption, points).getlength(_printable(caption)) for caption, _ in rows)
    margin = math.ceil(min(widest, _WIDEST_CAPTION * points)) + points if widest else 0
    top = 2 * points if any(headings) else 0
    panel = margin + pitch * max(len(images) for _, images in rows)
    panels = max(1, round(math.sqrt(len(rows) * pitch / panel))) if len(rows) > 32 else 1
    height = -(-len(rows) // panels)
    sheet = Image.new("RGB", (-(-len(rows) // height) * panel + _GAP, top + height * pitch + _GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for index, (caption, images) in enumerate(rows):
        left, y = index // height * panel + margin + _GAP, top + index % height * pitch + _GAP
        _write(pen, caption, (left - points // 2, y + pitch // 2), "rm", points, margin - points)
        for column, pixels in enumerate(images):
            sheet.paste(as_picture(pixels.repeat(zoom, 0).repeat(zoom, 1)), (left + column * pitch, y))
        for column, heading in enumerate(headings if index % height == 0 else ()):
            room = pitch if len(headings) > 1 else panel - margin
            _write(pen, heading, (left + column * pitch + room // 2, points), "mm", points, room)
    return sheet


def as_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _write(pen: ImageDraw.ImageDraw, text: str, at: tuple[int, int], anchor: str, points: int, room: int) -> None:
    font, text = _font_for(text, points), _printable(text)
    while len(text) > 1 and font.getlength(text) > room:
        text = text[:-2] + "…"
    pen.text(at, text, fill="black", font=font, anchor=anchor)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:80])


@functools.lru_cache(maxsize=4096)
def _font_for(text: str, points: int) -> Font:
    """Pillow's own font knows little beyond ASCII; for other scripts take the installed one that lacks least."""
    if text.isascii():
        return _fonts(points)[0]

    def lacking(font: Font) -> int:
        box = bytes(font.getmask("\uffff"))
        return sum(bytes(font.getmask(character)) == box for character in set(_printable(text)) - {" "})

    return min(_fonts(points), key=lacking)


@functools.cache
def _fonts(points: int) -> list[Font]:
    fonts = [ImageFont.load_default(points)]
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, points))
    return fonts
