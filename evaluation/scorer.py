"""One reference, and any number of generated sets scored against it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from distgan.core.errors import UserError
from distgan.core.files import check_output_file
from distgan.data.sources.items import digest
from distgan.evaluation.comparability import check_framing, check_statistics, choose_metrics
from distgan.evaluation.extractors.extraction import Needs, extract
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.fitting import Framing, size_text
from distgan.evaluation.inputs.image_sets import StoredImages
from distgan.evaluation.inputs.opening import Input, Side, framing_for
from distgan.evaluation.inputs.samples import Enlargements, Samples
from distgan.evaluation.metrics.classes import Pairing, has_classes, matching_doubt
from distgan.evaluation.metrics.measures import Comparison, duplicate_notes, overlap_notes
from distgan.evaluation.metrics.memorisation import draw_closest
from distgan.evaluation.options import DEFAULT_COUNT, Options
from distgan.evaluation.protocols import needs_real_rows, spaces_of
from distgan.evaluation.relevance import idle_option_notes, refuse_idle_options
from distgan.evaluation.statistics.cache import cached_statistics
from distgan.evaluation.statistics.summary import REVISIONS, Provenance, Statistics
from distgan.runtime.ranks import Runtime

RESULT_VERSION = 1
_PICTURES = (".png", ".jpg", ".jpeg")
_NOT_DECIDING = ("metrics", "picture", "batch_size", "workers", "cache")


class _Arrangement(NamedTuple):
    opened: Input
    generated: Side
    real: Side
    framing: Framing
    metrics: list[str]
    pairing: Pairing
    notes: list[str]


class Scorer:
    """Calls are collective, and give the same result on all ranks."""

    def __init__(self, real: Any, options: Options, runtime: Runtime) -> None:
        self.options, self.runtime = options, runtime
        self.asked = options.metric_names
        if options.picture:
            check_output_file(Path(options.picture), "--picture", _PICTURES)
        self.real = Input(real, options, runtime.device, real=True, features=needs_real_rows(self.asked))
        self.extractors = Extractors(spaces_of(self.asked), options.protocol_name, runtime.device, options.precision)
        self._wants_rows = needs_real_rows(self.asked) or "is" in self.asked
        self._references: dict[Framing, Side] = {}
        self._statistics: dict[tuple[Framing, Needs], Statistics] = {}
        if self.real.stored:
            check_statistics(self.real.stored, self.extractors)

    def check(self, generated: Any) -> None:
        """Raise what a call would, short of looking at every image."""
        self._arrange(generated)

    def __call__(self, generated: Any, picture: Path | None = None) -> dict[str, Any]:
        opened, ours, real, framing, metrics, pairing, notes = self._arrange(generated)
        picture = picture or (Path(self.options.picture) if self.options.picture else None)
        if picture and "memorisation" in metrics:
            check_output_file(picture, "--picture", _PICTURES)
        theirs = self._real_statistics(real, framing, Needs.of([name for name in metrics if name != "is"]))
        statistics = self._statistics_of(ours, Needs.of(metrics))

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
                *idle_option_notes(self.options, self.real, opened, [statistics.provenance, theirs.provenance]),
                *comparison.notes,
            ]
            method = self._method(opened, statistics.provenance, theirs.provenance, ours, real)
            return {**scores, "metrics": metrics, **method, "notes": list(dict.fromkeys(all_notes))}

        return self.runtime.on_main(conclude)

    def _arrange(self, target: Any) -> _Arrangement:
        """Open both sides, and refuse what cannot be compared."""
        opened = self.runtime.together(
            lambda: Input(target, self.options, self.runtime.device, real=False, features=self._wants_rows)
        )
        refuse_idle_options(self.options, self.real, opened)
        framing = framing_for(self.options, opened, self.real)
        if framing not in self._references:
            made = self.real.snapshot or self.real.sampler
            count = self.options.real_count or (self.options.count if made else None)
            self._references[framing] = self.real.side(framing, count)
        real = self._references[framing]
        generated = self._generated_side(opened, real, framing)
        if generated.stored:
            check_statistics(generated.stored, self.extractors)
        doubt = _class_doubt(opened, generated, real)
        if isinstance(generated.images, Samples):
            # A reference batch's images are a sample, and its labels not the set's frequencies.
            conditions = real.stored.conditions if real.stored else real.conditions
            generated.images.follow(real.provenance, conditions, doubt)
        notes = [] if self.asked == ("is",) else check_framing(generated, real, framing)
        pairing = Pairing(
            generated.provenance.condition, generated.conditions, real.provenance.condition, real.conditions, doubt
        )
        metrics, left_out = choose_metrics(self.asked, generated, real, self.extractors, pairing)
        for side in (generated, real):
            if side.stored and side.images:
                notes.append(f"FID and sFID use the statistics in '{side.name}'; the rest its {side.rows:,} images.")
            if side.stored and (precision := side.stored.provenance.precision) not in (None, self.options.precision):
                notes.append(f"The statistics '{side.name}' were computed in {precision}.")
            if side.stored and side.stored.provenance.count and "reading" in side.stored.outdated:
                notes.append(
                    f"The statistics '{side.name}' are from another release, which read colour profiles and some "
                    "kinds of TIFF differently. Compute them again if their images had those."
                )
        if self.real.snapshot:
            notes.append(f"'{real.name}' is a model, so the reference is its samples, not real images.")
        if self.extractors.inception and not self.extractors.inception.is_standard:
            notes.append("These weights are not the 2015 Inception's: the scores compare with no published ones.")
        return _Arrangement(opened, generated, real, framing, metrics, pairing, notes + left_out)

    def identity(self, generated_fingerprint: str | None) -> str:
        """Equal for two results whose common metrics are the same numbers."""
        return digest([self._way_of_scoring(), self.extractors.config_sha256, generated_fingerprint])

    def _way_of_scoring(self) -> str:
        """Equal for results whose scores can be ranked against each other."""
        options = replace(self.options, protocol=self.options.protocol_name, count=self.options.count or DEFAULT_COUNT)
        deciding = {name: value for name, value in asdict(options).items() if value and name not in _NOT_DECIDING}
        return digest([RESULT_VERSION, REVISIONS, sorted(deciding.items()), self.real.fingerprint])

    def _generated_side(self, opened: Input, real: Side, framing: Framing) -> Side:
        if not opened.snapshot or opened.snapshot.spec.condition.kind != "image":
            return opened.side(framing, self.options.count)
        if not self.real.source:
            raise UserError(f"'{opened.name}' enlarges images, so REAL must be images, not statistics or a model.")
        framing = replace(
            framing, size=framing.size or opened.snapshot.spec.size, channels=opened.snapshot.spec.channels
        )
        count = self.options.count or min(DEFAULT_COUNT, real.rows)
        originals = self.real.side(framing, count).images
        assert isinstance(originals, StoredImages)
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
            return extract(images, needs, self.extractors, self.options.batch_size, self.runtime)

        if cached and isinstance(images, StoredImages):
            fingerprint = self.runtime.on_main(lambda: self.real.fingerprint)
            found = cached_statistics(images, fingerprint, needs, self.extractors, from_images, self.runtime)
        else:
            found = from_images(needs)
        return replace(found, moments=stored.moments, provenance=stored.provenance) if stored else found

    def _method(
        self, opened: Input, ours: Provenance, theirs: Provenance, generated: Side, real: Side
    ) -> dict[str, Any]:
        shapes = ours.shape or generated.provenance.shape, theirs.shape or real.provenance.shape
        sizes = list(dict.fromkeys(_size_label(shape) for shape in shapes if shape))
        snapshot = {}
        if opened.snapshot:
            digests = {"identity": self.identity(opened.fingerprint), "method": self._way_of_scoring()}
            snapshot = {"step": opened.snapshot.step, **digests}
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
            **snapshot,
            "version": RESULT_VERSION,
        }


def _class_doubt(opened: Input, generated: Side, real: Side) -> str | None:
    ours, theirs = generated.provenance.condition, real.provenance.condition
    if not has_classes(ours) or not has_classes(theirs):
        return None
    # Class numbers in shards or arrays are indices to every tool. Those of folders are names, which other tools sort.
    imported = bool(opened.snapshot and opened.file and opened.snapshot.origin)
    if imported and theirs.kind == "class" and isinstance(real.images, StoredImages):
        in_folders = real.images.names([0])[0].startswith(f"{theirs.names[real.images.conditions[0]]}/")
        return matching_doubt(ours.names, theirs.names, in_folders)
    return matching_doubt(ours.names, theirs.names)


def _size_label(shape: tuple[int, int] | str) -> int | str:
    if isinstance(shape, str):
        return shape
    return shape[0] if shape[0] == shape[1] else size_text(shape)
