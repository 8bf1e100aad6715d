"""A user's data set as a `Source`."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
import torch
from tqdm import tqdm

from distgan.core.credentials import without_credentials
from distgan.core.errors import UserError, first_line
from distgan.data.labels.cells import clean
from distgan.data.labels.columns import LabelChoice, Labels
from distgan.data.labels.values import interpret
from distgan.data.objects.containers import open_container
from distgan.data.objects.rows import split_row
from distgan.data.sources.items import InMemory, Item, Payload, Source, digest, some
from distgan.runtime.randomness import seed_all

_PROBED = 32
_OVERSHOOT = 0.02
# A stream is taken to be endless once each of its first rows has come this often, or once it is this long.
_WATCHED, _REPEATS, _CHECKED_EVERY, _LONGEST_STREAM = 256, 20, 10_000, 50_000_000
_ENDLESS = "and seems endless. Give one pass over the images: training repeats them."


class ObjectSource(Source):
    """A first pass finds what only the whole set can tell. It keeps each distinct label, and no image.

    Use it within `reading_alone`.
    """

    count: int

    def __init__(self, data: Any, choice: LabelChoice) -> None:
        self.container, self.choice = open_container(data), choice
        self.checksum = 0
        """Of the latest whole pass, whatever its order."""
        counts: Counter[str] = Counter()
        distinct: dict[str, tuple[str, dict[str, Any]]] = {}
        low, high = np.inf, -np.inf
        for name, payload, cells in tqdm(self._rows(), "reading", self.container.length, disable=None, leave=False):
            counts[key := _key(cells)] += 1
            distinct.setdefault(key, (name, cells))
            if _is_floats(payload):
                low, high = np.minimum(low, payload.min()), np.maximum(high, payload.max())
        if not counts:
            raise UserError("`data` is empty. Give a data set with images.")
        if not (low >= -1 - _OVERSHOOT and high <= 1 + _OVERSHOOT):
            raise UserError(
                f"The images in `data` hold floats from {low:g} to {high:g}. Give uint8, or floats from 0 to 1 as "
                "`ToTensor()` leaves them, or from -1 to 1 as `Normalize(0.5, 0.5)` does."
            )
        self.black = None if low > high else -1 if low < -_OVERSHOOT else 0
        """The float that stands for black, if there are floats. White is 1."""
        labels = self._interpret(*zip(*distinct.values(), strict=True))
        self.labels = {key: labels[row] for row, key in enumerate(distinct)}
        self.condition, self.count = labels.condition, counts.total()
        self.outline = digest([self.condition.kind, self.condition.names, *sorted(counts.items())])
        """A digest of all that random transforms of the images leave alone."""
        others = [column for column in self._columns if not column.startswith("__")]
        if len(others) > 1 and not choice.kind and not self.condition.names:
            self.left_out = [f"Any labels among {some(others, 20)}. `data.label` names the column."]

    def items(self) -> Iterator[Item]:
        for name, payload, cells in self._rows():
            if (label := self.labels.get(_key(cells))) is None:
                raise UserError(f"The label of {name} differs between two reads. Give labels that are not random.")
            if _is_floats(payload):
                black = self.black or 0
                payload = ((payload.astype(np.float32) - black) * (255 / (1 - black))).clip(0, 255).round().astype("u1")
            yield Item(name, label, InMemory(payload))

    def fingerprint(self) -> str:
        return digest([self.outline, self.checksum])

    def name_at(self, position: int) -> str:
        return f"data[{position}]"

    def is_random(self) -> bool:
        """Whether two reads of the first rows differ."""
        first, second = ([_mark(*row[1:]) for row in itertools.islice(self._rows(seed), _PROBED)] for seed in (1, 2))
        if not second:
            raise UserError("`data` is empty when it is read again. Make its `__iter__` start anew each time.")
        return first != second

    def _rows(self, seed: int = 0) -> Iterator[tuple[str, Payload, dict[str, Any]]]:
        """With the same seed, random transforms draw the same."""
        seed_all(seed, torch.device("cpu"))
        checksum, number = 0, 0
        watched: Counter[int] = Counter()
        try:
            for row in self.container.rows():
                name, self._columns = self.name_at(number), list(row) if isinstance(row, Mapping) else []
                payload, cells = split_row(row, self.choice, self.container.class_names, name)
                mark, number = _mark(payload, cells), number + 1
                checksum += mark
                if len(watched) < _WATCHED or mark in watched:
                    watched[mark] += 1
                if self.container.length is None and number % _CHECKED_EVERY == 0:
                    repeats = min(watched.values()) >= _REPEATS
                    if repeats or number >= _LONGEST_STREAM:
                        sign = "has given the same images again and again" if repeats else f"is {number:,} images long"
                        raise UserError(f"`data` {sign}, {_ENDLESS}")
                yield name, payload, cells
        except UserError:
            raise
        except Exception as error:  # of the user's code, which the chained error shows
            reason = without_credentials(first_line(error))
            raise UserError(f"Reading {self.name_at(number)} raised {type(error).__name__}: {reason}") from error
        self.checksum = checksum

    def _interpret(self, rows: tuple[str, ...], cells: tuple[dict[str, Any], ...]) -> Labels:
        """Class indices stay as they are, since the user's modules are sized by them."""
        columns: dict[str, list[Any]] = {
            title: [row.get(title) for row in cells] for title in dict.fromkeys(itertools.chain(*cells))
        }
        title, choice = next(iter(columns)) if len(columns) == 1 else "", self.choice
        names = tuple(clean(str(name)) for name in self.container.class_names.get(title, ()))
        if names and all(isinstance(cell, int) for cell in columns[title]):
            choice = replace(choice, kind=choice.kind or "class")
        elif title in self.container.index_lists:
            columns[title] = [[int(index in cell) for index in range(len(names))] for cell in columns[title]]
        elif title and all(map(_is_floats, columns[title])) and not np.isin(columns[title], (0, 1)).all():
            choice = replace(choice, kind=choice.kind or "vector")
        return interpret(columns, rows, choice, "`data`", numbered=True).titled(names, "`data`")


def _key(cells: dict[str, Any]) -> str:
    return digest([*cells, *cells.values()])


def _is_floats(value: Any) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _mark(payload: Payload, cells: dict[str, Any]) -> int:
    values = payload if isinstance(payload, np.ndarray) else np.frombuffer(payload, np.uint8)
    return int(digest([values, values.shape, _key(cells)]), 16)
