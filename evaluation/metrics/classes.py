"""Scores class by class. A label of a multi-label set counts as a class."""

import statistics
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgan.evaluation.metrics.comparison import Comparison
from distgan.evaluation.metrics.frechet import Gaussian, frechet_distance
from distgan.evaluation.metrics.matching import BY_POSITION
from distgan.evaluation.metrics.neighbours import Neighbourhoods
from distgan.evaluation.tables import listed, progress

COLLAPSED = 0.5


def by_class(comparison: Comparison) -> dict[str, Any]:
    search, matching, metrics, notes = comparison.search, comparison.matching, comparison.built_in, comparison.notes
    if not matching.shared:
        return {"diversity": diversity(search.generated, search.real)}
    table = class_table(matching.classes, search, metrics)
    scores: dict[str, Any] = {"classes": table}
    if "intra_fid" in metrics:
        scores["intra_fid"] = column_mean(table, "fid")
        scores |= {f"intra_fid_{column}": column_mean(table, column) for column in ("floor", "excess")}
        notes.append("A class's FID is biased upwards by low counts; its excess over the floor is not.")
    if "diversity" in metrics:
        scores["diversity"] = column_mean(table, "diversity")
    if "agreement" in metrics:
        scores["agreement"] = column_mean(table, "agreement", weight="count")
        scores["agreement_real"] = column_mean(table, "real_agreement", weight="count")
    if matching.by_position:
        notes.append(BY_POSITION)
    if unmeasured := [row["name"] for row in table if min(row["count"], row["real_count"]) < 2]:
        notes.append(f"Left out of the class means, with under 2 images on a side: {listed(unmeasured)}.")
    if collapsed := [row["name"] for row in table if row["diversity"] is not None and row["diversity"] < COLLAPSED]:
        notes.append(f"Collapsed, with under half the real images' diversity: {listed(collapsed, 20)}.")
    return scores


def diversity(generated: Tensor, real: Tensor) -> float | None:
    enough = min(len(generated), len(real)) > 1 and (real_spread := spread(real)) > 0
    return spread(generated) / real_spread if enough else None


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
    classes: Sequence[tuple[str, Tensor, Tensor]], search: Neighbourhoods, metrics: Container[str]
) -> list[dict[str, Any]]:
    """A row for each (name, generated rows, real rows). What too few images leave undefined is None."""
    table = []
    for name, ours, theirs in progress(classes, "classes", unit="class"):
        generated, real = search.generated[ours], search.real[theirs]
        row: dict[str, Any] = {"name": name, "count": len(ours), "real_count": len(theirs)}
        if "intra_fid" in metrics:
            row |= class_distances(generated, real)
        row["diversity"] = diversity(generated, real)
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
