"""Which class of one set is which of the other. A label of a multi-label set counts as a class."""

import functools
import unicodedata
import urllib.parse
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from distgan.conditions import kind_of

if TYPE_CHECKING:
    from distgan.evaluation.inputs.opening import Input

BY_POSITION = "One side's classes are only indices, so they were matched by position."


def match_names(ours: Sequence[str], theirs: Sequence[str]) -> tuple[dict[int, int], bool]:
    """From our indices to theirs, and whether that had to go by position because one side has only indices."""
    numbered = _are_indices(ours) or _are_indices(theirs)
    if numbered and len(ours) == len(theirs) and set(map(_plain, ours)) != set(map(_plain, theirs)):
        return {index: index for index in range(len(ours))}, True
    known = {_plain(name): index for index, name in enumerate(theirs)} | {n: i for i, n in enumerate(theirs)}
    found = {index: known.get(name, known.get(_plain(name))) for index, name in enumerate(ours)}
    return {index: other for index, other in found.items() if other is not None}, False


def _are_indices(names: Sequence[str]) -> bool:
    return [_plain(name) for name in names] == list(map(str, range(len(names))))


def _plain(name: str) -> str:
    """A class is the same after a file system, or `distgan sample`, has respelt its folder."""
    return str(int(name)) if name.isdecimal() else unicodedata.normalize("NFC", urllib.parse.unquote(name))


def members(conditions: Tensor, classes: int) -> list[Tensor]:
    """The rows of each class."""
    if conditions.ndim == 2:
        return [column.nonzero()[:, 0] for column in conditions.T]
    return list(conditions.argsort(stable=True).split(conditions.bincount(minlength=classes).tolist()))


class ClassMatching:
    """`ours` is the kind of the generated set's condition, and `theirs` that of the real one's."""

    def __init__(self, generated: "Input", real: "Input") -> None:
        self.generated, self.real = generated, real
        self.ours, self.theirs = kind_of(generated.provenance.condition), kind_of(real.provenance.condition)
        self.matches, self.by_position = match_names(self.theirs.names, self.ours.names)
        self.countable = self.ours.countable and self.theirs.countable
        self.doubt = self._doubt() if self.countable else None

    @functools.cached_property
    def classes(self) -> list[tuple[str, Tensor, Tensor]]:
        """Each one's name, generated rows and real rows."""
        ours, theirs, matches = self.ours.names, self.theirs.names, self.matches
        if not self.countable or self.generated.conditions is None or self.real.conditions is None:
            return []
        generated, real = members(self.generated.conditions, len(ours)), members(self.real.conditions, len(theirs))
        nothing, classes = torch.empty(0, dtype=torch.int64), []
        for index, name in enumerate(theirs):
            title = ours[index] if self.by_position and name.isdecimal() else name
            classes.append((title, generated[matches[index]] if index in matches else nothing, real[index]))
        only_ours = sorted(set(range(len(ours))) - set(matches.values()))
        classes += [(ours[index], generated[index], nothing) for index in only_ours]
        return [entry for entry in classes if len(entry[1]) or len(entry[2])]

    @property
    def shared(self) -> int:
        """The most images that a class has on each side."""
        return max((min(len(generated), len(real)) for _, generated, real in self.classes), default=0)

    def _doubt(self) -> str | None:
        """A message, if one set has only indices and they could stand for the other's classes in two ways."""
        ours, theirs, model, real = self.ours.names, self.theirs.names, self.generated.snapshot, self.real
        # Class numbers in shards or arrays are indices to every tool. Those of folders are names, which others sort.
        imported = False
        if model and model.origin and self.theirs.has_classes and real.source and real.images:
            imported = real.images.names([0])[0].startswith(f"{theirs[real.images.conditions[0]]}/")
        if not self.by_position and not (imported and _are_indices(ours) and sorted(ours) == sorted(theirs)):
            return None
        names = list(theirs if _are_indices(ours) else ours)
        known = {_plain(name): name for name in names}
        as_text = sorted(names) if all(map(str.isdecimal, names)) else names
        for index, name in enumerate(names):
            for way, other in ("in the order of the names as text", as_text[index]), ("by name", known.get(str(index))):
                if other not in (None, name):
                    return (
                        f"One side's classes are only indices, and its class {index} could be '{name}' (by position) "
                        f"or '{other}' ({way}). Name the classes: with `distgan import --class-names FOLDER` for a "
                        "model, or with a `class_names` array in an .npz. If the order of the numbers is right, "
                        "number the folders from 0 and pad them with zeros."
                    )
        return None
