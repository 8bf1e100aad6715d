"""Which image each row of a table is about. A join that is not the only plausible one is refused."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from distgan.core.errors import UserError
from distgan.data.labels.cells import clean, is_class_column, number_in
from distgan.data.layouts.splits import split_of
from distgan.data.sources.items import is_image, some

PROBE_ROWS = 200
_SEVERAL = -1
_MOST_SPELLINGS = 16
_FILE_TITLE = re.compile(r"((file|image|img|photo|picture)[ _-]?)+(name|path|id)?|fname|(\w+_)?path", re.IGNORECASE)
_ID_TITLE = re.compile(r"(\w*[ _-])?id|name", re.IGNORECASE)
Rows = list[tuple[int, list[Any]]]
"""Each row's line in the file, and its cells."""


def cell_at(row: list[Any], column: int) -> Any:
    return row[column] if column < len(row) else ""


def title_rank(title: str) -> int:
    """2 for a column named like `file`, 1 for one like `id`, else 0."""
    return 2 if _FILE_TITLE.fullmatch(title) else int(bool(_ID_TITLE.fullmatch(title)) and not is_class_column(title))


class Finder:
    """Finds an image by its path, by a longer or shorter form of it, without its suffix or with another."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.exact = {name: index for index, name in enumerate(names)}

    def find(self, cell: object) -> int | None:
        tails = list(_tails(_path(cell)))
        for tail in tails:
            if tail in self.exact:
                return self.exact[tail]
        hashes, images = self._loose_forms
        for tail in tails:
            for form in map(hash, map(_loosen, dict.fromkeys((tail, _stem(tail))))):
                first = hashes.searchsorted(form)
                if first < len(hashes) and hashes[first] == form:
                    return self._best_spelt(tails[-1], images[first : hashes.searchsorted(form, "right")])
        return None

    def _best_spelt(self, written: str, images: np.ndarray) -> int:
        if len(images) == 1:
            return int(images[0])
        if len(images) > _MOST_SPELLINGS:
            return _SEVERAL
        likeness = [_likeness(written, self.names[image]) for image in images]
        return int(images[likeness.index(max(likeness))]) if likeness.count(max(likeness)) == 1 else _SEVERAL

    @cached_property
    def _loose_forms(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted hashes, and the image of each. As strings, the forms of ImageNet's names would take a gigabyte."""
        pairs = ((hash(_loosen(tail)), index) for index, name in enumerate(self.names) for tail in _tails(_stem(name)))
        hashes, images = np.fromiter(pairs, (np.int64, 2)).T
        order = hashes.argsort(kind="stable")
        return hashes[order], images[order]


def _path(cell: object) -> str:
    return str(cell).replace("\\", "/")


def _stem(path: str) -> str:
    return path.rpartition(".")[0] if is_image(path) else path


def _tails(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]


def _loosen(name: str) -> str:
    """Spreadsheets drop the leading zeros of a name that looks like a number."""
    name = clean(name)
    return (name.lstrip("0") or "0") if name.isdecimal() else name.casefold()


def _likeness(written: str, name: str) -> tuple[bool, bool, bool]:
    written, name = (clean(path.rpartition("/")[2]) for path in (written, name))
    return written == name, _stem(written) == _stem(name), written.casefold() == name.casefold()


