"""Labels that lie beside each image, in members such as `1.cls`, `1.json` and `1.clip.npy`."""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distgan.core.errors import UserError
from distgan.data.labels.cells import is_class_column, json_reader
from distgan.data.labels.columns import LabelChoice
from distgan.data.layouts.samples import CLASS_MEMBERS
from distgan.data.sources.items import suffix_of
from distgan.data.text import decode_text

MOST_BYTES = 2**24
_PICKLES = ("pkl", "pickle", "pyd", "pth", "pt")
_REMEDY = "Name its encoding with `--encoding`, in `distgan pack` or `distgan eval`."


@dataclass(frozen=True)
class Unreadable:
    reason: str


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


class Sidecars:
    """`columns` has a value for each image, and None where it has none. Unasked, a class member comes first."""

    def __init__(
        self,
        images: Sequence[int],
        members: dict[str, dict[int, int]],
        values: Callable[..., Iterable[Any]],
        choice: LabelChoice,
    ) -> None:
        """`values` parses the members with these rising numbers."""
        asked = choice.columns
        titles = {column.lower(): column for column in asked} or {"cls2": "cls"}
        kinds = [kind for kind in _wanted(choice) if kind in members]
        indices = ["cls"] if "cls" in members else [kind for kind in members if kind.endswith(".cls")]
        if not asked and len(indices) == 1:
            kinds, titles = indices, {indices[0]: "cls"}
        complete = bool(kinds) and len(kinds) >= len(asked)
        kinds += ["json"] if "json" in members and "json" not in kinds and not complete else []
        self.is_decisive = complete or bool(asked)
        """The user named the columns, or there is a class member. Otherwise they are JSON keys named like one."""
        self.available = members.keys() - {"json"}
        """The members and JSON keys that could be named."""
        self.damage: dict[int, str] = {}
        """For an image whose member cannot be read, why."""
        needed = sorted({index for kind in kinds for index in members[kind].values()})
        parsed = dict(zip(needed, values(needed, choice), strict=True))
        columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(images))
        for kind in kinds:
            for row, image in enumerate(images):
                if image not in members[kind]:
                    continue
                value = parsed[members[kind][image]]
                if isinstance(value, Unreadable):
                    self.damage[image] = f"has a `{kind}` member that cannot be read: {value.reason}."
                elif kind != "json" or "json" in titles:
                    columns[titles.get(kind, kind)][row] = value
                else:
                    record = value if isinstance(value, dict) else {"label": value}
                    self.available.update(record)
                    for key, cell in record.items():
                        if cell is not None and _is_label(key, choice) and columns[key][row] is None:
                            columns[key][row] = cell
        names = [name for name in asked or columns if name in columns]
        if not asked and not choice.kind:
            names = [name for name in names if not any(map(_is_nested, columns[name]))]
        if not asked and len(names) > 1 and group_alike(*map(columns.__getitem__, names)):
            # A number and a name for the same classes are common, and either serves.
            names = [min(names, key=lambda name: (isinstance(columns[name][0], str), name))]
        self.columns = {name: columns[name] for name in names}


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
