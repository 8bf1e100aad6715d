"""From columns of raw values, wherever they were stored, to a condition for each image.

Where the user has not said what the values mean, they get their one plausible reading, or the user gets a question.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from distgan.config.data import MAX_CLASSES, Condition
from distgan.core.errors import UserError
from distgan.data.labels.cells import FLAGS, clean, is_blank, is_class_column, is_list, number_in, numbers_in, text_of
from distgan.data.labels.columns import Kind, LabelChoice, Labels, class_numbers, condition_of, with_moments
from distgan.data.labels.tags import classes_of_boxes, is_tag_column, listing_among_numbers, listing_in, split_tags
from distgan.data.layouts.splits import split_of
from distgan.data.sources.items import some

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def interpret(
    columns: Mapping[str, Sequence[Any]],
    rows: Sequence[str],
    choice: LabelChoice,
    where: str,
    numbered: bool = False,
    decimal_commas: bool = False,
) -> Labels:
    """`rows` names each row in messages. With `numbered`, whole numbers are class indices, gaps and all.

    `decimal_commas` says that the file is of a kind in which they are usual, such as CSV with semicolons.
    """
    if choice.kind == "none" or (not columns and choice.kind is None):
        return Labels.none(len(rows))
    if not columns:
        raise UserError(f"{where} has no labels, which {choice.kind_option}{choice.kind} needs.")
    if choice.kind == "multilabel":
        columns = {name: _spelt_out(cells) for name, cells in columns.items()}
    table = _Table({name: classes_of_boxes(cells) for name, cells in columns.items()}, rows, choice, where)
    kind = choice.kind or table.guess_kind(decimal_commas)
    if kind == "class":
        return table.one_hot() if table.is_wide else table.classes(numbered)
    if kind == "multilabel":
        return table.flags() if table.holds_flags() else table.tags()
    return Labels(with_moments(Condition(kind="vector", names=table.components), table.matrix), table.matrix)


class _Table:
    """`title` and `cells` are those of the first column, which is the only one unless the table `is_wide`."""

    def __init__(self, columns: dict[str, Sequence[Any]], rows: Sequence[str], choice: LabelChoice, where: str) -> None:
        self.columns, self.rows, self.choice, self.where = columns, rows, choice, where
        self.title, self.cells = next(iter(columns.items()))
        self.numbers = {name: block for name, cells in columns.items() if (block := _as_numbers(cells)) is not None}
        widths = {name: block.shape[1] for name, block in self.numbers.items()}
        self.components = tuple(name if n == 1 else f"{name}_{at}" for name, n in widths.items() for at in range(n))
        self.is_wide = len(columns) > 1 or len(self.components) > 1

    @cached_property
    def texts(self) -> list[str]:
        if isinstance(self.cells, np.ndarray):
            distinct, values = np.unique(self.cells.reshape(-1), return_inverse=True)
            return np.array(list(map(text_of, distinct)), object)[values].tolist()
        return [cell if isinstance(cell, str) else text_of(cell) for cell in self.cells]

    @cached_property
    def matrix(self) -> np.ndarray:
        blocks = []
        for name, cells in self.columns.items():
            self._refuse_blanks(name)
            if name not in self.numbers:
                shapes = [None if (numbers := numbers_in(cell)) is None else len(numbers) for cell in cells]
                row = next((row for row, shape in enumerate(shapes) if shape is None or shape != shapes[0]), 0)
                raise self._bad(
                    row, name, f"a list of {shapes[0]} numbers" if (shapes[0] or 1) > 1 else "a plain number"
                )
            commas = [row for row in _with_commas(cells) if "[" not in cells[row]]
            grouped = [row for row in commas if _GROUPED.fullmatch(cells[row].strip())]
            if grouped and (grouped == commas or any("." in str(cell) for cell in cells)):
                raise self._bad(grouped[0], name, "a number whose comma cannot be a thousands mark")
            with np.errstate(over="ignore"):
                blocks.append(self.numbers[name].astype(np.float32, copy=False))
            if not (finite := np.isfinite(blocks[-1]).all(axis=1)).all():
                raise self._bad(int(finite.argmin()), name, "a finite number")
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    def classes(self, numbered: bool) -> Labels:
        if several := [row for row, cell in enumerate(self.cells) if is_list(cell) and len(cell) != 1]:
            raise self._not_one_class(several[0], len(self.cells[several[0]]))
        self._refuse_blanks(self.title)
        if not (numbered and self.numbers and self._are_indices(numbers := self.numbers[self.title][:, 0])):
            return Labels.of_names(self.texts, f"{self.title!r} in {self.where}")
        if (odd := (numbers < 0) | (numbers >= MAX_CLASSES)).any():
            wanted = f"a class number from 0 to {MAX_CLASSES - 1}, as the limit is {MAX_CLASSES:,} classes"
            raise self._bad(int(odd.argmax()), self.title, wanted)
        names = tuple(map(str, range(int(numbers.max()) + 1)))
        return Labels(Condition(kind="class", names=names), numbers.astype(np.int32))

    def _are_indices(self, numbers: np.ndarray) -> bool:
        """Text is an index if that loses none of it. A `cls` member is one by definition."""
        texts = set(self.texts)
        if self.title == "cls" and len(texts) == len(np.unique(numbers)) and not any("," in text for text in texts):
            return _are_whole(numbers) and None not in map(number_in, texts)
        return all(re.fullmatch(r"0|-?[1-9][0-9]*", text) for text in texts)

    def one_hot(self) -> Labels:
        if not all(np.isin(self.numbers.get(name, np.nan), (-1, 0, 1)).all() for name in self.columns):
            raise UserError(
                f"{self.where} has several values an image ({some(list(self.columns), 20)}), and not just a 1 for its "
                f"class. Name the column of classes with `{self.choice.columns_option}NAME`, or use "
                f"`{self.choice.kind_option}vector` or `{self.choice.kind_option}multilabel`."
            )
        flags = self._ones()
        if (odd := flags.sum(axis=1) != 1).any():
            raise self._not_one_class(int(odd.argmax()), int(flags[odd.argmax()].sum()))
        names = list(map(str, range(flags.shape[1])))
        if len(self.columns) > 1:
            used = np.flatnonzero(flags.any(axis=0))
            names, flags = [self.components[at] for at in used], flags[:, used]
        return Labels(condition_of("class", names, self.where), flags.argmax(axis=1).astype(np.int32))

    def holds_flags(self) -> bool:
        """`Smiling` with -1 and 1 is one label. `tags` with 0 and 1 is two."""
        if len(self.columns) > 1:
            return True
        block = self.numbers.get(self.title)
        if block is None or not (np.isin(block, (-1, 0, 1)) | np.isnan(block)).all():
            return False
        listed = is_list(self.cells[0]) or any("," in text or "[" in text for text in set(self.texts))
        return self.is_wide or not (listed or is_tag_column(self.title))

    def flags(self) -> Labels:
        return Labels(condition_of("multilabel", self.components, self.where), self._ones().astype(np.float32))

    def _ones(self) -> np.ndarray:
        # -1 means "no" in CelebA. Beside 0 it means "unsure", which is no label.
        if (odd := ~np.isin(self.matrix, (0, 1) if (self.matrix == 0).any() else (-1, 1))).any():
            row, column = np.argwhere(odd)[0]
            raise self._bad(row, self.components[column], "0 or 1", f"{self.matrix[row, column]:g}")
        return self.matrix > 0

    def tags(self) -> Labels:
        tags = split_tags(self.cells, self.title, self.where)
        index = class_numbers(tag for row in tags for tag in row)
        condition = condition_of("multilabel", list(index), f"{self.title!r} in {self.where}")
        if not 0 < len(index) * len(tags) <= 2**32:
            raise self._ask(f"has {len(index):,} different labels in {self.title!r}", columns=True)
        matrix = np.zeros((len(tags), len(index)), np.float32)
        for flags, given in zip(matrix, tags, strict=True):
            flags[[index[tag] for tag in given]] = 1
        return Labels(condition, matrix)

    def guess_kind(self, decimal_commas: bool) -> Kind:
        titles = some(list(self.columns), 20)
        if len(self.numbers) < len(self.columns):
            for name in filter(lambda name: name not in self.numbers, self.columns):
                self._refuse_spoilt_numbers(name)
            if self.is_wide:
                raise self._ask(f"has several columns ({titles})", columns=True)
            if not (lists := list(filter(is_list, self.cells))):
                return self._kind_of_texts()
            if all(isinstance(tag, str) for cell in lists for tag in cell):
                return "multilabel"
            raise self._ask(f"has lists of different lengths in {self.title!r}")
        for name, cells in self.columns.items():
            likely = not decimal_commas or is_class_column(name) or is_tag_column(name)
            if _with_commas(cells) and (listed := listing_among_numbers(cells, likely)):
                raise self._ask(f"has values such as {listed!r} in {name!r}, which may be one number or two labels")
        if not self.is_wide:
            return self._kind_of_numbers()
        if np.isin(self.matrix, (-1, 0, 1)).all():
            return "multilabel"
        if any(map(_are_whole, self.numbers.values())):
            raise self._ask(f"has whole numbers among {titles}", not self.choice.columns)
        return "vector"

    def _kind_of_numbers(self) -> Kind:
        self._refuse_blanks(self.title)
        whole, titled = _are_whole(self.numbers[self.title]), is_class_column(self.title)
        if not whole and not isinstance(self.cells[0], str):
            return "vector"
        texts = set(map(clean, set(self.texts)))
        if (whole and titled) or all(text.lower() in FLAGS for text in texts):
            self._refuse_twins(texts)
            return "class"
        if whole:
            raise self._ask(f"has whole numbers in {self.title!r}, which may be class numbers or a quantity")
        if twins := _twins(texts):
            raise self._ask(f"has both {twins}, which may be two classes or one number")
        padded = [text for text in texts if re.match(r"0\d", text)]
        # Only `label` is also what regression targets are called.
        is_target = self.title.lower().startswith("label") and len(texts) >= 0.9 * len(self.rows)
        if padded or (titled and not is_target):
            raise self._ask(f"has values such as {min(padded or texts)!r}, which may be classes or a quantity")
        return "vector"

    def _kind_of_texts(self) -> Kind:
        texts, titled = set(map(clean, set(self.texts))) - {""}, is_class_column(self.title)
        if listed := listing_in(texts, self.title):
            raise self._ask(f"has values such as {listed!r}, which may be one class or several labels")
        self._refuse_blanks(self.title)
        self._refuse_twins(texts)
        if len(texts) > 1 and all(map(split_of, texts)):
            raise self._ask(f"has the values {some(sorted(texts))} in {self.title!r}, which look like splits")
        if not titled and 2 * sum(bool(re.match(r"\W?\d", text)) for text in texts) > len(texts):
            raise self._ask(f"has values such as {min(texts)!r}, which may be classes or badly formed numbers")
        if not titled and len(texts) > max(20, len(self.rows) / 2):
            raise self._ask(f"has another text in {self.title!r} for most images, like a caption", columns=True)
        return "class"

    def _refuse_twins(self, texts: set[str]) -> None:
        if twins := _twins(texts):
            remedy = f"Spell them alike, or add `{self.choice.kind_option}class` if they are two classes."
            raise UserError(f"{self.where} has both {twins}. {remedy}")

    def _refuse_spoilt_numbers(self, name: str) -> None:
        """`#REF!` or `NA` must not turn a column of numbers into a column of names."""
        if any(map(is_list, cells := self.columns[name])):
            return
        counts = Counter(text_of(cell) for cell in cells if not is_blank(cell))
        odd = {text for text in counts if number_in(text) is None}
        are_few = 2 * sum(counts[text] for text in odd) < len(cells)
        are_few = are_few or (2 * len(odd) <= len(counts) and not is_class_column(name))
        if are_few and len(odd) < len(counts) and not listing_in(counts.keys(), name):
            wanted = f"a plain number like the others, or add `{self.choice.kind_option}class` if these are names"
            raise self._bad(next(row for row, cell in enumerate(cells) if text_of(cell) in odd), name, wanted)

    def _refuse_blanks(self, name: str) -> None:
        if blank := [self.rows[row] for row, cell in enumerate(self.columns[name]) if is_blank(cell)]:
            raise UserError(f"{self.where} has no value in {name!r} for {some(blank)}. Give every image one.")

    def _not_one_class(self, row: int, count: int) -> UserError:
        return UserError(
            f"{self.where} gives {self.rows[row]} {count} classes in {some(list(self.columns))}. Give each image "
            f"one, or use `{self.choice.kind_option}multilabel`."
        )

    def _bad(self, row: int, name: str, wanted: str, value: str = "") -> UserError:
        value = value or str(self.columns[name][row])[:60]
        return UserError(f"{self.where}: {name!r} of {self.rows[row]} is {value!r}. Make it {wanted}.")

    def _ask(self, problem: str, columns: bool = False) -> UserError:
        kind = self.choice.kind_option
        also = f" Name the columns to use with `{self.choice.columns_option}NAME`." if columns else ""
        return UserError(
            f"{self.where} {problem}.{also} Say what the values mean with `{kind}class`, `{kind}multilabel` or "
            f"`{kind}vector`, or leave them out with `{kind}none`."
        )


def _spelt_out(cells: Sequence[Any]) -> Sequence[Any]:
    """Y and N are flags only where a column has nothing else."""
    if all(isinstance(cell, str) and cell.upper() in ("Y", "N") for cell in cells):
        return ["yes" if cell.upper() == "Y" else "no" for cell in cells]
    return cells


def _with_commas(cells: Sequence[Any]) -> list[int]:
    texts = () if isinstance(cells, np.ndarray) else cells
    return [row for row, cell in enumerate(texts) if isinstance(cell, str) and "," in cell]


def _are_whole(numbers: np.ndarray) -> bool:
    return bool((numbers == numbers.round()).all())


def _as_numbers(cells: Sequence[Any]) -> np.ndarray | None:
    """(N, width), with NaN for blanks; None unless all other cells are numbers, or lists of one length."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        return cells.reshape(len(cells), -1).astype(np.uint8 if cells.dtype.kind == "b" else cells.dtype, copy=False)
    example = numbers_in(next((cell for cell in cells if not is_blank(cell)), 0))
    if example is None or not (width := len(example)):
        return None
    block = np.empty((len(cells), width), np.float64 if width == 1 else np.float32)
    for row, cell in enumerate(cells):
        numbers = np.full(width, np.nan) if is_blank(cell) else numbers_in(cell)
        if numbers is None or len(numbers) != width:
            return None
        block[row] = numbers
    return block


def _twins(texts: set[str]) -> str | None:
    """Two spellings of what may be one value: `cat` and `Cat`, or `1` and `01`."""
    spellings: dict[str, str] = {}
    for text in sorted(texts):
        number = number_in(text)
        is_plain = number is not None and len(text) < 16 and "e" not in text.lower()
        meaning = repr(number) if is_plain else unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        if (twin := spellings.setdefault(meaning, text)) != text:
            return f"{twin!r} and {text!r}"
    return None
