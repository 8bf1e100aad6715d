"""Labels that lie beside each image, in members such as `1.cls`, `1.json` and `1.clip.npy`."""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distgan.core.errors import UserError
from distgan.data.labels.cells import is_class_column, json_reader
from distgan.data.labels.columns import LabelChoice
from distgan.data.labels.text import decode_text
from distgan.data.layouts.samples import CLASS_MEMBERS
from distgan.data.sources.items import suffix_of

MOST_BYTES = 2**24
_PICKLES = ("pkl", "pickle", "pyd", "pth", "pt")
_REMEDY = "Name its encoding with `--encoding`, in `distgan pack` or `distgan eval`."


@dataclass(frozen=True)
class Unreadable:
    reason: str


@dataclass
class Sidecars:
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """A value for each image, and None where it has none."""
    is_decisive: bool = False
    """The user named the columns, or there is a class member. Otherwise they are JSON keys that are named like one."""
    available: set[str] = field(default_factory=set)
    """The members and JSON keys that could be named."""
    damage: dict[int, str] = field(default_factory=dict)
    """For an image whose member cannot be read, why."""


def may_hold_labels(name: str, choice: LabelChoice) -> bool:
    return choice.kind != "none" and name.lower().endswith(tuple(f".{kind}" for kind in (*_wanted(choice), "json")))


def parse(name: str, data: bytes, choice: LabelChoice) -> Any:
    """A member's value, or `Unreadable`. Of a JSON object, the keys that hold no label keep None."""
    suffix = suffix_of(name)
    if suffix in _PICKLES:
        raise UserError(f"{name} is a pickle, which could run code. Store labels as cls, json or npy members.")
    try:
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is over the limit of {MOST_BYTES:,} bytes")
        if suffix == "npy":
            array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
            return array.item() if array.size == 1 else array
        if data.startswith(bytes(4)) or data == bytes(len(data) or 1):
            raise ValueError("it is zeroed")
        text = decode_text(data, "it", choice.encoding, _REMEDY)
        if suffix != "json":
            return text.strip()
        record = json_reader(choice.kind == "class").decode(text)
        if isinstance(record, dict):
            record = {key: value if _is_label(key, choice) else None for key, value in record.items()}
        pickle.dumps(record)  # what is nested too deeply for that could not leave a worker
        return record
    except (ValueError, EOFError, MemoryError, RecursionError, UserError) as error:
        return Unreadable(str(error).rstrip("."))


def read_sidecars(
    images: Sequence[int],
    members: dict[str, dict[int, int]],
    values: Callable[[list[int]], Iterable[Any]],
    choice: LabelChoice,
) -> Sidecars:
    """`values` parses the members with these rising numbers. Unless the user chose, a class member comes first."""
    kinds = [kind for kind in _wanted(choice) if kind in members]
    titles = {column.lower(): column for column in choice.columns} or {"cls2": "cls"}
    indices = ["cls"] if "cls" in members else [kind for kind in members if kind.endswith(".cls")]
    if not choice.columns and len(indices) == 1:
        kinds, titles = indices, {indices[0]: "cls"}
    complete = bool(kinds) and len(kinds) >= len(choice.columns)
    kinds += ["json"] if "json" in members and "json" not in kinds and not complete else []
    found = Sidecars(is_decisive=complete or bool(choice.columns), available=members.keys() - {"json"})
    needed = sorted({index for kind in kinds for index in members[kind].values()})
    parsed = dict(zip(needed, values(needed), strict=True))

    def put(title: str, row: int, value: Any) -> None:
        if title not in found.columns:
            found.columns[title] = [None] * len(images)
        if found.columns[title][row] is None:
            found.columns[title][row] = value

    for kind in kinds:
        for row, image in enumerate(images):
            if image not in members[kind]:
                continue
            value = parsed[members[kind][image]]
            if isinstance(value, Unreadable):
                found.damage[image] = f"has a `{kind}` member that cannot be read: {value.reason}."
            elif kind != "json" or "json" in titles:
                put(titles.get(kind, kind), row, value)
            else:
                record = value if isinstance(value, dict) else {"label": value}
                found.available.update(record)
                for key, cell in record.items():
                    if cell is not None and _is_label(key, choice):
                        put(key, row, cell)
    if not choice.columns and not choice.kind:
        found.columns = {name: cells for name, cells in found.columns.items() if not any(map(_is_nested, cells))}
    if choice.columns:
        found.columns = {name: found.columns[name] for name in choice.columns if name in found.columns}
    elif len(found.columns) > 1 and group_alike(*found.columns.values()):
        # A number and a name for the same classes are common, and either serves.
        first = min(found.columns, key=lambda name: (isinstance(found.columns[name][0], str), name))
        found.columns = {first: found.columns[first]}
    return found


def group_alike(*columns: Sequence[Any]) -> bool:
    """Whether the columns put the images into the same classes, whatever they call them."""
    rows = set(zip(*(map(str, column) for column in columns), strict=True))
    return all(len({row[at] for row in rows}) == len(rows) for at in range(len(columns)))


def _is_nested(cell: Any) -> bool:
    """As boxes and key points are."""
    return isinstance(cell, dict) or (isinstance(cell, list) and bool(cell) and isinstance(cell[0], list | dict))


def _wanted(choice: LabelChoice) -> Sequence[str]:
    return [column.lower() for column in choice.columns] or CLASS_MEMBERS


def _is_label(key: str, choice: LabelChoice) -> bool:
    return key in choice.columns if choice.columns else is_class_column(key)