class Column:
    """What a sample of one column's cells says about whether it names the images."""

    def __init__(self, at: int, title: str, rows: Rows, finder: Finder) -> None:
        sample = (cell_at(row, at) for _, row in rows[:: max(1, len(rows) // PROBE_ROWS)])
        self.at, self.title, self._finder = at, title, finder
        self.cells = [str(cell) if isinstance(cell, str | int) else "" for cell in sample]
        self.images = [finder.find(cell) for cell in self.cells]
        self.found = len(set(self.images) - {None})
        self.has_files = 2 * sum(map(is_image, self.cells)) >= len(self.cells)
        self.is_distinct = len(set(self.cells)) >= 0.8 * len(self.cells)
        self.title_rank = title_rank(title) if self.is_distinct else 0

    @property
    def rank(self) -> tuple[bool, bool, int, int]:
        return self.found > 0, self.has_files, self.title_rank, self.found

    def repeats(self, other: "Column") -> bool:
        return self.images == other.images and (self.has_files or self.title_rank > 0)

    def rivals(self, best: "Column", has_spare: bool) -> bool:
        """With `has_spare`, a third column can hold the labels."""
        if self.images == best.images or not self.is_distinct or is_class_column(self.title):
            return False
        fits = 2 * self.found > len(self.cells)
        if fits and self.rank[:3] == best.rank[:3]:
            return True
        # Row numbers fit any images that are named by number, so they count only where nothing else could be names.
        if best.title_rank == 2 or not all(map(str.isdecimal, best.cells)):
            return False
        is_address = "://" in self.cells[0]
        if (is_address or self.title_rank) and _rise(best.cells) and self._numbers_name_others(best):
            return True
        if is_address:
            return False
        if self.has_files or self.title_rank > best.title_rank:
            return True
        are_words = all(re.fullmatch(r"\S*[^\W\d_]\S*", cell) and number_in(cell) is None for cell in self.cells)
        return _rise(best.cells) and (fits or (are_words and has_spare and not best.title_rank))

    def _numbers_name_others(self, best: "Column") -> bool:
        """As `img3` and `https://host/3.jpg?s=1` may name 3.png."""
        numbers = (re.findall(r"\d+", cell.partition("?")[0])[-1:] for cell in self.cells)
        images = [self._finder.find("".join(number)) for number in numbers]
        return None not in images and len(set(images)) == len(set(self.cells)) and images != best.images

    def __str__(self) -> str:
        return f"{repr(self.title) if self.title else f'column {self.at + 1}'} ({some(self.cells, 3)})"


def _rise(numbers: list[str]) -> bool:
    return numbers == sorted(numbers, key=lambda number: (len(number), number))


def name_columns(
    header: Sequence[str], rows: Rows, finder: Finder, where: str, labels: Collection[str] = (), numbered: bool = False
) -> list[int]:
    """The column to join on, then any that name the same images again.

    `labels` are the columns that the user takes labels from. With `numbered`, the images have no names but numbers.
    """
    taken = set(map(str.casefold, labels))
    columns = [Column(at, title, rows, finder) for at, title in enumerate(header) if title.casefold() not in taken]
    best = max(columns, key=lambda column: column.rank, default=None)
    if best is None or not best.found:
        likely = next((f" It has {column}." for column in columns if column.has_files), "")
        raise UserError(f"No column of {where} names the images, which are called {some(finder.names, 3)}.{likely}")
    for rival in columns:
        if rival.rivals(best, len(header) > 2) and (rival.found or not numbered):
            raise UserError(
                f"{where} has two columns that could name the images, {best} and {rival}, and the images are called "
                f"{some(finder.names, 3)}. Keep one column of names, and spell them as the files are."
            )
    return [best.at, *(column.at for column in columns if column is not best and column.repeats(best))]


class _Place(Enum):
    """How the folders in a row compare with those of the image that has its file name."""

    UNSAID = auto()
    SAME = auto()
    UNKNOWN = auto()
    OTHER = auto()


@dataclass
class Join:
    """`folder` holds the images that `finder` knows. `others` are the images of the source's other splits."""

    finder: Finder
    where: str
    folder: Path = Path("/")
    others: Sequence[str] = ()
    rows: dict[int, list[tuple[int, list[Any]]]] = field(default_factory=dict)
    """For each image, its rows."""
    orphans: list[tuple[int, str]] = field(default_factory=list)
    """The line and the name of each row with no image."""

    def match(self, rows: Rows, key: int) -> None:
        names, place_of = self.finder.names, cache(self._place)
        hits, confirmed = [], set()
        for entry in rows:
            written = _path(cell_at(entry[1], key))
            image = self.finder.exact.get(written)
            image = self.finder.find(written) if image is None else image
            if image == _SEVERAL and "/" in written and self._others.find(written) not in (None, _SEVERAL):
                image = None
            if image == _SEVERAL:
                raise UserError(
                    f"{self.where}, row {entry[0]}: {written!r} fits several images. Give its folder and suffix too."
                )
            folder = "" if image is None else names[image].rpartition("/")[0]
            place = _Place.OTHER if image is None else place_of(written.rpartition("/")[0], folder)
            if place is _Place.SAME:
                confirmed.add(folder)
            hits.append((image, place))
        for entry, (image, place) in zip(rows, hits, strict=True):
            # An unknown folder is where the images once lay, unless other rows know where they lie now.
            moved = place is _Place.UNKNOWN and image is not None and names[image].rpartition("/")[0] not in confirmed
            if image is not None and (moved or place in (_Place.SAME, _Place.UNSAID)):
                self._add(image, entry, key)
            else:
                self.orphans.append((entry[0], str(cell_at(entry[1], key))))

    def of_other_splits(self) -> list[tuple[int, str]]:
        """The orphans that are no mistake."""
        own = split_of(self.folder.name)

        def is_elsewhere(written: str) -> bool:
            splits = set(map(split_of, _path(written).split("/")[:-1])) - {None}
            return bool(own and splits and own not in splits) or self._others.find(written) is not None

        return [orphan for orphan in self.orphans if is_elsewhere(orphan[1])]

    def _add(self, image: int, entry: tuple[int, list[Any]], key: int) -> None:
        """Of `a.jpg` and `a.png`, only the row that spells the image's name better is about it."""
        entries = self.rows.setdefault(image, [])
        if entries:
            new, old = (_likeness(_path(row[key]), self.finder.names[image]) for _, row in (entry, entries[0]))
            if new != old:
                self.orphans += [(line, str(row[key])) for line, row in (entries if new > old else [entry])]
                entries[:] = [entry] if new > old else entries
                return
        entries.append(entry)

    def _place(self, written: str, actual: str) -> _Place:
        theirs = [_loosen(part) for part in written.split("/") if part not in ("", ".", "..")]
        if not theirs:
            return _Place.UNSAID
        spelt = dict(zip(map(_loosen, written.split("/")), written.split("/"), strict=True))
        ours = self.folder / actual
        while theirs and theirs[-1] == _loosen(ours.name):
            theirs, ours = theirs[:-1], ours.parent
        if not theirs:
            return _Place.SAME
        their, our = theirs[-1], _loosen(ours.name)
        other_split = split_of(their) and split_of(our) and split_of(their) != split_of(our)
        is_copy = their in our  # as `images` is in `images_256`
        if other_split or their in self._folders or (not is_copy and os.path.isdir(ours.parent / spelt[their])):
            return _Place.OTHER
        return _Place.UNKNOWN

    @cached_property
    def _others(self) -> Finder:
        return Finder(self.others)

    @cached_property
    def _folders(self) -> set[str]:
        folders = {name.rpartition("/")[0] for names in (self.finder.names, self.others) for name in names}
        return {_loosen(part) for folder in folders for part in folder.split("/")} - set(
            map(_loosen, self.folder.parts)
        )
