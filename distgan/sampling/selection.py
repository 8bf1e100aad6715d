"""From the classes and values that a user names to groups of images."""

import csv
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distgan.config.data import DataSpec
from distgan.config.loading import nearest
from distgan.core.errors import UserError
from distgan.data.loading.prior import ConditionPrior
from distgan.sampling.plans import Group, class_group, value_group


def chosen_groups(spec: DataSpec, prior: ConditionPrior, classes: Sequence[str], values: Sequence[str]) -> list[Group]:
    kind = spec.condition.kind
    if kind == "none" and (classes or values):
        raise UserError("This model is unconditional. Leave out --classes and --values.")
    if kind == "class" and values:
        raise UserError("This model takes a class, not values. Use --classes.")
    if kind == "vector" and classes:
        raise UserError(f"This model takes values, not classes. Use --values, such as {spec.condition.names[0]}=1.5.")
    indices = dict.fromkeys(index for text in classes for index in parse_indices(text, spec.condition.names))
    if kind == "class":
        return [class_group(spec, index) for index in indices]
    groups = [_partly_set(spec, prior, {index: 1.0}) for index in indices]
    return groups + [group for text in values for group in _value_groups(spec, prior, text)]


def parse_indices(text: str, names: Sequence[str]) -> list[int]:
    """`cat,dog`, `3,5` or `0-9`. A name goes before a number; `#3` is always the index."""
    known = set(map(_plain, names))
    indices: list[int] = []
    for word in [text] if _plain(text) in known else _words(text):
        if _plain(word) not in known and (span := re.fullmatch(r"(#?)(\d+)-#?(\d+)", word)):
            first, last = int(span[2]), int(span[3])
            if first > last:
                raise UserError(f"The range '{word}' is empty. Put the smaller number first.")
            indices += (find_index(f"{span[1]}{number}", names) for number in range(first, last + 1))
        else:
            indices.append(find_index(word, names))
    return indices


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
    if not abs(number) <= torch.finfo(torch.float32).max:
        raise UserError(f"'{word}' is not a finite number. Write one such as 1.5.")
    return number


def _value_groups(spec: DataSpec, prior: ConditionPrior, text: str) -> list[Group]:
    names = spec.condition.names
    if text.endswith(".npy"):
        rows, stem = _checked(spec, _read_rows(Path(text).expanduser(), len(names))), Path(text).stem
        # Each row has its own noise: with one image a row, a whole set would otherwise share a single z.
        return [Group(f"{stem}-{at}", f"{stem}-{at}", row[None], stream=at) for at, row in enumerate(rows)]
    words = [text] if text in names else _words(text)
    if all("=" in word and word not in names for word in words):
        pairs = (word.rpartition("=") for word in words)
        return [_partly_set(spec, prior, {find_index(name, names): parse_number(value) for name, _, value in pairs})]
    row = torch.zeros(len(names))
    is_row = len(words) == len(names) and all(re.fullmatch(r"[01]|[01]?\.\d*", word) for word in words)
    if spec.condition.kind == "vector" or is_row:
        if len(words) != len(names):
            raise UserError(
                f"--values '{text}' has {len(words)} numbers, and the model takes {len(names)}. Give all of them, "
                f"some by name ({names[0]}=1.5), or a .npy file."
            )
        row = torch.tensor([parse_number(word) for word in words])
    elif text != "none" or text in names:
        row[[find_index(word, names) for word in words]] = 1
    return [value_group(spec, _checked(spec, row))]


def _partly_set(spec: DataSpec, prior: ConditionPrior, fixed: dict[int, float]) -> Group:
    """Some components are given. The others come from the training data, from images that agree if there are any."""
    assert prior.rows is not None
    columns, values = list(fixed), _checked(spec, torch.tensor(list(fixed.values())))
    agreeing = (prior.rows[:, columns] == values).all(dim=1)
    rows = prior.rows[agreeing] if spec.condition.kind == "multilabel" and agreeing.any() else prior.rows.clone()
    rows[:, columns] = values
    name = ",".join(f"{spec.condition.names[column]}={value:g}" for column, value in fixed.items())
    return Group(name, name, rows)


def _checked(spec: DataSpec, values: Tensor) -> Tensor:
    if spec.condition.kind == "multilabel" and not ((values >= 0) & (values <= 1)).all():
        raise UserError("A label's value lies between 0 (absent) and 1 (present). Change --values.")
    return values


def _read_rows(path: Path, width: int) -> Tensor:
    try:
        array = np.load(path, allow_pickle=False).astype(np.float32)
    except (ValueError, EOFError, AttributeError) as error:
        raise UserError(f"'{path}' is not a NumPy array of numbers. Write it with numpy.save. ({error})") from None
    fits = array.shape[-1:] == (width,) or (width == 1 and array.ndim <= 1)
    if not (fits and array.size and array.ndim <= 2 and np.isfinite(array).all()):
        raise UserError(f"'{path}' has shape {array.shape}. The model takes rows of {width} finite numbers.")
    return torch.from_numpy(array.reshape(-1, width))


def _words(text: str) -> list[str]:
    words = [word.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for word in row]
    if not any(words):
        raise UserError("--classes and --values need at least one name or number.")
    return [word for word in words if word]


def _plain(name: str) -> str:
    """macOS stores accents in folder names apart from their letters; keyboards do not."""
    return unicodedata.normalize("NFC", name)
