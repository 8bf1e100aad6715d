"""What must hold before two sides are compared, checked before the long pass."""

from collections.abc import Sequence

import psutil

from distgan.core.errors import UserError
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.extractors.weights import how_to_get_inception
from distgan.evaluation.inputs.fitting import Framing, size_text
from distgan.evaluation.inputs.image_sets import StoredImages
from distgan.evaluation.inputs.opening import Side
from distgan.evaluation.inputs.samples import Enlargements, Samples
from distgan.evaluation.metrics.classes import Pairing, has_classes
from distgan.evaluation.metrics.neighbours import NEIGHBOURS
from distgan.evaluation.protocols import ALL, BY_CLASS, METRICS, PAIRED, needs_real_rows
from distgan.evaluation.statistics.summary import Statistics

BYTES_PER_ROW = 4 * 2048
_BY_NEIGHBOURS = ("precision", "recall", "density", "coverage", "agreement", "memorisation")


def check_statistics(stored: Statistics, extractors: Extractors) -> None:
    made = stored.provenance
    if made.protocol != extractors.protocol:
        raise UserError(
            f"The statistics '{stored.name}' are of the protocol {made.protocol}, not {extractors.protocol}. "
            f"Add --protocol {made.protocol}, or compute them again."
        )
    for name, ours in extractors.hashes.items():
        if (theirs := made.weights.get(name, ours)) != ours:
            raise UserError(
                f"The statistics '{stored.name}' come from another extractor: {name} weights {theirs[:8]}, not "
                f"{ours[:8]}. Use the same weights, or compute the statistics again."
            )
    for space, moments in stored.moments.items():
        if len(moments.mean) != (width := extractors.widths.get(space, len(moments.mean))):
            raise UserError(
                f"The statistics '{stored.name}' come from another extractor: they have {len(moments.mean)} "
                f"features, not {width}. Compute them again with `distgan-eval stats`."
            )
    if not made.weights and extractors.inception and not extractors.inception.is_standard:
        raise UserError(
            f"'{extractors.inception.weights.path}' is another extractor than the 2015 Inception, which the "
            f"statistics '{stored.name}' are taken to come from. {how_to_get_inception()}"
        )


def check_framing(generated: Side, real: Side, framing: Framing) -> list[str]:
    """Refuse sets that were sized or scaled differently. Returns notes on what is only doubtful."""
    ours, theirs = generated.provenance, real.provenance
    notes = []
    for side in (generated, real):
        if side.stored and framing.size and (shape := _stored_shape(side)) not in (None, (framing.size,) * 2):
            raise UserError(
                f"The statistics '{side.name}' are of images {_of_size(shape)}, not {framing.size}×{framing.size}. "
                f"Compute them again with `distgan-eval stats --size {framing.size}`"
                + (f", or add --size {shape[0]}." if isinstance(shape, tuple) else ".")
            )
        if side.stored and not side.images and side.provenance.shape is None:
            notes.append(f"'{side.name}' does not say what size its images had; check that it matches.")
    if ours.shape and theirs.shape and (ours.shape != theirs.shape or ours.shape == "mixed"):
        difference = (
            f"The images of '{generated.name}' are {size_text(ours.shape)}, "
            f"and those of '{real.name}' are {size_text(theirs.shape)}"
        )
        if ours.shape != theirs.shape and not framing.any_size:
            shapes = [side.provenance.shape for side in (generated, real) if not side.images] or [
                ours.shape,
                theirs.shape,
            ]
            sides = [min(shape) for shape in shapes if isinstance(shape, tuple)]
            remedy = f"Crop and resize both with --size {min(sides)}" if sides else "Compute the statistics with --size"
            raise UserError(f"{difference}, which alone moves the scores. {remedy}, or add --any-size.")
        notes.append(f"{difference}; each went to the extractor whole. --size crops and resizes them alike.")
    model = next((side for side in (generated, real) if isinstance(side.images, Samples)), None)
    for field, option in (("intensity_range", "--range"), ("bands", "--bands")):
        wanted = getattr(framing, field)
        for side in (generated, real):
            fixed = side.stored or (isinstance(side.images, StoredImages) and side.images.source.spec)
            if model and fixed and wanted and (found := getattr(side.provenance, field)) not in (None, wanted):
                raise UserError(
                    f"'{side.name}' was made with {option} {_commas(found)}, but the model's data with "
                    f"{_commas(wanted)}. Score against the original images, or add {option} {_commas(found)}."
                )
    if {ours.grey, theirs.grey} == {True, False}:
        grey, colour = (generated, real) if ours.grey else (real, generated)
        if framing.channels == 1:
            raise UserError(f"The statistics '{colour.name}' are of colour images. Compute them with --channels 1.")
        notes.append(f"'{grey.name}' looks grey and '{colour.name}' has colour. --channels 1 makes both grey.")
    return notes


