"""From columns of raw values, wherever they were stored, to a condition for each image."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from distgan.config.data import Condition
from distgan.data.items import Label, some
from distgan.errors import UserError

Kind = Literal["class", "multilabel", "vector", "none"]
MAX_CLASSES = 100_000
_CLASS_COLUMN = re.compile(r"(cls|class|label|category|synset)(e?s)?[ _-]?(id|idx|index|name|number)?", re.IGNORECASE)
_FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_BLANKS = frozenset({"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "-", "?"})
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Choice:
    """What the user said about the labels, and how the command at hand spells those options."""

    kind: Kind | None = None
    columns: tuple[str, ...] = ()
    kind_option: str = "--condition "
    columns_option: str = "--columns "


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


def clean(text: str) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode().strip())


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
        numeric = all(block is not None for block in self.numbers.values())
        if not numeric and len(self.columns) > 1:
            raise self._ask(f"has several columns ({some(list(self.columns), 20)})", columns=True)
        if not numeric:
            if any(_is_list(cell) for cell in self.first):
                return self._guess_lists()
            texts = {str(cell) for cell in self.first}
            if listed := sorted(text for text in texts if _looks_like_several(text, texts)):
                raise self._ask(f"has values such as {listed[0]!r}, which may be one class or several labels")
            if 2 * sum(bool(re.match(r"\W?\d", text)) for text in texts) > len(texts) and not self._is_class:
                raise self._ask(f"has values such as {min(texts)!r}, which may be classes or badly formed numbers")
            if len(texts) > 20 and 2 * len(texts) > len(self.rows) and not self._is_class:
                raise self._ask(f"has another text in {self.title!r} for most images, like a caption", columns=True)
            return "class"
        matrix = self.matrix()
        whole = bool((matrix == matrix.round()).all())
        if matrix.shape[1] == 1 and whole:
            if self._is_class or str(self.first[0]).strip().lower() in _FLAGS:
                return "class"
            raise self._ask(f"has whole numbers in {self.title!r}, which may be class numbers or a quantity")
        if whole and np.isin(matrix, (-1, 0, 1)).all():
            return "multilabel"
        if whole or any((block == block.round()).all() for block in self.numbers.values() if block is not None):
            raise self._ask(f"has whole numbers among {some(list(self.columns), 20)}", columns=True)
        return "vector"

    def classes(self, numbered: bool) -> Labels:
        if len(self.columns) > 1 or any(_is_list(cell) and len(cell) != 1 for cell in self.first):
            raise self._ask(f"has several values an image ({some(list(self.columns), 20)})", columns=True)
        self._refuse_blanks(self.title)
        block = self.numbers[self.title]
        if block is None or str(self.first[0]).strip().lower() in _FLAGS:
            labels = named_classes([str(cell[0] if _is_list(cell) else cell) for cell in self.first])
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
        tags = [_tags(cell) for cell in self.first]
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
                shapes = [None if (numbers := _parse(cell)) is None else len(numbers) for cell in cells]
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

    def _guess_lists(self) -> Kind:
        if all(isinstance(tag, str) for cell in self.first if _is_list(cell) for tag in cell):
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
        width = len(
            next(
                (numbers for cell in cells if not _is_blank(cell) for numbers in [_parse(cell)] if numbers is not None),
                [0],
            )
        )
        block = np.empty((len(cells), width), np.float64 if width == 1 else np.float32)
        for row, cell in enumerate(cells):
            numbers = np.full(width, np.nan) if _is_blank(cell) else _parse(cell)
            if numbers is None or len(numbers) != width or not width:
                return None
            block[row] = numbers
        commas = [row for row, cell in enumerate(cells) if isinstance(cell, str) and "," in cell and "[" not in cell]
        grouped = [row for row in commas if _GROUPED.fullmatch(cells[row].strip())]
        if grouped and (len(grouped) == len(commas) or any("." in str(cell) for cell in cells)):
            raise self._bad(grouped[0], name, cells[grouped[0]], "a number whose comma cannot be a thousands mark")
        return block

    def _refuse_blanks(self, name: str) -> None:
        if blank := [self.rows[row] for row, cell in enumerate(self.columns[name]) if _is_blank(cell)]:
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


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def _is_blank(cell: object) -> bool:
    return (
        cell.strip() in _BLANKS if isinstance(cell, str) else cell is None or (isinstance(cell, float) and cell != cell)
    )


def _parse(cell: Any) -> Sequence[float] | np.ndarray | None:
    if isinstance(cell, str):
        text = cell.strip().replace("−", "-")
        if _NUMBER.fullmatch(text):
            return [float(text.replace(",", "."))]
        if text.startswith("[") and text.endswith("]"):
            parts = text[1:-1].replace(",", " ").split()
            return list(map(float, parts)) if all(map(_NUMBER.fullmatch, parts)) else None
        return [_FLAGS[text.lower()]] if text.lower() in _FLAGS else None
    if isinstance(cell, int | float):
        return [cell]
    try:
        numbers = np.asarray(cell)
    except ValueError:
        return None
    return numbers.reshape(-1) if numbers.dtype.kind in "biuf" else None


def _tags(cell: Any) -> list[str]:
    if not _is_list(cell):
        cell = [] if cell is None else [tag.strip(" '\"") for tag in re.split(r"[|;,]", str(cell).strip("[] "))]
    return [tag for tag in map(clean, map(str, cell)) if tag]


def _looks_like_several(text: str, texts: set[str]) -> bool:
    """`cat|dog` does. `tench, Tinca tinca` does not, unless `tench` is a value too."""
    parts = re.split(r",\s*|\s+", text.strip())
    return bool(re.search(r"[|;]|^\[|\w,\w", text)) or (len(parts) > 1 and all(part in texts for part in parts))
