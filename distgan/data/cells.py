"""What one cell of a label table holds."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

_INVISIBLE = " \0\u200b\ufeff"
FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_BLANKS = frozenset({"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "-", "?"})
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def clean(text: str) -> str:
    """One spelling for names that look the same."""
    return " ".join(unicodedata.normalize("NFC", text.encode(errors="replace").decode()).split()).strip(_INVISIBLE)


def is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def is_blank(cell: object) -> bool:
    return (
        cell.strip() in _BLANKS if isinstance(cell, str) else cell is None or (isinstance(cell, float) and cell != cell)
    )


def numbers_in(cell: Any) -> Sequence[float] | np.ndarray | None:
    if isinstance(cell, str):
        text = cell.strip().replace("−", "-")
        if _NUMBER.fullmatch(text):
            return [float(text.replace(",", "."))]
        if text.startswith("[") and text.endswith("]"):
            parts = text[1:-1].replace(",", " ").split()
            return list(map(float, parts)) if all(map(_NUMBER.fullmatch, parts)) else None
        return [FLAGS[text.lower()]] if text.lower() in FLAGS else None
    if isinstance(cell, int | float):
        return [cell]
    try:
        numbers = np.asarray(cell)
    except ValueError:
        return None
    return numbers.reshape(-1) if numbers.dtype.kind in "biuf" else None


def tags_in(cell: Any) -> list[str]:
    if not is_list(cell):
        cell = [] if cell is None else [tag.strip(" '\"") for tag in re.split(r"[|;,]", str(cell).strip("[] "))]
    return [tag for tag in map(clean, map(str, cell)) if tag]


def looks_like_several(text: str, texts: set[str]) -> bool:
    """`cat|dog` does. `tench, Tinca tinca` does not, unless `tench` is a value too."""
    parts = re.split(r",\s*|\s+", text.strip())
    return bool(re.search(r"[|;]|^\[|\w,\w", text)) or (len(parts) > 1 and all(part in texts for part in parts))
