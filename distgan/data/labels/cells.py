"""What one cell of a label table holds, and what a title says."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

_INVISIBLE = " \0\u200b\ufeff"
FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_CLASS_COLUMN = re.compile(r"(cls|class|label|category|synset)(e?s)?[ _-]?(id|idx|index|name|number)?", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_NUMBERS = json.JSONDecoder()
_CODES = json.JSONDecoder(parse_float=lambda text: float(text) if float(text).is_integer() else text)


def clean(text: str) -> str:
    """One spelling for names that look the same."""
    text = text.encode(errors="backslashreplace").decode()
    return " ".join(unicodedata.normalize("NFC", text).split()).strip(_INVISIBLE)


def json_reader(as_classes: bool) -> json.JSONDecoder:
    """As classes, the numbers 1.1 and 1.10 are two codes."""
    return _CODES if as_classes else _NUMBERS


def is_class_column(name: str) -> bool:
    return _CLASS_COLUMN.fullmatch(name) is not None


def is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def is_blank(cell: object) -> bool:
    """`NA`, `None` and the like are text: Namibia, or the class of images without a finding."""
    if isinstance(cell, str):
        return not cell.strip().strip(_INVISIBLE)
    return cell is None or (isinstance(cell, float | np.floating) and cell != cell)


def text_of(cell: Any) -> str:
    """A cell as the name of a class."""
    if is_list(cell) and len(cell) == 1:
        return text_of(cell[0])
    return np.format_float_positional(cell, trim="-") if isinstance(cell, float | np.floating) else str(cell)


def number_in(text: str) -> float | None:
    text = text.strip().replace("−", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def numbers_in(cell: Any) -> Sequence[float] | np.ndarray | None:
    if isinstance(cell, str):
        if (number := number_in(cell)) is not None:
            return [number]
        text = cell.strip().replace("−", "-")
        if text.startswith("[") and text.endswith("]"):
            parts = text[1:-1].replace(",", " ").split()
            return list(map(float, parts)) if all(map(_NUMBER.fullmatch, parts)) else None
        return [FLAGS[text.lower()]] if text.lower() in FLAGS else None
    if isinstance(cell, int | float):
        return [cell] if abs(cell) < 2**1023 or isinstance(cell, float) else None
    try:
        numbers = np.asarray(cell)
    except ValueError:
        return None
    return numbers.reshape(-1) if numbers.dtype.kind in "biuf" else None
