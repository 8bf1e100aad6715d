"""Which columns hold the labels, and the labels that come of them."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from distgan.conditions import kind_of
from distgan.config.data import MAX_CLASSES, Condition, DataSettings
from distgan.core.errors import UserError
from distgan.data.labels.cells import clean, is_class_column, number_in
from distgan.data.sources.items import Label, some

Kind = Literal["class", "multilabel", "vector", "none"]
_REMARK_COLUMN = re.compile(r"(note|remark|comment)s?", re.IGNORECASE)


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

    @classmethod
    def of_names(cls, names: Sequence[str], where: str) -> "Labels":
        index = class_numbers(map(clean, set(names)))
        numbers = {name: index[clean(name)] for name in set(names)}
        return cls(condition_of("class", list(index), where), np.array([numbers[name] for name in names], np.int32))

    def __getitem__(self, index: int) -> Label:
        return int(self.values[index]) if self.values.ndim == 1 else self.values[index]

    def titled(self, names: Sequence[str], where: str) -> "Labels":
        """With these names for numbered classes or for a row's labels, if they fit."""
        kind = kind_of(self.condition)
        numbered = kind.has_classes and kind.names == tuple(map(str, range(len(kind.names))))
        if len(names) >= len(kind.names) if numbered else kind.countable and (len(names),) == kind.shape != (1,):
            return replace(self, condition=condition_of(self.condition.kind, names, where))
        return self


def condition_of(kind: Any, names: Sequence[str], where: str) -> Condition:
    """Of these classes or labels."""
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"{where} has {len(names):,} classes or labels, over the limit of {MAX_CLASSES:,}. Merge some, or leave "
            "the labels out with `--condition none`."
        )
    return Condition(kind=kind, names=tuple(names))


def class_numbers(names: Iterable[str]) -> dict[str, int]:
    """In the order of the names, or of their values if all are numbers."""
    ordered = sorted(set(names))
    if None not in map(number_in, ordered):
        ordered.sort(key=lambda name: number_in(name) or 0)
    return {name: number for number, name in enumerate(ordered)}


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
