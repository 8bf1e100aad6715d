"""A picture of a set of shards, with each row captioned by the label that its images have."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from distgan.conditions import kind_of
from distgan.conditions.base import spread
from distgan.core.errors import UserError
from distgan.core.files import atomic
from distgan.data.images.lettering import Lettering
from distgan.data.loading.reader import Batches, Reader
from distgan.data.shards.shardset import ShardSet
from distgan.data.sources.items import digest

_ROWS, _COLUMNS = 20, 10
_VECTOR_SAMPLE = 1000
_GAP, _MARGIN, _LINE, _WIDEST_CAPTION = 3, 8, 20, 360
_GROUND, _INK, _FAINT_INK = (232, 232, 232), (0, 0, 0), (90, 90, 90)  # white pictures stand out from the ground
_MARK = "distgan contact sheet"


class _Row(NamedTuple):
    numbers: Sequence[int]
    name: str = ""
    detail: str = ""
    values: Sequence[str] = ()


def save_contact_sheet(shards: ShardSet, path: Path) -> list[str]:
    """Returns what the user should know about its captions."""
    reader, spec = Reader(shards, whole_runs=False), shards.manifest.spec
    rows, title = _rows(shards, reader)
    lettering = Lettering()
    side = min(spec.size * math.ceil(64 / spec.size), 96)
    batches = Batches(reader, min(spec.size, side), 3)
    longest = max(lettering.width(text) for row in rows for text in (row.name, row.detail))
    caption = min(longest, _WIDEST_CAPTION)
    left, top = _MARGIN + (caption and caption + _MARGIN), _LINE + 2 * _MARGIN
    pitch = side + _GAP + _LINE * bool(rows[0].values)
    width = max(left + max(len(row.numbers) for row in rows) * (side + _GAP), _MARGIN + lettering.width(title))
    sheet = Image.new("RGB", (width + _MARGIN, top + len(rows) * pitch + _MARGIN), _GROUND)
    lettering.write(sheet, _MARGIN, _MARGIN, title, width, _INK)
    for row, y in zip(rows, itertools.count(top, pitch)):
        lettering.write(sheet, _MARGIN, y + side // 2 - _LINE, row.name, caption, _INK)
        lettering.write(sheet, _MARGIN, y + side // 2, row.detail, caption, _FAINT_INK)
        for column, number in enumerate(row.numbers):
            sheet.paste(_tile(batches, number, side), (left + column * (side + _GAP), y))
        for column, value in enumerate(row.values):
            lettering.write(sheet, left + column * (side + _GAP), y + side, value, side, _INK)
    mark = PngImagePlugin.PngInfo()
    mark.add_text(_MARK, digest([np.asarray(sheet)]))
    with atomic(path) as partial:
        sheet.save(partial, "PNG", pnginfo=mark)
    if lettering.lacking:
        return [
            f"No installed font has {''.join(sorted(lettering.lacking))[:10]}, so the sheet gives such letters by "
            "their codes. Find the classes by their numbers, or install the Noto fonts."
        ]
    return []


def is_contact_sheet(path: Path) -> bool:
    """Whether distgan drew this file, and nobody has drawn on it since."""
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return _MARK in image.info and image.info[_MARK] == digest([np.asarray(image)])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False


def place_for_sheet(folder: Path) -> Path:
    """`contact-sheet.png`, or a numbered name where a file of the user's has that one."""
    paths = (folder / f"contact-sheet{f'-{number}' if number > 1 else ''}.png" for number in itertools.count(1))
    return next(path for path in paths if not (path.exists() or path.is_symlink()) or is_contact_sheet(path))


def _tile(batches: Batches, number: int, side: int) -> Image.Image:
    try:
        return Image.fromarray(batches(np.array([number]))[0][0]).resize((side, side), Image.Resampling.NEAREST)
    except (UserError, OSError):
        return Image.new("RGB", (side, side), "red")


def _rows(shards: ShardSet, reader: Reader) -> tuple[list[_Row], str]:
    """A row for each class, label or value, or for an even choice of many. And a title."""
    manifest = shards.manifest
    kind, names, counts = kind_of(manifest.spec.condition), manifest.spec.condition.names, manifest.class_counts
    total = f"{manifest.count:,} image(s)"
    present = np.flatnonzero(counts).tolist() if kind.countable else range(len(names))
    if not present:
        numbers = shards.random_numbers(_COLUMNS**2)
        return [_Row(numbers[at : at + _COLUMNS]) for at in range(0, len(numbers), _COLUMNS)], f"{total}, unlabelled"
    chosen = [present[at] for at in spread(len(present), _ROWS)]
    title = f"{total}, {len(names):,} {kind.plural if len(names) > 1 else kind.noun}"
    title += f", of which {len(chosen)} are shown" * (len(chosen) < len(names))
    if not kind.countable:
        numbers = shards.random_numbers(_VECTOR_SAMPLE)
        values = reader.records(numbers)["condition"]
        picks = {n: values[:, n].argsort(kind="stable")[spread(len(numbers), _COLUMNS)] for n in chosen}
        return [
            _Row([numbers[at] for at in pick], names[n], "low to high", [f"{value:.4g}" for value in values[pick, n]])
            for n, pick in picks.items()
        ], title
    found: dict[int, list[int]] = {n: [] for n in chosen}
    start = 0
    for block in shards.records():
        for n, numbers in found.items():
            numbers += (start + np.flatnonzero(kind.has(block["condition"], n))[: _COLUMNS - len(numbers)]).tolist()
        start += len(block)
    return [_Row(found[n], names[n], f"{kind.noun} {n}: {counts[n]:,} image(s)") for n in chosen], title
