"""What must hold before two sides are compared, checked before the long pass."""

from collections.abc import Mapping, Sequence

import psutil

from distgan.conditions import kind_of
from distgan.config.metrics import ALL, METRICS, Metric, needs_of
from distgan.core.errors import UserError
from distgan.evaluation.downloads import how_to_get_inception
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import StoredImages
from distgan.evaluation.inputs.opening import Input
from distgan.evaluation.inputs.preprocessing import Preprocessing, size_text
from distgan.evaluation.inputs.samples import Samples
from distgan.evaluation.metrics.comparison import Comparison
from distgan.evaluation.tables import listed

BYTES_PER_ROW = 4 * 2048


def check_statistics(opened: Input, extractors: Extractors) -> None:
    if not opened.stored:
        return
    made, these, protocol = opened.stored.provenance, f"The statistics '{opened.name}'", opened.options.protocol_name
    if made.protocol not in (None, protocol):
        raise UserError(
            f"{these} are of the protocol {made.protocol}, not {protocol}. "
            f"Add --protocol {made.protocol}, or compute them again."
        )
    remedy = "Use the same weights, or compute the statistics again with `distgan-eval stats`."
    for name, ours in extractors.hashes.items():
        if (theirs := made.weights.get(name, ours)) != ours:
            raise UserError(f"{these} come from another extractor: {name} {theirs[:8]}, not {ours[:8]}. {remedy}")
    for space, moments in opened.stored.moments.items():
        if (found := len(moments.mean)) != (width := extractors.widths.get(space, found)):
            raise UserError(f"{these} come from another extractor: {found} features, not {width}. {remedy}")
    if not made.weights and extractors.inception and not extractors.inception.is_standard:
        raise UserError(
            f"'{extractors.inception.weights.path}' is another extractor than the 2015 Inception, which the "
            f"statistics '{opened.name}' are taken to come from. {how_to_get_inception()}"
        )


def check_preprocessing(generated: Input, real: Input, preprocessing: Preprocessing) -> list[str]:
    """Refuse sets that were sized or scaled differently. Returns notes on what is only doubtful."""
    ours, theirs = generated.provenance, real.provenance
    size, notes = preprocessing.size, []
    for opened in (generated, real):
        # Statistics cannot be resized. Those that come with images are of those images' size.
        shape = opened.images.usual_shape if isinstance(opened.images, StoredImages) else opened.provenance.shape
        if opened.stored and size and shape not in (None, (size, size)):
            raise UserError(
                f"The statistics '{opened.name}' are of images that are {size_text(shape)}, not {size}×{size}. "
                f"Compute them again with `distgan-eval stats --size {size}`"
                + (f", or add --size {shape[0]}." if isinstance(shape, tuple) else ".")
            )
        if opened.stored and not opened.images and opened.provenance.shape is None:
            notes.append(f"'{opened.name}' does not say what size its images had; check that it matches.")
    if ours.shape and theirs.shape and (ours.shape != theirs.shape or ours.shape == "mixed"):
        difference = (
            f"The images of '{generated.name}' are {size_text(ours.shape)}, "
            f"and those of '{real.name}' are {size_text(theirs.shape)}"
        )
        if ours.shape != theirs.shape and not preprocessing.any_size:
            limiting = [opened for opened in (generated, real) if not opened.images] or [generated, real]
            sides = [min(shape) for opened in limiting if isinstance(shape := opened.provenance.shape, tuple)]
            remedy = f"Crop and resize both with --size {min(sides)}" if sides else "Compute the statistics with --size"
            raise UserError(f"{difference}, which alone moves the scores. {remedy}, or add --any-size.")
        notes.append(f"{difference}; each went to the extractor whole. --size crops and resizes them alike.")
    model = next((opened for opened in (generated, real) if isinstance(opened.images, Samples)), None)
    for field, option in (("intensity_range", "--range"), ("bands", "--bands")):
        wanted = getattr(preprocessing, field)
        for opened in (generated, real):
            fixed = opened.stored or (isinstance(opened.images, StoredImages) and opened.images.source.spec)
            if model and fixed and wanted and (found := getattr(opened.provenance, field)) not in (None, wanted):
                raise UserError(
                    f"'{opened.name}' was made with {option} {_commas(found)}, but the model's data with "
                    f"{_commas(wanted)}. Score against the original images, or add {option} {_commas(found)}."
                )
    if {ours.grey, theirs.grey} == {True, False}:
        grey, colour = (generated, real) if ours.grey else (real, generated)
        if preprocessing.channels == 1:
            raise UserError(f"The statistics '{colour.name}' are of colour images. Compute them with --channels 1.")
        notes.append(f"'{grey.name}' looks grey and '{colour.name}' has colour. --channels 1 makes both grey.")
    return notes


