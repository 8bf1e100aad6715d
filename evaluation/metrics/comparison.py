"""From two sets' statistics to the result."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distgan.config.metrics import METRICS, Metric
from distgan.core.errors import UserError
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.opening import Input
from distgan.evaluation.metrics.functions import Features, function_of, scores_by
from distgan.evaluation.metrics.matching import ClassMatching
from distgan.evaluation.metrics.neighbours import Neighbourhoods
from distgan.evaluation.options import DEFAULT_COUNT
from distgan.evaluation.relevance import idle_option_notes
from distgan.runtime.precision import plain_float32

ENOUGH_REAL = 10_000


class Comparison:
    """What the metrics share. It is made before the sets have their statistics."""

    def __init__(self, generated: Input, real: Input, extractors: Extractors) -> None:
        self.generated, self.real, self.extractors = generated, real, extractors
        self.matching = ClassMatching(generated, real)
        self.metrics: dict[str, Metric] = {}
        self.notes: list[str] = []
        self.picture: Path | None = None

    @functools.cached_property
    def search(self) -> Neighbourhoods:
        return Neighbourhoods(self.generated.statistics.features, self.real.statistics.features, self.extractors.device)

    @property
    def built_in(self) -> list[str]:
        """A user's metric may have the name of one that was not asked for."""
        return [name for name, metric in METRICS.items() if self.metrics.get(name) is metric]

    def result(self, method: dict[str, Any]) -> dict[str, Any]:
        paired = self.generated.statistics.paired_scores
        scores: dict[str, Any] = {key: paired[key] for key in paired if key.removesuffix("_bicubic") in self.built_in}
        with plain_float32(self.extractors.device):
            # In the order of METRICS, in which a later one can use an earlier one's search.
            for function in dict.fromkeys(function_of(METRICS[name]) for name in self.built_in if METRICS[name].joint):
                scores |= function(self)
        for name, metric in self.metrics.items():
            if not metric.joint and metric.reads != "pixels":
                found = scores_by(name, metric, *(_argument(opened, metric) for opened in (self.generated, self.real)))
                if taken := found.keys() & {*scores, *method, *self.metrics.keys() - {name}}:
                    raise UserError(f"The metric '{name}' gives '{min(taken)}', which is taken. Rename the function.")
                self.notes += [f"'{key}' is not finite." for key, value in found.items() if value is None]
                scores |= found
        return {**scores, "metrics": list(self.metrics), **method, "notes": list(dict.fromkeys(self._all_notes()))}

    def _all_notes(self) -> list[str]:
        ours, theirs = self.generated.statistics, self.real.statistics
        notes = [*ours.provenance.notes, *theirs.provenance.notes]
        notes += duplicate_notes(self.generated) + duplicate_notes(self.real)
        comparable = ours.digests is not None and theirs.digests is not None
        if comparable and (copies := int(torch.isin(ours.digests, theirs.digests).sum())):  # type: ignore[arg-type]
            notes.append(f"{copies:,} of the generated images equal real ones pixel for pixel.")
        notes += self.notes + idle_option_notes(self.extractors.options, self.real, self.generated)
        notes += origin_notes(self.generated, self.real, self.extractors)
        counts = ours.provenance.count or DEFAULT_COUNT, theirs.provenance.count or ENOUGH_REAL
        by_moments = any(metric.reads not in ("features", "pixels") for metric in self.metrics.values())
        if by_moments and (counts[0] < DEFAULT_COUNT or counts[1] < ENOUGH_REAL):
            notes.append(
                f"FID is biased upwards by few images: compare it only at the same counts. Papers use "
                f"{DEFAULT_COUNT:,} samples; KID has no such bias."
            )
        return notes


def _argument(opened: Input, metric: Metric) -> Any:
    """Features are a copy, since the function may change them and the real ones serve again."""
    if metric.reads == "features":
        return opened.statistics.features.clone().as_subclass(Features)
    return opened.statistics.moments[metric.reads]


def origin_notes(generated: Input, real: Input, extractors: Extractors) -> list[str]:
    notes = []
    for opened in (generated, real):
        if not (stored := opened.stored):
            continue
        if opened.images:
            notes.append(f"FID and sFID use the statistics in '{opened.name}'; the rest its {opened.rows:,} images.")
        if stored.provenance.precision not in (None, extractors.options.precision):
            notes.append(f"The statistics '{opened.name}' were computed in {stored.provenance.precision}.")
        if stored.provenance.count and "reading" in stored.outdated:
            notes.append(
                f"The statistics '{opened.name}' are from another release, which read colour profiles and some "
                "kinds of TIFF differently. Compute them again if their images had those."
            )
    if real.snapshot:
        notes.append(f"'{real.name}' is a model, so the reference is its samples, not real images.")
    if extractors.inception and not extractors.inception.is_standard:
        notes.append("These weights are not the 2015 Inception's: the scores compare with no published ones.")
    return notes


def duplicate_notes(opened: Input) -> list[str]:
    if opened.statistics.digests is None:
        return []
    _, firsts, groups = np.unique(opened.statistics.digests.numpy(), return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[groups] != np.arange(len(groups)))
    if not len(repeats):
        return []
    pairs = [(int(row), int(firsts[groups[row]])) for row in repeats[:3]]
    names = opened.images.names([row for pair in pairs for row in pair]) if opened.images else {}
    examples = ", ".join(f"'{names[row]}' equals '{names[first]}'" for row, first in pairs if names)
    counted = f"'{opened.name}' has {len(repeats):,} duplicate(s) among its {len(groups):,} images, all counted"
    return [f"{counted}: {examples}." if examples else f"{counted}."]
