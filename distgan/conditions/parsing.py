"""Classes and values as users type them."""

import csv
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from distgan.config.loading import nearest
from distgan.core.errors import UserError


def parse_indices(texts: Sequence[str], names: Sequence[str]) -> list[int]:
    """`cat,dog`, `3,5` or `0-9`. A name goes before a number; `#3` is always the index."""
    known = set(map(_plain, names))
    indices: list[int] = []
    for word in (word for text in texts for word in ([text] if _plain(text) in known else split_words(text))):
        if _plain(word) not in known and (span := re.fullmatch(r"(#?)(\d+)-#?(\d+)", word)):
            first, last = int(span[2]), int(span[3])
            if first > last:
                raise UserError(f"The range '{word}' is empty. Put the smaller number first.")
            indices += (find_index(f"{span[1]}{number}", names) for number in range(first, last + 1))
        else:
            indices.append(find_index(word, names))
    return list(dict.fromkeys(indices))


def find_index(word: str, names: Sequence[str]) -> int:
    matches = [index for index, name in enumerate(names) if _plain(name) == _plain(word)]
    if len(matches) > 1:
        raise UserError(f"'{word}' is the name of {len(matches)} classes. Choose by number from {matches}.")
    if matches:
        return matches[0]
    number = word.removeprefix("#")
    if not number.isdecimal():
        raise UserError(f"The model knows no '{word}'. Did you mean '{nearest(word, names)}'?")
    if number == word and all(name.isdecimal() for name in names):
        # Such names sort as text, so the class named 2 need not have the index 2.
        same = [index for index, name in enumerate(names) if int(name) == int(number)]
        if same:
            return same[0]
        ordered = sorted(names, key=int)
        raise UserError(
            f"No class is named '{word}'; the names are numbers from {ordered[0]} to {ordered[-1]}. "
            "Give one of those, or an index as '#0'."
        )
    if int(number) >= len(names):
        raise UserError(f"There is no number {number}: the model has {len(names)}, from 0 to {len(names) - 1}.")
    return int(number)


def parse_number(word: str) -> float:
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    if not abs(number) <= float(np.finfo(np.float32).max):
        raise UserError(f"'{word}' is not a finite number. Write one such as 1.5.")
    return number


def read_rows(path: Path, width: int) -> np.ndarray:
    try:
        array = np.load(path, allow_pickle=False).astype(np.float32)
    except (ValueError, EOFError, AttributeError) as error:
        raise UserError(f"'{path}' is not a NumPy array of numbers. Write it with numpy.save. ({error})") from None
    fits = array.shape[-1:] == (width,) or (width == 1 and array.ndim <= 1)
    if not (fits and array.size and array.ndim <= 2 and np.isfinite(array).all()):
        raise UserError(f"'{path}' has shape {array.shape}. The model takes rows of {width} finite numbers.")
    return array.reshape(-1, width)


def split_words(text: str) -> list[str]:
    words = [word.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for word in row]
    if not any(words):
        raise UserError("--classes and --values need at least one name or number.")
    return [word for word in words if word]


def _plain(name: str) -> str:
    """macOS stores accents in folder names apart from their letters; keyboards do not."""
    return unicodedata.normalize("NFC", name)