def _commas(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)


def choose_metrics(asked: Mapping[str, Metric], comparison: Comparison) -> None:
    """Give the comparison its metrics, and notes on those that `all` has to leave out."""
    implied = {name: metric for name, metric in METRICS.items() if ALL in asked and (metric.in_all or name in asked)}
    left_out: dict[str, list[str]] = {}
    for name, metric in {**implied, **asked}.items():
        if name == ALL:
            continue
        if not (obstacle := _obstacle(name, metric, comparison)):
            comparison.metrics[name] = metric
        elif name in asked:
            raise UserError(f"Cannot compute {name}. {obstacle}")
        elif metric.reads != "pixels":
            left_out.setdefault(obstacle, []).append(name)
    if not comparison.metrics:
        raise UserError(f"No metric can be computed. {next(iter(left_out))}")
    inputs, metrics = (comparison.generated, comparison.real), comparison.metrics
    rows = sum(opened.rows for opened in inputs if "features" in needs_of(metrics, opened.is_real))
    size = rows * BYTES_PER_ROW * (1 + any(metric.is_users for metric in metrics.values()))
    if size > 0.8 * psutil.virtual_memory().total:
        raise UserError(
            f"These metrics keep the features of {rows:,} images, {size / 1e9:.0f} GB, which this "
            "machine cannot hold. Lower --count or --real-count; FID alone has no such limit."
        )
    comparison.notes += [f"Left out {', '.join(names)}. {obstacle}" for obstacle, names in left_out.items()]


def _obstacle(name: str, metric: Metric, comparison: Comparison) -> str | None:
    generated, real, inception = comparison.generated, comparison.real, comparison.extractors.inception
    if metric.reads == "pixels":
        return None if generated.enlarges else "GENERATED must be a super-resolution model."
    for opened in (generated, real) if metric.reads_real else (generated,):
        stored, space = opened.stored, "inception" if metric.reads == "clean_fid" else metric.reads
        remedy = f"`distgan-eval stats --metrics {name if space == 'dinov2' else ALL}`"
        if not opened.rows if space == "features" else stored and space not in stored.moments:
            lacking = "each image's features" if space == "features" else "its mean and covariance"
            return f"The statistics '{opened.name}' lack what it needs: {lacking}. Use the images, or {remedy}."
        if stored and space in stored.outdated:
            return (
                f"The statistics '{opened.name}' are from another release of distgan, whose DINOv2 features differ "
                f"from dgm-eval's. Compute them again with {remedy}."
            )
        if space == "features" and opened.rows < metric.fewest_images:
            return f"Each side needs more than {metric.fewest_images - 1} images."
    if metric.needs_classifier and inception and inception.classifier is None:
        return f"The weights '{inception.weights.path}' have no classifier. Use the official file."
    matching = comparison.matching
    if metric.classes and matching.doubt:
        return matching.doubt
    if metric.classes == "needed" and not matching.shared:
        for opened in (generated, real):
            if not kind_of(opened.provenance.condition).countable:
                return f"'{opened.name}' has no classes: give a folder for each class, or a model with classes."
        return (
            f"Classes match by name, but '{generated.name}' has {listed(generated.provenance.condition.names)} and "
            f"'{real.name}' has {listed(real.provenance.condition.names)}. Rename one side's."
        )
    if metric.classes and matching.shared == 1:
        return "No class has 2 images on each side. Raise --count."
    return None
