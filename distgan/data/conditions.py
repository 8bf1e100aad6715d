"""From columns of raw values, wherever they were stored, to a condition for each image."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from distgan.config.data import MAX_CLASSES, Condition, DataSettings
from distgan.data.cells import FLAGS, clean, is_blank, is_list, looks_like_several, numbers_in, tags_in
from distgan.data.items import Label, some
from distgan.errors import UserError

Kind = Literal["class", "multilabel", "vector", "none"]
_CLASS_COLUMN = re.compile(r"(cls|class|label|category|synset)(e?s)?[ _-]?(id|idx|index|name|number)?", re.IGNORECASE)
_REMARK_COLUMN = re.compile(r"(note|remark|comment)s?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Choice:
    """What the user said about the labels, and how the command at hand spells those options."""

    kind: Kind | None = None
    columns: tuple[str, ...] = ()
    kind_option: str = "--condition "
    columns_option: str = "--columns "
    encoding: str | None = None
    """Of tables and of file names, where they are not UTF-8."""

    @classmethod
    def of(cls, settings: DataSettings) -> "Choice":
        columns = tuple(name.strip() for name in settings.label.split(",")) if settings.label else ()
        return cls(settings.condition, columns, "data.condition=", "data.label=")


@dataclass(frozen=True)
class Labels:
    """`values` is int32 (N,) for `class` and `none`, else float32 (N, len(names))."""

    condition: Condition
    values: np.ndarray

    @classmethod
    def none(cls, count: int) -> "Labels":
        return cls(Condition(), np.zeros(count, np.int32))

    def __getitem__(self, index: int) -> Label:
        return int(self.values[index]) if self.values.ndim == 1 else self.values[index]


def is_class_column(name: str) -> bool:
    return _CLASS_COLUMN.fullmatch(name) is not None


def named_classes(names: Sequence[str]) -> Labels:
    ordered = _in_order(map(clean, set(names)))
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


def pick_columns(available: Sequence[str], choice: Choice, where: str) -> list[str]:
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


def interpret(
    columns: Mapping[str, Sequence[Any]], rows: Sequence[str], choice: Choice, where: str, numbered: bool = False
) -> Labels:
    """`rows` names each row in messages. With `numbered`, whole numbers are class indices, gaps and all."""
    if choice.kind == "none" or (not columns and choice.kind is None):
        return Labels.none(len(rows))
    if not columns:
        raise UserError(f"{where} has no labels, which {choice.kind_option}{choice.kind} needs.")
    table = _Table(columns, rows, choice, where)
    kind = choice.kind or table.guess()
    if kind == "class":
        return table.classes(numbered)
    if kind == "multilabel":
        return table.several_labels()
    matrix = table.matrix()
    return Labels(with_moments(Condition(kind="vector", names=table.components), matrix), matrix)


class _Table:
    def __init__(self, columns: Mapping[str, Sequence[Any]], rows: Sequence[str], choice: Choice, where: str) -> None:
        self.columns, self.rows, self.choice, self.where = columns, rows, choice, where
        self.title, self.first = next(iter(columns.items()))
        self.numbers = {name: self._numbers(name) for name in columns}
        self.components = tuple(
            name if block.shape[1] == 1 else f"{name}_{index}"
            for name, block in self.numbers.items()
            if block is not None
            for index in range(block.shape[1])
        )

    def guess(self) -> Kind:
        if texts := [name for name, block in self.numbers.items() if block is None]:
            for name in texts:
                self._refuse_spoilt_numbers(name)
            if len(self.columns) > 1:
                raise self._ask(f"has several columns ({some(list(self.columns), 20)})", columns=True)
            return self._guess_lists() if any(map(is_list, self.first)) else self._guess_texts()
        matrix = self.matrix()
        whole = bool((matrix == matrix.round()).all())
        if matrix.shape[1] == 1 and whole:
            if self._is_class or str(self.first[0]).strip().lower() in FLAGS:
                return "class"
            raise self._ask(f"has whole numbers in {self.title!r}, which may be class numbers or a quantity")
        if whole and np.isin(matrix, (-1, 0, 1)).all():
            return "multilabel"
        if whole or any((block == block.round()).all() for block in self.numbers.values() if block is not None):
            raise self._ask(f"has whole numbers among {some(list(self.columns), 20)}", not self.choice.columns)
        return "vector"

    def classes(self, numbered: bool) -> Labels:
        if len(self.columns) > 1 or any(is_list(cell) and len(cell) != 1 for cell in self.first):
            raise self._ask(f"has several values an image ({some(list(self.columns), 20)})", columns=True)
        self._refuse_blanks(self.title)
        block = self.numbers[self.title]
        if block is None or str(self.first[0]).strip().lower() in FLAGS:
            labels = named_classes([str(cell[0] if is_list(cell) else cell) for cell in self.first])
        elif numbered and (block == block.round()).all():
            return self._class_indices(block[:, 0])
        else:
            distinct, values = np.unique(block[:, 0], return_inverse=True)
            names = tuple(np.format_float_positional(number, trim="-") for number in distinct)
            labels = Labels(Condition(kind="class", names=names), values.astype(np.int32))
        if len(labels.condition.names) > MAX_CLASSES:
            raise self._ask(f"has more than the limit of {MAX_CLASSES:,} classes in {self.title!r}", columns=True)
        return labels

    def several_labels(self) -> Labels:
        block = self.numbers[self.title]
        if len(self.columns) > 1 or (block is not None and block.shape[1] > 1 and np.isin(block, (-1, 0, 1)).all()):
            matrix = self.matrix()
            # -1 means "no" in CelebA. Beside 0 it means "unsure", which is no label.
            odd = ~np.isin(matrix, (0, 1) if (matrix == 0).any() else (-1, 1))
            if odd.any():
                row, column = np.argwhere(odd)[0]
                raise self._bad(row, self.components[column], f"{matrix[row, column]:g}", "0 or 1")
            return Labels(Condition(kind="multilabel", names=self.components), (matrix > 0).astype(np.float32))
        tags = [tags_in(cell) for cell in self.first]
        names = _in_order(tag for row in tags for tag in row)
        if not 0 < len(names) * len(tags) <= 2**32:
            raise self._ask(f"has {len(names):,} different labels in {self.title!r}", columns=True)
        index = {name: number for number, name in enumerate(names)}
        matrix = np.zeros((len(tags), len(names)), np.float32)
        for flags, given in zip(matrix, tags, strict=True):
            flags[[index[tag] for tag in given]] = 1
        return Labels(Condition(kind="multilabel", names=names), matrix)

    def matrix(self) -> np.ndarray:
        blocks = []
        for name, block in self.numbers.items():
            self._refuse_blanks(name)
            cells = self.columns[name]
            if block is None:
                shapes = [None if (numbers := numbers_in(cell)) is None else len(numbers) for cell in cells]
                row = next(row for row, shape in enumerate(shapes) if shape is None or shape != shapes[0])
                wanted = f"a list of {shapes[0]} numbers" if (shapes[0] or 1) > 1 else "a plain number"
                raise self._bad(row, name, cells[row], wanted)
            blocks.append(block.astype(np.float32, copy=False))
            if not (finite := np.isfinite(blocks[-1]).all(axis=1)).all():
                raise self._bad(int(finite.argmin()), name, cells[int(finite.argmin())], "a finite number")
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    @property
    def _is_class(self) -> bool:
        return is_class_column(self.title)

    def _guess_texts(self) -> Kind:
        self._refuse_blanks(self.title)
        texts = set(map(clean, set(map(str, self.first))))
        if listed := sorted(text for text in texts if looks_like_several(text, texts)):
            raise self._ask(f"has values such as {listed[0]!r}, which may be one class or several labels")
        spellings: dict[str, str] = {}
        for text in sorted(texts):
            if (twin := spellings.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)) != text:
                raise UserError(
                    f"{self.where} has both {twin!r} and {text!r}. Spell them alike, or add "
                    f"`{self.choice.kind_option}class` if they are two classes."
                )
        if not self._is_class and 2 * sum(bool(re.match(r"\W?\d", text)) for text in texts) > len(texts):
            raise self._ask(f"has values such as {min(texts)!r}, which may be classes or badly formed numbers")
        if not self._is_class and len(texts) > max(20, len(self.rows) / 2):
            raise self._ask(f"has another text in {self.title!r} for most images, like a caption", columns=True)
        return "class"

    def _refuse_spoilt_numbers(self, name: str) -> None:
        """One `#REF!` must not turn a column of numbers into a column of names."""
        cells = self.columns[name]
        odd = [row for row, cell in enumerate(cells) if not is_blank(cell) and numbers_in(cell) is None]
        if odd and 2 * len(odd) < len(cells) and not is_list(cells[odd[0]]):
            wanted = f"a plain number like the others, or add `{self.choice.kind_option}class` if these are names"
            raise self._bad(odd[0], name, cells[odd[0]], wanted)

    def _guess_lists(self) -> Kind:
        if all(isinstance(tag, str) for cell in self.first if is_list(cell) for tag in cell):
            return "multilabel"
        raise self._ask(f"has lists of different lengths in {self.title!r}")

    def _class_indices(self, numbers: np.ndarray) -> Labels:
        if (odd := (numbers < 0) | (numbers >= MAX_CLASSES)).any():
            row = int(odd.argmax())
            raise self._bad(row, self.title, self.first[row], f"a class number from 0 to {MAX_CLASSES - 1}")
        names = tuple(map(str, range(int(numbers.max()) + 1)))
        return Labels(Condition(kind="class", names=names), numbers.astype(np.int32))

    def _numbers(self, name: str) -> np.ndarray | None:
        """(N, width), with NaN for blanks; None unless all other cells are numbers, or lists of one length."""
        cells = self.columns[name]
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            return cells.reshape(len(cells), -1)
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
        commas = [row for row, cell in enumerate(cells) if isinstance(cell, str) and "," in cell and "[" not in cell]
        grouped = [row for row in commas if _GROUPED.fullmatch(cells[row].strip())]
        if grouped and (len(grouped) == len(commas) or any("." in str(cell) for cell in cells)):
            raise self._bad(grouped[0], name, cells[grouped[0]], "a number whose comma cannot be a thousands mark")
        return block

    def _refuse_blanks(self, name: str) -> None:
        if blank := [self.rows[row] for row, cell in enumerate(self.columns[name]) if is_blank(cell)]:
            raise UserError(f"{self.where} has no value in {name!r} for {some(blank)}. Give every image one.")

    def _bad(self, row: int, name: str, value: object, wanted: str) -> UserError:
        return UserError(f"{self.where}: {name!r} of {self.rows[row]} is {str(value)[:60]!r}. Make it {wanted}.")

    def _ask(self, problem: str, columns: bool = False) -> UserError:
        kind = self.choice.kind_option
        also = f" Name the columns to use with `{self.choice.columns_option}NAME`." if columns else ""
        return UserError(
            f"{self.where} {problem}.{also} Say what the values mean with `{kind}class`, `{kind}multilabel` or "
            f"`{kind}vector`, or leave them out with `{kind}none`."
        )


def _in_order(names: Iterable[str]) -> tuple[str, ...]:
    distinct = sorted(set(names))
    return tuple(sorted(distinct, key=int) if all(name.isdecimal() for name in distinct) else distinct)
