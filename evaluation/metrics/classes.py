"""Scores class by class. A label of a multi-label set counts as a class."""

import statistics
import unicodedata
import urllib.parse
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgan.config.data import Condition
from distgan.evaluation.metrics.frechet import Gaussian, frechet_distance
from distgan.evaluation.metrics.neighbours import Neighbourhoods
from distgan.evaluation.progress import progress
from distgan.evaluation.tables import listed

COLLAPSED_BELOW = 0.5
BY_POSITION = "One side's classes are only indices, so they were matched by position."


def has_classes(condition: Condition) -> bool:
    return condition.kind in ("class", "multilabel")


def match_names(ours: Sequence[str], theirs: Sequence[str]) -> tuple[dict[int, int], bool]:
    """From our indices to theirs, and whether that had to go by position because one side has only indices."""
    numbered = _are_indices(ours) or _are_indices(theirs)
    if numbered and len(ours) == len(theirs) and set(map(_plain, ours)) != set(map(_plain, theirs)):
        return {index: index for index in range(len(ours))}, True
    known = {_plain(name): index for index, name in enumerate(theirs)} | {n: i for i, n in enumerate(theirs)}
    found = {index: known.get(name, known.get(_plain(name))) for index, name in enumerate(ours)}
    return {index: other for index, other in found.items() if other is not None}, False


def matching_doubt(ours: Sequence[str], theirs: Sequence[str], imported: bool = False) -> str | None:
    """A message, if one side has only indices and they could stand for the other side's classes in two ways.

    With `imported`, ours may be the positions of their folders in the order of another tool, which sorts by text.
    """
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


class Pairing:
    """The classes of two sides, matched by name: `classes` has each one's name, generated rows and real rows."""

    def __init__(
        self, ours: Condition, our_rows: Tensor | None, theirs: Condition, their_rows: Tensor | None, doubt: str | None
    ) -> None:
        self.ours, self.theirs, self.doubt = ours, theirs, doubt
        self.classes: list[tuple[str, Tensor, Tensor]] = []
        self.by_position = False
        if our_rows is not None and their_rows is not None and has_classes(ours) and has_classes(theirs):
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

    def difference(self, our_name: str, their_name: str) -> str:
        return (
            f"Classes match by name, but '{our_name}' has {listed(self.ours.names)} and '{their_name}' has "
            f"{listed(self.theirs.names)}. Rename one side's."
        )


def spread(features: Tensor) -> float:
    """The root of the summed variances, whose square is unbiased at any count."""
    return float(torch.linalg.vector_norm(features - features.mean(0), dim=1).norm()) / (len(features) - 1) ** 0.5


def class_distances(generated: Tensor, real: Tensor) -> dict[str, float | None]:
    """FID grows as counts fall, so a rare class looks bad even when its samples are perfect.

    `floor` is the FID between two parts of the real class. `excess` puts equally many samples in place of the first
    part and takes the floor off: both terms have the same bias, and perfect samples give 0 at any count.
    """
    if min(len(generated), len(real)) < 2:
        return {"fid": None, "floor": None, "excess": None}
    fid = frechet_distance(Gaussian.of_rows(generated), Gaussian.of_rows(real))
    part = min(len(generated), len(real) // 2)
    if part < 2:
        return {"fid": fid, "floor": None, "excess": None}
    random = np.random.RandomState(0)
    generated, real = (rows[random.permutation(len(rows))] for rows in (generated, real))
    rest = Gaussian.of_rows(real[part:])
    floor = frechet_distance(Gaussian.of_rows(real[:part]), rest)
    return {"fid": fid, "floor": floor, "excess": frechet_distance(Gaussian.of_rows(generated[:part]), rest) - floor}


def class_table(
    classes: Sequence[tuple[str, Tensor, Tensor]], search: Neighbourhoods, metrics: Sequence[str]
) -> list[dict[str, Any]]:
    """A row for each (name, generated rows, real rows). What too few images leave undefined is None."""
    table = []
    for name, ours, theirs in progress(classes, "classes", unit="class"):
        generated, real = search.generated[ours], search.real[theirs]
        row: dict[str, Any] = {"name": name, "count": len(ours), "real_count": len(theirs)}
        if "intra_fid" in metrics:
            row |= class_distances(generated, real)
        enough = min(len(ours), len(theirs)) > 1 and (real_spread := spread(real)) > 0
        row["diversity"] = spread(generated) / real_spread if enough else None
        if "agreement" in metrics:
            row["agreement"] = _share_within(search.nearest_real.indices, ours, theirs)
            row["real_agreement"] = _share_within(search.among_real.indices, theirs, theirs)
        table.append(row)
    return table


def _share_within(neighbours: Tensor, rows: Tensor, class_rows: Tensor) -> float | None:
    if not len(rows) or not len(class_rows):
        return None
    return float(torch.isin(neighbours[rows].cpu(), class_rows).double().mean())


def column_mean(table: Sequence[dict[str, Any]], column: str, weight: str | None = None) -> float | None:
    rows = [row for row in table if row[column] is not None]
    if not rows:
        return None
    return statistics.fmean([row[column] for row in rows], [row[weight] for row in rows] if weight else None)
