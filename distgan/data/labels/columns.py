"""From columns of raw values, wherever they were stored, to a condition for each image."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from distgan.conditions import kind_of
from distgan.config.data import MAX_CLASSES, Condition, DataSettings
from distgan.core.errors import UserError
from distgan.data.labels.cells import clean, is_blank, is_class_column, is_list, number_in, numbers_in, text_of
from distgan.data.labels.guessing import KindGuesser
from distgan.data.labels.tags import classes_of_boxes, is_tag_column, split_tags
from distgan.data.sources.items import Label, some

Kind = Literal["class", "multilabel", "vector", "none"]
_REMARK_COLUMN = re.compile(r"(note|remark|comment)s?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class LabelChoice:
    """What the user said about the labels, and how the command at hand spells those options."""

    kind: Kind | None = None
    columns: tuple[str, ...] = ()
    kind_option: str = "--condition "
    columns_option: str = "--columns "
    encoding: str | None = None
    """Of tables and of file names, where they are not UTF-8."""

    @classmethod
    def of(cls, settings: DataSettings) -> "LabelChoice":
        columns = tuple(name.strip() for name in settings.label.split(",")) if settings.label else ()
        return cls(settings.condition, columns, "data.condition=", "data.label=")


@dataclass(frozen=True)
class Labels:
    """`values` is int32 (N,) for `class` and `none`, else float32 (N, len(names))."""

    condition: Condition
    values: np.ndarray
    split: str | None = None
    """The split whose rows these are, where a table has several."""
    left_out: tuple[str, ...] = ()

    @classmethod
    def none(cls, count: int) -> "Labels":
        return cls(Condition(), np.zeros(count, np.int32))

    def __getitem__(self, index: int) -> Label:
        return int(self.values[index]) if self.values.ndim == 1 else self.values[index]

    def titled(self, names: Sequence[str], where: str) -> "Labels":
        """With these names for numbered classes or for a row's labels, if they fit."""
        kind = kind_of(self.condition)
        numbered = kind.has_classes and kind.names == tuple(map(str, range(len(kind.names))))
        if len(names) >= len(kind.names) if numbered else kind.countable and (len(names),) == kind.shape != (1,):
            check_class_count(len(names), where)
            return replace(self, condition=self.condition.model_copy(update={"names": tuple(names)}))
        return self


def check_class_count(count: int, where: str) -> None:
    if count > MAX_CLASSES:
        raise UserError(
            f"{where} has {count:,} classes or labels, over the limit of {MAX_CLASSES:,}. Merge some, or leave the "
            "labels out with `--condition none`."
        )


def named_classes(names: Sequence[str], where: str = "The source") -> Labels:
    ordered = _in_order(map(clean, set(names)))
    check_class_count(len(ordered), where)
    index = {name: number for number, name in enumerate(ordered)}
    numbers = {name: index[clean(name)] for name in set(names)}
    return Labels(Condition(kind="class", names=ordered), np.array([numbers[name] for name in names], np.int32))


def with_moments(condition: Condition, values: np.ndarray) -> Condition:
    if condition.kind != "vector":
        return condition
    mean = values.mean(axis=0, dtype=np.float64)
    blocks = (values[start : start + 4096] - mean for start in range(0, len(values), 4096))
    std = np.sqrt(sum(np.square(block).sum(axis=0) for block in blocks) / len(values))
    std[std <= 1e-7 * np.abs(mean)] = 1  # a constant component must not divide by zero
    return condition.model_copy(update={"mean": tuple(mean.tolist()), "std": tuple(std.tolist())})


def pick_columns(available: Sequence[str], choice: LabelChoice, where: str) -> list[str]:
    """The columns that the user named, else the one that is named like a class, else all."""
    if choice.columns:
        spellings = {name.casefold(): name for name in available} | {name: name for name in available}
        picked = [spellings.get(name) or spellings.get(name.casefold()) for name in choice.columns]
        if None in picked:
            raise UserError(
                f"{where} has no {choice.columns[picked.index(None)]!r}. It has: {some(available, 20) or 'no labels'}."
            )
        return [name for name in picked if name]
    available = [name for name in available if not _REMARK_COLUMN.fullmatch(name)]
    likely = [name for name in available if is_class_column(name)]
    return likely if len(likely) == 1 and (choice.kind in (None, "class") or len(available) == 1) else list(available)


