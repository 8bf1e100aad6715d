"""Which class of one set is which of the other. A label of a multi-label set counts as a class."""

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


def class_doubt(generated: "Input", real: "Input") -> str | None:
    """A message, if one set has only indices and they could stand for the other's classes in two ways."""
    our_kind, their_kind = kind_of(generated.provenance.condition), kind_of(real.provenance.condition)
    if not our_kind.countable or not their_kind.countable:
        return None
    ours, theirs = our_kind.names, their_kind.names
    # Class numbers in shards or arrays are indices to every tool. Those of folders are names, which other tools sort.
    imported = False
    if generated.snapshot and generated.snapshot.origin and their_kind.has_classes and real.source and real.images:
        imported = real.images.names([0])[0].startswith(f"{theirs[real.images.conditions[0]]}/")
    by_position = match_names(ours, theirs)[1]
    if not by_position and not (imported and _are_indices(ours) and sorted(ours) == sorted(theirs)):
        return None
    names = list(theirs if _are_indices(ours) else ours)
    known = {_plain(name): name for name in names}
    readings = {"by position": names}
    if all(map(str.isdecimal, names)):
        readings["in the order of the names as text"] = sorted(names)
    readings["by name"] = [known.get(str(index), name) for index, name in enumerate(names)]
    for index, name in enumerate(names):
        for way, reading in readings.items():
            if reading[index] != name:
                return (
                    f"One side's classes are only indices, and its class {index} could be '{name}' (by position) or "
                    f"'{reading[index]}' ({way}). Name the classes: with `distgan import --class-names FOLDER` for a "
                    "model, or with a `class_names` array in an .npz. If the order of the numbers is right, "
                    "number the folders from 0 and pad them with zeros."
                )
    return None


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
    """The classes of two sets, matched by name: `classes` has each one's name, generated rows and real rows."""

    def __init__(self, generated_set: "Input", real_set: "Input", doubt: str | None) -> None:
        ours, theirs = kind_of(generated_set.provenance.condition), kind_of(real_set.provenance.condition)
        our_rows, their_rows = generated_set.conditions, real_set.conditions
        self.classes: list[tuple[str, Tensor, Tensor]] = []
        self.by_position, self.doubt = False, doubt
        if our_rows is not None and their_rows is not None and ours.countable and theirs.countable:
            matches, self.by_position = match_names(theirs.names, ours.names)
            generated, real = members(our_rows, len(ours.names)), members(their_rows, len(theirs.names))
            nothing = torch.empty(0, dtype=torch.int64)
            for index, name in enumerate(theirs.names):
                if index in matches:
                    title = ours.names[matches[index]] if self.by_position and name.isdecimal() else name
                    self.classes.append((title, generated[matches[index]], real[index]))
                else:
                    self.classes.append((name, nothing, real[index]))
            only_ours = sorted(set(range(len(ours.names))) - set(matches.values()))
            self.classes += [(ours.names[index], generated[index], nothing) for index in only_ours]
            self.classes = [entry for entry in self.classes if len(entry[1]) or len(entry[2])]
        fewest = [min(len(generated), len(real)) for _, generated, real in self.classes]
        self.shared, self.measurable = any(fewest), max(fewest, default=0) > 1
