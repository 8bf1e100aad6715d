"""From two sets' statistics to the result."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from distgan.config.metrics import ALL, METRICS, Metric, needs_of
from distgan.core.errors import UserError
from distgan.evaluation import checks
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.opening import Input
from distgan.evaluation.inputs.preprocessing import Preprocessing
from distgan.evaluation.inputs.samples import Samples
from distgan.evaluation.metrics.functions import Features, function_of, scores_by
from distgan.evaluation.metrics.matching import ClassMatching
from distgan.evaluation.metrics.neighbours import Neighbourhoods
from distgan.evaluation.options import DEFAULT_COUNT
from distgan.evaluation.tables import listed
from distgan.runtime.precision import plain_float32

ENOUGH_REAL = 10_000
BYTES_PER_ROW = 4 * 2048


class Comparison:
    """What the metrics share. It is made before the sets have their statistics, and refuses what cannot be compared."""

    picture: Path | None = None

    def __init__(self, generated: Input, real: Input, preprocessing: Preprocessing, extractors: Extractors) -> None:
        self.generated, self.real, self.extractors = generated, real, extractors
        self.inputs, asked = (generated, real), real.options.asked
        for opened in self.inputs:
            checks.check_statistics(opened, extractors)
        self.matching = ClassMatching(generated, real)
        if isinstance(generated.images, Samples):
            # A reference batch's images are a sample, and its labels not the set's frequencies.
            generated.images.follow(self.matching, (real.stored or real).conditions)
        reads_real = any(metric.reads_real for metric in asked.values())
        self.notes = checks.check_preprocessing(generated, real, preprocessing) if reads_real else []
        self.metrics = self._possible(asked)
        rows = sum(opened.rows for opened in self.inputs if "features" in needs_of(self.metrics, opened.is_real))
        size = rows * BYTES_PER_ROW * (1 + any(metric.is_users for metric in asked.values()))
        if size > 0.8 * psutil.virtual_memory().total:
            raise UserError(
                f"These metrics keep the features of {rows:,} images, {size / 1e9:.0f} GB, which this "
                "machine cannot hold. Lower --count or --real-count; FID alone has no such limit."
            )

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
                found = scores_by(name, metric, *(_argument(opened, metric) for opened in self.inputs))
                if taken := found.keys() & {*scores, *method, *self.metrics.keys() - {name}}:
                    raise UserError(f"The metric '{name}' gives '{min(taken)}', which is taken. Rename the function.")
                self.notes += [f"'{key}' is not finite." for key, value in found.items() if value is None]
                scores |= found
        return {**scores, "metrics": list(self.metrics), **method, "notes": list(dict.fromkeys(self._all_notes()))}

    def _possible(self, asked: Mapping[str, Metric]) -> dict[str, Metric]:
        """Those that `all` has to leave out get a note."""
        implied = {name: metric for name, metric in METRICS.items() if metric.in_all or name in asked}
        metrics: dict[str, Metric] = {}
        left_out: dict[str, list[str]] = {}
        for name, metric in {**(implied if ALL in asked else {}), **asked}.items():
            if name == ALL:
                continue
            if not (obstacle := self._obstacle(name, metric)):
                metrics[name] = metric
            elif name in asked:
                raise UserError(f"Cannot compute {name}. {obstacle}")
            elif metric.reads != "pixels":
                left_out.setdefault(obstacle, []).append(name)
        if not metrics:
            raise UserError(f"No metric can be computed. {next(iter(left_out))}")
        self.notes += [f"Left out {', '.join(names)}. {obstacle}" for obstacle, names in left_out.items()]
        return metrics

    def _obstacle(self, name: str, metric: Metric) -> str | None:
        generated, real, inception = self.generated, self.real, self.extractors.inception
        if metric.reads == "pixels":
            return None if generated.enlarges else "GENERATED must be a super-resolution model."
        for opened in (generated, real) if metric.reads_real else (generated,):
            stored, space = opened.stored, "inception" if metric.reads == "clean_fid" else metric.reads
            these = f"The statistics '{opened.name}'"
            remedy = f"`distgan-eval stats --metrics {name if space == 'dinov2' else ALL}`"
            if not opened.rows if space == "features" else stored and space not in stored.moments:
                lacking = "each image's features" if space == "features" else "its mean and covariance"
                return f"{these} lack what it needs: {lacking}. Use the images, or {remedy}."
            if stored and space in stored.outdated:
                return f"{these} are from another release, whose DINOv2 was not dgm-eval's. Redo them with {remedy}."
            if space == "features" and opened.rows < metric.fewest_images:
                return f"Each side needs more than {metric.fewest_images - 1} images."
        if metric.needs_classifier and inception and inception.classifier is None:
            return f"The weights '{inception.weights.path}' have no classifier. Use the official file."
        matching = self.matching
        if metric.classes and matching.doubt:
            return matching.doubt
        if metric.classes == "needed" and not matching.shared:
            if not matching.countable:
                without = real if matching.ours.countable else generated
                return f"'{without.name}' has no classes: give a folder for each class, or a model with classes."
            return (
                f"Classes match by name, but '{generated.name}' has {listed(matching.ours.names)} and "
                f"'{real.name}' has {listed(matching.theirs.names)}. Rename one side's."
            )
        if metric.classes and matching.shared == 1:
            return "No class has 2 images on each side. Raise --count."
        return None

    def _all_notes(self) -> list[str]:
        ours, theirs = self.generated.statistics, self.real.statistics
        notes = [*ours.provenance.notes, *theirs.provenance.notes]
        notes += checks.duplicate_notes(self.generated) + checks.duplicate_notes(self.real)
        if copies := int(torch.isin(ours.digests, theirs.digests).sum()):
            notes.append(f"{copies:,} of the generated images equal real ones pixel for pixel.")
        notes += self.notes + checks.idle_option_notes(*self.inputs)
        notes += checks.origin_notes(*self.inputs, self.extractors)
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
