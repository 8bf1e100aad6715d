"""Which image each row of a table is about. A join that is not the only plausible one is refused."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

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


@dataclass(slots=True)
class Row:
    line: int
    cells: list[Any]
    image: int | None = None
    """The one that it is about, once the table is joined."""

    def cell(self, column: int) -> Any:
        return self.cells[column] if column < len(self.cells) else ""


def title_rank(title: str) -> int:
    """2 for a column named like `file`, 1 for one like `id`, else 0."""
    return 2 if _FILE_TITLE.fullmatch(title) else int(bool(_ID_TITLE.fullmatch(title)) and not is_class_column(title))


class Finder:
    """Finds an image by its path, by a longer or shorter form of it, without its suffix or with another."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.exact = names, {name: index for index, name in enumerate(names)}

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
        if not 1 < len(images) <= _MOST_SPELLINGS:
            return int(images[0]) if len(images) == 1 else _SEVERAL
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

    def __init__(self, at: int, title: str, rows: list[Row], finder: Finder) -> None:
        sample = (row.cell(at) for row in rows[:: max(1, len(rows) // PROBE_ROWS)])
        self.at, self.title, self._finder = at, title, finder
        self.cells = [str(cell) if isinstance(cell, str | int) else "" for cell in sample]
        self.images = [finder.find(cell) for cell in self.cells]
        self.found = len(set(self.images) - {None})
        self.has_files = 2 * sum(map(is_image, self.cells)) >= len(self.cells)
        self.is_distinct = len(set(self.cells)) >= 0.8 * len(self.cells)
        self.title_rank = title_rank(title) if self.is_distinct else 0
        self.rank = self.found > 0, self.has_files, self.title_rank, self.found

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
        rise = best.cells == sorted(best.cells, key=lambda number: (len(number), number))
        if (is_address or self.title_rank) and rise:  # `img3` and `https://host/3.jpg?s=1` may name 3.png
            numbers = (re.findall(r"\d+", cell.partition("?")[0])[-1:] for cell in self.cells)
            images = [self._finder.find("".join(number)) for number in numbers]
            if None not in images and len(set(images)) == len(set(self.cells)) and images != best.images:
                return True
        if is_address:
            return False
        if self.has_files or self.title_rank > best.title_rank:
            return True
        are_words = all(re.fullmatch(r"\S*[^\W\d_]\S*", cell) and number_in(cell) is None for cell in self.cells)
        return rise and (fits or (are_words and has_spare and not best.title_rank))

    def __str__(self) -> str:
        return f"{repr(self.title) if self.title else f'column {self.at + 1}'} ({some(self.cells, 3)})"


class Join:
    """The images lie in `folder`. `others` are those of the source's other splits."""

    def __init__(self, names: Sequence[str], where: str, folder: Path, others: Sequence[str]) -> None:
        self.names, self.where, self.folder = names, where, folder.resolve()
        self.finder, self._others = Finder(names), Finder(others)

    def name_columns(self, header: list[str], rows: list[Row], labels: Collection[str], numbered: bool) -> list[int]:
        """The column to join on, then any that name the same images again. The user's `labels` are not among them.

        With `numbered`, the images have no names but numbers.
        """
        taken, called = set(map(str.casefold, labels)), some(self.names, 3)
        columns = [Column(at, it, rows, self.finder) for at, it in enumerate(header) if it.casefold() not in taken]
        best = max(columns, key=lambda column: column.rank, default=None)
        if best is None or not best.found:
            likely = next((f" It has {column}." for column in columns if column.has_files), "")
            raise UserError(f"No column of {self.where} names the images, which are called {called}.{likely}")
        for rival in columns:
            if rival.rivals(best, len(header) > 2) and (rival.found or not numbered):
                raise UserError(
                    f"{self.where} has two columns that could name the images, {best} and {rival}, and the images are "
                    f"called {called}. Keep one column of names, and spell them as the files are."
                )
        return [best.at, *(it.at for it in columns if it.images == best.images and (it.has_files or it.title_rank))]

    def match(self, rows: list[Row], key: int) -> None:
        """Gives each row its image, if it has one."""
        compare, confirmed, moved = cache(self._compare_folders), set(), defaultdict(list)
        for row in rows:
            written = _path(row.cell(key))
            image = self.finder.exact[written] if written in self.finder.exact else self.finder.find(written)
            if image == _SEVERAL and ("/" not in written or self._others.find(written) in (None, _SEVERAL)):
                raise UserError(
                    f"{self.where}, row {row.line}: {written!r} fits several images. Give its folder and suffix too."
                )
            if image is None or image == _SEVERAL:
                continue
            folder = self.names[image].rpartition("/")[0]
            verdict = compare(written.rpartition("/")[0], folder)
            row.image = None if verdict == "other" else image
            if verdict == "same":
                confirmed.add(folder)
            elif verdict == "unknown":
                moved[folder].append(row)
        # An unknown folder is where the images once lay, unless other rows know where they lie now.
        for row in (row for folder in confirmed for row in moved[folder]):
            row.image = None
        # Of `a.jpg` and `a.png`, only the row that spells the image's name better is about it.
        times = Counter(row.image for row in rows)
        rivals = [(row, row.image) for row in rows if row.image is not None and times[row.image] > 1]
        scored = [(_likeness(_path(row.cell(key)), self.names[image]), image, row) for row, image in rivals]
        best = {image: likeness for likeness, image, _ in sorted(scored, key=lambda entry: entry[0])}
        for likeness, image, row in scored:
            row.image = image if likeness == best[image] else None

    def is_of_another_split(self, written: str) -> bool:
        """Such a row has no image here, and is no mistake."""
        own, splits = split_of(self.folder.name), set(map(split_of, _path(written).split("/")[:-1])) - {None}
        return bool(own and splits and own not in splits) or self._others.find(written) is not None

    def _compare_folders(self, written: str, actual: str) -> Literal["unsaid", "same", "other", "unknown"]:
        """Those in a row, with those of the image that has its file name."""
        theirs, ours = [part for part in written.split("/") if part not in ("", ".", "..")], self.folder / actual
        for part in reversed(theirs):
            their, our = _loosen(part), _loosen(ours.name)
            if their != our:
                other_split = split_of(their) and split_of(our) and split_of(their) != split_of(our)
                is_beside = their not in our and os.path.isdir(ours.parent / part)  # `images_256` is a copy of `images`
                return "other" if other_split or their in self._folders or is_beside else "unknown"
            ours = ours.parent
        return "same" if theirs else "unsaid"

    @cached_property
    def _folders(self) -> set[str]:
        folders = {name.rpartition("/")[0] for names in (self.names, self._others.names) for name in names}
        parts = {_loosen(part) for folder in folders for part in folder.split("/")}
        return parts - set(map(_loosen, self.folder.parts))