def _stored_shape(side: Side) -> tuple[int, int] | str | None:
    """Statistics cannot be resized. Those that come with images are of those images' size."""
    if isinstance(side.images, StoredImages):
        return side.images.usual_shape
    return side.provenance.shape


def _commas(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)


def _of_size(shape: object) -> str:
    return f"of {size_text(shape)}" if isinstance(shape, tuple) else size_text(shape)


def choose_metrics(
    asked: Sequence[str], generated: Side, real: Side, extractors: Extractors, pairing: Pairing
) -> tuple[list[str], list[str]]:
    """The metrics to compute, and notes on those that `all` has to leave out."""
    candidates = [name for name in asked if name != ALL]
    if ALL in asked:
        candidates = [name for name in METRICS if name != "fd_dinov2" or name in asked]
    metrics: list[str] = []
    left_out: dict[str, list[str]] = {}
    for name in candidates:
        obstacle = _obstacle(name, generated, real, extractors, pairing)
        if obstacle is None:
            metrics.append(name)
        elif name in asked:
            raise UserError(f"Cannot compute {name}. {obstacle}")
        elif name not in PAIRED:
            left_out.setdefault(obstacle, []).append(name)
    if not metrics:
        raise UserError(f"No metric can be computed. {next(iter(left_out))}")
    rows = generated.rows + real.rows * needs_real_rows(metrics)
    if any(METRICS[name].rows for name in metrics) and rows * BYTES_PER_ROW > 0.8 * psutil.virtual_memory().total:
        raise UserError(
            f"These metrics keep the features of {rows:,} images, {rows * BYTES_PER_ROW / 1e9:.0f} GB, which this "
            "machine cannot hold. Lower --count or --real-count; FID alone has no such limit."
        )
    return metrics, [f"Left out {', '.join(names)}. {obstacle}" for obstacle, names in left_out.items()]


def _obstacle(name: str, generated: Side, real: Side, extractors: Extractors, pairing: Pairing) -> str | None:
    metric = METRICS[name]
    if name in PAIRED:
        return None if isinstance(generated.images, Enlargements) else "GENERATED must be a super-resolution model."
    for side in (generated,) if name == "is" else (generated, real):
        if not side.rows if metric.rows else side.stored and metric.space not in side.stored.moments:
            return (
                f"The statistics '{side.name}' lack what it needs. Use the images, or write statistics with "
                f"`distgan-eval stats --metrics {ALL if metric.space != 'dinov2' else name}`."
            )
        if name == "fd_dinov2" and side.stored and "dinov2" in side.stored.outdated:
            return (
                f"The statistics '{side.name}' are from another release of distgan, whose DINOv2 features differ from "
                "dgm-eval's. Compute them again with `distgan-eval stats --metrics fd_dinov2`."
            )
    if name == "is" and extractors.inception and extractors.inception.classifier is None:
        return f"The weights '{extractors.inception.weights.path}' have no classifier. Use the official file."
    if name in _BY_NEIGHBOURS and min(generated.rows, real.rows) <= NEIGHBOURS:
        return f"Each side needs more than {NEIGHBOURS} images."
    if pairing.doubt and (name in BY_CLASS or name == "diversity"):
        return pairing.doubt
    if name in BY_CLASS:
        for side in (generated, real):
            if not has_classes(side.provenance.condition):
                return f"'{side.name}' has no classes: give a folder for each class, or a model with classes."
        if not pairing.shared:
            return pairing.difference(generated.name, real.name)
    if (name in BY_CLASS or (name == "diversity" and pairing.shared)) and not pairing.measurable:
        return "No class has 2 images on each side. Raise --count."
    return None