def pick_among_others(available: Sequence[str], classes: Collection[str], choice: LabelChoice, where: str) -> list[str]:
    """Where most columns are no labels. Unasked, only those count that are declared or named as classes."""
    likely = [name for name in available if name in classes or is_class_column(name)]
    return pick_columns(available if choice.columns or (choice.kind and not likely) else likely, choice, where)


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
    table = LabelTable({name: classes_of_boxes(cells) for name, cells in columns.items()}, rows, choice, where)
    kind = choice.kind or KindGuesser(table).only_reading(decimal_commas)
    if kind == "class":
        return table.classes(numbered)
    if kind == "multilabel":
        return table.several_labels()
    matrix = table.matrix()
    return Labels(with_moments(Condition(kind="vector", names=table.components), matrix), matrix)


class LabelTable:
    """The columns, read as each kind of condition."""

    def __init__(
        self, columns: Mapping[str, Sequence[Any]], rows: Sequence[str], choice: LabelChoice, where: str
    ) -> None:
        self.columns, self.rows, self.choice, self.where = columns, rows, choice, where
        self.title, self.first = next(iter(columns.items()))
        self.numbers = {name: _as_numbers(cells) for name, cells in columns.items()}
        self.components = tuple(
            name if block.shape[1] == 1 else f"{name}_{index}"
            for name, block in self.numbers.items()
            if block is not None
            for index in range(block.shape[1])
        )

    @cached_property
    def texts(self) -> list[str]:
        """The first column's cells."""
        if isinstance(self.first, np.ndarray):
            distinct, values = np.unique(self.first.reshape(-1), return_inverse=True)
            return np.array(list(map(text_of, distinct)), object)[values].tolist()
        return [cell if isinstance(cell, str) else text_of(cell) for cell in self.first]

    @property
    def is_wide(self) -> bool:
        return len(self.columns) > 1 or len(self.components) > 1

    def classes(self, numbered: bool) -> Labels:
        if self.is_wide:
            return self._one_hot()
        if several := [row for row, cell in enumerate(self.first) if is_list(cell) and len(cell) != 1]:
            raise self._not_one_class(several[0], len(self.first[several[0]]))
        self.refuse_blanks(self.title)
        block = self.numbers[self.title]
        if numbered and block is not None and self._are_indices(block):
            return self._class_indices(block[:, 0])
        return named_classes(self.texts, f"{self.title!r} in {self.where}")

    def several_labels(self) -> Labels:
        if not self._are_flags():
            return self._tags()
        check_class_count(len(self.components), self.where)
        return Labels(Condition(kind="multilabel", names=self.components), self._flags().astype(np.float32))

    def matrix(self) -> np.ndarray:
        blocks = []
        for name, block in self.numbers.items():
            self.refuse_blanks(name)
            cells = self.columns[name]
            if block is None:
                shapes = [None if (numbers := numbers_in(cell)) is None else len(numbers) for cell in cells]
                row = next((row for row, shape in enumerate(shapes) if shape is None or shape != shapes[0]), 0)
                wanted = f"a list of {shapes[0]} numbers" if (shapes[0] or 1) > 1 else "a plain number"
                raise self.bad(row, name, cells[row], wanted)
            self._refuse_thousands_marks(name)
            with np.errstate(over="ignore"):
                blocks.append(block.astype(np.float32, copy=False))
            if not (finite := np.isfinite(blocks[-1]).all(axis=1)).all():
                raise self.bad(int(finite.argmin()), name, cells[int(finite.argmin())], "a finite number")
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    def _are_flags(self) -> bool:
        """`Smiling` with -1 and 1 is one label. `tags` with 0 and 1 is two."""
        block = self.numbers[self.title]
        if len(self.columns) > 1:
            return True
        if block is None or not (np.isin(block, (-1, 0, 1)) | np.isnan(block)).all():
            return False
        listed = is_list(self.first[0]) or any("," in text or "[" in text for text in set(self.texts))
        return self.is_wide or not (listed or is_tag_column(self.title))

    def _flags(self) -> np.ndarray:
        matrix = self.matrix()
        # -1 means "no" in CelebA. Beside 0 it means "unsure", which is no label.
        odd = ~np.isin(matrix, (0, 1) if (matrix == 0).any() else (-1, 1))
        if odd.any():
            row, column = np.argwhere(odd)[0]
            raise self.bad(row, self.components[column], f"{matrix[row, column]:g}", "0 or 1")
        return matrix > 0

    def _tags(self) -> Labels:
        tags = split_tags(self.first, self.title, self.where)
        names = _in_order(tag for row in tags for tag in row)
        check_class_count(len(names), f"{self.title!r} in {self.where}")
        if not 0 < len(names) * len(tags) <= 2**32:
            raise self.ask(f"has {len(names):,} different labels in {self.title!r}", columns=True)
        index = {name: number for number, name in enumerate(names)}
        matrix = np.zeros((len(tags), len(names)), np.float32)
        for flags, given in zip(matrix, tags, strict=True):
            flags[[index[tag] for tag in given]] = 1
        return Labels(Condition(kind="multilabel", names=names), matrix)

    def _one_hot(self) -> Labels:
        if any(block is None or not np.isin(block, (-1, 0, 1)).all() for block in self.numbers.values()):
            raise UserError(
                f"{self.where} has several values an image ({some(list(self.columns), 20)}), and not just a 1 for its "
                f"class. Name the column of classes with `{self.choice.columns_option}NAME`, or use "
                f"`{self.choice.kind_option}vector` or `{self.choice.kind_option}multilabel`."
            )
        flags = self._flags()
        if (odd := flags.sum(axis=1) != 1).any():
            raise self._not_one_class(int(odd.argmax()), int(flags[odd.argmax()].sum()))
        if len(self.columns) == 1:
            names = tuple(map(str, range(flags.shape[1])))
        else:
            used = np.flatnonzero(flags.any(axis=0))
            names, flags = tuple(self.components[at] for at in used), flags[:, used]
        check_class_count(len(names), self.where)
        return Labels(Condition(kind="class", names=names), flags.argmax(axis=1).astype(np.int32))

    def _are_indices(self, block: np.ndarray) -> bool:
        """Text is an index if that loses none of it. A `cls` member is one by definition."""
        texts = set(self.texts)
        if self.title == "cls" and len(texts) == len(np.unique(block)) and not any("," in text for text in texts):
            return bool((block == block.round()).all()) and all(number_in(text) is not None for text in texts)
        return all(re.fullmatch(r"0|-?[1-9][0-9]*", text) for text in texts)

    def _class_indices(self, numbers: np.ndarray) -> Labels:
        if (odd := (numbers < 0) | (numbers >= MAX_CLASSES)).any():
            row = int(odd.argmax())
            wanted = f"a class number from 0 to {MAX_CLASSES - 1}, as the limit is {MAX_CLASSES:,} classes"
            raise self.bad(row, self.title, self.first[row], wanted)
        names = tuple(map(str, range(int(numbers.max()) + 1)))
        return Labels(Condition(kind="class", names=names), numbers.astype(np.int32))

    def _refuse_thousands_marks(self, name: str) -> None:
        cells = self.columns[name]
        if isinstance(cells, np.ndarray):
            return
        commas = [row for row, cell in enumerate(cells) if isinstance(cell, str) and "," in cell and "[" not in cell]
        grouped = [row for row in commas if _GROUPED.fullmatch(cells[row].strip())]
        if grouped and (len(grouped) == len(commas) or any("." in str(cell) for cell in cells)):
            raise self.bad(grouped[0], name, cells[grouped[0]], "a number whose comma cannot be a thousands mark")

    def refuse_blanks(self, name: str) -> None:
        if blank := [self.rows[row] for row, cell in enumerate(self.columns[name]) if is_blank(cell)]:
            raise UserError(f"{self.where} has no value in {name!r} for {some(blank)}. Give every image one.")

    def _not_one_class(self, row: int, count: int) -> UserError:
        return UserError(
            f"{self.where} gives {self.rows[row]} {count} classes in {some(list(self.columns))}. Give each image "
            f"one, or use `{self.choice.kind_option}multilabel`."
        )

    def bad(self, row: int, name: str, value: object, wanted: str) -> UserError:
        return UserError(f"{self.where}: {name!r} of {self.rows[row]} is {str(value)[:60]!r}. Make it {wanted}.")

    def ask(self, problem: str, columns: bool = False) -> UserError:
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


def _as_numbers(cells: Sequence[Any]) -> np.ndarray | None:
    """(N, width), with NaN for blanks; None unless all other cells are numbers, or lists of one length."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        return cells.reshape(len(cells), -1).astype(np.uint8 if cells.dtype.kind == "b" else cells.dtype, copy=False)
    example = numbers_in(next((cell for cell in cells if not is_blank(cell)), 0))
    if example is None:
        return None
    width = len(example)
    block = np.empty((len(cells), width), np.float64 if width == 1 else np.float32)
    for row, cell in enumerate(cells):
        numbers = np.full(width, np.nan) if is_blank(cell) else numbers_in(cell)
        if numbers is None or len(numbers) != width or not width:
            return None
        block[row] = numbers
    return block


def _in_order(names: Iterable[str]) -> tuple[str, ...]:
    distinct = sorted(set(names))
    numbers = {name: number for name in distinct if (number := number_in(name)) is not None}
    return tuple(sorted(distinct, key=numbers.__getitem__) if len(numbers) == len(distinct) else distinct)
