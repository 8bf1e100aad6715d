"""One reference, and any number of generated sets scored against it."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from distgan.data.items import digest
from distgan.errors import UserError
from distgan.evaluation.cache import cached_statistics
from distgan.evaluation.classes import Pairing
from distgan.evaluation.comparability import check_framing, check_statistics, choose_metrics
from distgan.evaluation.extraction import Needs, extract
from distgan.evaluation.extractors import Extractors
from distgan.evaluation.image_sets import Framing, ImageSet, StoredImages, size_text
from distgan.evaluation.measures import Comparison, duplicate_notes, overlap_notes
from distgan.evaluation.memorisation import draw_closest
from distgan.evaluation.options import DEFAULT_COUNT, Options
from distgan.evaluation.protocols import ALL, METRICS, spaces_of
from distgan.evaluation.samples import Enlargements, Samples
from distgan.evaluation.sides import Input, Side, framing_for
from distgan.evaluation.statistics import Provenance, Statistics, array_names, write_statistics
from distgan.runtime.ranks import Runtime, start_runtime

RESULT_VERSION = 1


class Scorer:
    """Calls are collective, and give the same result on all ranks."""

    def __init__(self, real: Any, options: Options, runtime: Runtime) -> None:
        self.options, self.runtime = options, runtime
        self.asked = options.metric_names
        rows = [name for name in self.asked if name == ALL or METRICS[name].rows]
        self.real = Input(real, options, runtime.device, real=True, features=bool(set(rows) - {"is"}))
        self.extractors = Extractors(spaces_of(self.asked), options.protocol_name, runtime.device, options.precision)
        self._wants_rows = bool(rows)
        self._reference: tuple[Framing, Side] | None = None
        self._statistics: dict[tuple[Framing, Needs], Statistics] = {}
        if self.real.stored:
            check_statistics(self.real.stored, self.extractors)

    def __call__(self, generated: Any, picture: Path | None = None) -> dict[str, Any]:
        opened = Input(generated, self.options, self.runtime.device, real=False, features=self._wants_rows)
        framing = framing_for(self.options, opened, self.real)
        real = self.reference(framing)
        ours = self._generated_side(opened, real, framing)
        metrics, pairing, notes = self.plan(ours, real, framing)

        theirs = self._real_statistics(real, framing, _needs([name for name in metrics if name != "is"]))
        statistics = self._statistics_of(ours, _needs(metrics))
        picture = picture or (Path(self.options.picture) if self.options.picture else None)

        def conclude() -> dict[str, Any]:
            comparison = Comparison(statistics, theirs, pairing, self.extractors)
            scores = comparison.measure(metrics)
            if "memorisation" in metrics and ours.images and real.images:
                scores["closest"] = draw_closest(comparison.search, ours.images, real.images, picture)
                if picture:
                    comparison.notes.append(f"The samples nearest to real images are drawn in '{picture}'.")
            all_notes = [
                *statistics.provenance.notes,
                *theirs.provenance.notes,
                *duplicate_notes(statistics, ours.images),
                *duplicate_notes(theirs, real.images),
                *overlap_notes(statistics, theirs),
                *notes,
                *comparison.notes,
            ]
            method = self._method(opened, statistics.provenance, theirs.provenance, ours, real)
            return {**scores, "metrics": metrics, **method, "notes": list(dict.fromkeys(all_notes))}

        return self.runtime.on_main(conclude)

    def reference(self, framing: Framing) -> Side:
        if self._reference is None or self._reference[0] != framing:
            made = self.real.snapshot or self.real.sampler
            count = self.options.real_count or (self.options.count if made else None)
            self._reference = framing, self.real.side(framing, count)
        return self._reference[1]

    def plan(self, generated: Side, real: Side, framing: Framing) -> tuple[list[str], Pairing, list[str]]:
        """Refuse what cannot be compared. Returns the metrics, the classes and notes."""
        if generated.stored:
            check_statistics(generated.stored, self.extractors)
        if isinstance(generated.images, Samples):
            # A reference batch's images are a sample, and its labels not the set's frequencies.
            generated.images.follow(real.provenance, real.stored.conditions if real.stored else real.conditions)
        notes = [] if self.asked == ("is",) else check_framing(generated, real, framing)
        pairing = Pairing(
            generated.provenance.condition, generated.conditions, real.provenance.condition, real.conditions
        )
        metrics, left_out = choose_metrics(self.asked, generated, real, self.extractors, pairing)
        for side in (generated, real):
            if side.stored and side.images:
                notes.append(f"FID and sFID use the statistics in '{side.name}'; the rest its {side.rows:,} images.")
            if side.stored and (precision := side.stored.provenance.precision) not in (None, self.options.precision):
                notes.append(f"The statistics '{side.name}' were computed in {precision}.")
        if self.extractors.inception and not self.extractors.inception.is_standard:
            notes.append("These weights are not the 2015 Inception's: the scores compare with no published ones.")
        return metrics, pairing, notes + left_out

    def identity(self, generated_fingerprint: str | None) -> str:
        """Equal for two results whose common metrics are the same numbers."""
        options = asdict(self.options) | {
            "protocol": self.options.protocol_name,
            "count": self.options.count or DEFAULT_COUNT,
        }
        deciding = [
            value for name, value in options.items() if name not in ("metrics", "picture", "batch_size", "cache")
        ]
        return digest([RESULT_VERSION, *deciding, self.real.fingerprint, generated_fingerprint])

    def _generated_side(self, opened: Input, real: Side, framing: Framing) -> Side:
        if not opened.snapshot or opened.snapshot.spec.condition.kind != "image":
            if self.options.truncation and not (opened.snapshot or opened.sampler or isinstance(real.images, Samples)):
                raise UserError(f"--truncation applies to a model's noise, and '{opened.name}' is no model.")
            return opened.side(framing, self.options.count)
        if not self.real.source:
            raise UserError(f"'{opened.name}' enlarges images, so REAL must be images, not statistics or a model.")
        framing = replace(
            framing, size=framing.size or opened.snapshot.spec.size, channels=opened.snapshot.spec.channels
        )
        count = self.options.count or min(DEFAULT_COUNT, real.rows)
        originals = StoredImages(real.name, self.real.source, framing, count, self.options.seed)
        return Side(opened.name, Enlargements(opened.name, opened.snapshot, originals, self.options))

    def _real_statistics(self, real: Side, framing: Framing, needs: Needs) -> Statistics:
        if (framing, needs) not in self._statistics:
            self._statistics = {(framing, needs): self._statistics_of(real, needs, cached=self.options.cache)}
        return self._statistics[framing, needs]

    def _statistics_of(self, side: Side, needs: Needs, cached: bool = False) -> Statistics:
        images, stored = side.images, side.stored
        if stored:
            needs = Needs(features=needs.features)
        if images is None or not (needs or isinstance(images, Enlargements)):
            return stored or Statistics(side.name, side.provenance)

        def from_images(needs: Needs) -> Statistics:
            return _extract(images, needs, self.extractors, self.options, self.runtime)

        if cached and isinstance(images, StoredImages):
            fingerprint = self.runtime.on_main(images.source.fingerprint)
            found = cached_statistics(images, fingerprint, needs, self.extractors, from_images, self.runtime)
        else:
            found = from_images(needs)
        return replace(found, moments=stored.moments, provenance=stored.provenance) if stored else found

    def _method(
        self, opened: Input, ours: Provenance, theirs: Provenance, generated: Side, real: Side
    ) -> dict[str, Any]:
        shapes = dict.fromkeys(side.provenance.shape for side in (generated, real) if side.provenance.shape)
        sizes = [
            shape[0] if shape[0] == shape[1] else size_text(shape).removeprefix("of ") for shape in shapes if shape
        ]
        return {
            "protocol": self.options.protocol_name,
            "weights_sha256": self.extractors.hashes,
            "generated": generated.name,
            "reference": real.name,
            "reference_fingerprint": self.real.fingerprint,
            "count": ours.count,
            "real_count": theirs.count,
            "size": sizes[0] if len(sizes) == 1 else " against ".join(map(str, sizes)) or None,
            "seed": self.options.seed,
            "truncation": self.options.truncation,
            "arithmetic": self.options.precision,
            "device": self.runtime.device.type,
            **(
                {"step": opened.snapshot.step, "identity": self.identity(opened.fingerprint)} if opened.snapshot else {}
            ),
            "version": RESULT_VERSION,
        }


def store_statistics(source: Any, out: Path, options: Options, runtime: Runtime) -> Provenance:
    if out.exists() and "distgan" not in array_names(out):
        raise UserError(f"'{out}' exists and is no statistics file of distgan's. Name a new file, such as real.npz.")
    metrics = [name for name in options.metric_names if name != ALL]
    if ALL in options.metric_names:
        metrics += ["fid", "sfid", "kid"]
    needs = _needs(metrics if spaces_of(metrics) == {"dinov2"} else [*metrics, "fid"])
    opened = Input(source, options, runtime.device, real=True, features=False)
    images = opened.side(framing_for(options, opened), options.count).images
    if images is None or opened.stored:
        raise UserError(f"'{opened.name}' holds statistics already. Name images or a model.")
    extractors = Extractors(needs.spaces, options.protocol_name, runtime.device, options.precision)
    statistics = _extract(images, needs, extractors, options, runtime)

    def store() -> Provenance:
        statistics.provenance = statistics.provenance.model_copy(update={"fingerprint": opened.fingerprint})
        write_statistics(statistics, out)
        notes = (*statistics.provenance.notes, *duplicate_notes(statistics, images))
        return statistics.provenance.model_copy(update={"notes": notes})

    return runtime.on_main(store)


def choose_runtime(device: str | torch.device | None, join_ranks: bool = True) -> Runtime:
    if join_ranks and (device is None or "WORLD_SIZE" in os.environ):
        if str(device) == "cpu":
            os.environ["ACCELERATE_USE_CPU"] = "true"
        return start_runtime()
    try:
        chosen = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        return Runtime(torch.empty(0, device=chosen).device)
    except (RuntimeError, AssertionError):  # a build without CUDA asserts
        raise UserError(f"There is no device '{device}' here. Use cpu, cuda, cuda:N or mps.") from None


def _needs(metrics: list[str]) -> Needs:
    rows = [name for name in metrics if METRICS[name].rows]
    return Needs(spaces_of(set(metrics) - set(rows)), bool(rows))


def _extract(images: ImageSet, needs: Needs, extractors: Extractors, options: Options, runtime: Runtime) -> Statistics:
    # A CPU is fastest on a batch whose maps stay in its cache.
    usual = max(4, torch.get_num_threads()) if runtime.device.type == "cpu" else 128
    return extract(images, needs, extractors, options.batch_size or usual, runtime)
