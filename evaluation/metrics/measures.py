"""From two sides' statistics to the scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import ImageSet
from distgan.evaluation.metrics.classes import BY_POSITION, COLLAPSED_BELOW, Pairing, class_table, column_mean, spread
from distgan.evaluation.metrics.divergences import IS_SPLITS, inception_score, kernel_distance
from distgan.evaluation.metrics.frechet import frechet_distance
from distgan.evaluation.metrics.neighbours import COPY_RATIO, Neighbourhoods
from distgan.evaluation.options import DEFAULT_COUNT
from distgan.evaluation.protocols import METRICS, PAIRED
from distgan.evaluation.statistics.summary import Statistics
from distgan.evaluation.tables import listed
from distgan.runtime.precision import plain_float32

ADM_SPLIT_SIZE = 5000
ENOUGH_REAL = 10_000
_MANIFOLD = ("precision", "recall", "density", "coverage")


class Comparison:
    def __init__(self, generated: Statistics, real: Statistics, pairing: Pairing, extractors: Extractors) -> None:
        self.generated, self.real, self.pairing, self.extractors = generated, real, pairing, extractors
        ours, theirs = (torch.empty(0) if side.features is None else side.features for side in (generated, real))
        self.search = Neighbourhoods(ours, theirs, extractors.device)
        self.notes: list[str] = []

    def measure(self, metrics: Sequence[str]) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        with plain_float32(self.extractors.device):
            if asked := [name for name in metrics if name in _MANIFOLD]:
                found = self.search.manifold_scores(
                    "recall" in asked, "agreement" in metrics or "memorisation" in metrics
                )
                scores |= {name: found[name] for name in asked}
            for name in metrics:
                scores |= self._alone(name)
            if {"intra_fid", "diversity", "agreement"}.intersection(metrics):
                scores |= self._by_class(metrics)
        if any(METRICS[name].space and not METRICS[name].rows for name in metrics):
            self._note_bias()
        return scores

    def _alone(self, name: str) -> dict[str, float | None]:
        search, space = self.search, METRICS[name].space
        if name in PAIRED:
            return {key: self.generated.paired_scores[key] for key in (name, f"{name}_bicubic")}
        if space and not METRICS[name].rows:
            return {name: frechet_distance(self.generated.moments[space].gaussian, self.real.moments[space].gaussian)}
        if name == "is":
            assert self.extractors.inception and self.extractors.inception.classifier is not None
            splits = len(search.generated) // ADM_SPLIT_SIZE if self.extractors.protocol == "adm" else IS_SPLITS
            if len(search.generated) < DEFAULT_COUNT:
                self.notes.append(f"IS is biased downwards with fewer than the usual {DEFAULT_COUNT:,} samples.")
            mean, deviation = inception_score(search.generated, self.extractors.inception.classifier, splits)
            return {"is": mean, "is_std": deviation}
        if name == "kid":
            mean, deviation = kernel_distance(search.generated, search.real, search.device)
            return {"kid": mean, "kid_std": deviation}
        if name == "memorisation":
            return {name: float((search.closeness() < COPY_RATIO).double().mean())}
        return {}

    def _by_class(self, metrics: Sequence[str]) -> dict[str, Any]:
        if not self.pairing.shared:
            real_spread = spread(self.search.real)
            return {"diversity": spread(self.search.generated) / real_spread if real_spread else None}
        table = class_table(self.pairing.classes, self.search, metrics)
        scores: dict[str, Any] = {"classes": table}
        if "intra_fid" in metrics:
            scores["intra_fid"] = column_mean(table, "fid")
            scores |= {f"intra_fid_{column}": column_mean(table, column) for column in ("floor", "excess")}
            self.notes.append("A class's FID is biased upwards by low counts; its excess over the floor is not.")
        if "diversity" in metrics:
            scores["diversity"] = column_mean(table, "diversity")
        if "agreement" in metrics:
            scores["agreement"] = column_mean(table, "agreement", weight="count")
            scores["agreement_real"] = column_mean(table, "real_agreement", weight="count")
        if self.pairing.by_position:
            self.notes.append(BY_POSITION)
        if unmeasured := [row["name"] for row in table if min(row["count"], row["real_count"]) < 2]:
            self.notes.append(f"Left out of the class means, with under 2 images on a side: {listed(unmeasured)}.")
        if collapsed := [
            row["name"] for row in table if row["diversity"] is not None and row["diversity"] < COLLAPSED_BELOW
        ]:
            self.notes.append(f"Collapsed, with under half the real images' diversity: {listed(collapsed, 20)}.")
        return scores

    def _note_bias(self) -> None:
        counts = self.generated.provenance.count, self.real.provenance.count
        if (counts[0] or DEFAULT_COUNT) < DEFAULT_COUNT or (counts[1] or ENOUGH_REAL) < ENOUGH_REAL:
            self.notes.append(
                f"FID is biased upwards by few images: compare it only at the same counts. Papers use "
                f"{DEFAULT_COUNT:,} samples; KID has no such bias."
            )


def duplicate_notes(statistics: Statistics, images: ImageSet | None) -> list[str]:
    if statistics.digests is None:
        return []
    _, firsts, groups = np.unique(statistics.digests.numpy(), return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[groups] != np.arange(len(groups)))
    if not len(repeats):
        return []
    pairs = [(int(row), int(firsts[groups[row]])) for row in repeats[:3]]
    names = images.names([row for pair in pairs for row in pair]) if images else {}
    examples = ", ".join(f"'{names[row]}' equals '{names[first]}'" for row, first in pairs if names)
    counted = f"'{statistics.name}' has {len(repeats):,} duplicate(s) among its {len(groups):,} images, all counted"
    return [f"{counted}: {examples}." if examples else f"{counted}."]


def overlap_notes(generated: Statistics, real: Statistics) -> list[str]:
    if generated.digests is None or real.digests is None:
        return []
    copies = int(torch.isin(generated.digests, real.digests).sum())
    return [f"{copies:,} of the generated images equal real ones pixel for pixel."] if copies else []
