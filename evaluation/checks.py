"""Refusals and notes: options that change nothing, and sets that do not fit each other."""

from collections.abc import Mapping, Sequence

import numpy as np

from distgan.config.metrics import ALL, needs_of
from distgan.core.errors import UserError
from distgan.evaluation.downloads import GET_INCEPTION
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import StoredImages
from distgan.evaluation.inputs.opening import Input
from distgan.evaluation.inputs.preprocessing import Preprocessing, size_text
from distgan.evaluation.options import Options, flag


def refuse_idle_options(real: Input, generated: Input | None = None) -> None:
    """Without `generated`, the command only writes the statistics of `real`."""
    options, inputs = real.options, [real, generated] if generated else [real]
    files = [opened for opened in inputs if opened.is_named and opened.source and not opened.stored]
    not_files = real not in files and f"is for real images in files, and '{real.name}' is not that"
    not_scores = not generated and "is for scores, not for statistics"
    spec, sampler = inputs[-1].spec, inputs[-1].sampler
    labelled = spec.condition.names if spec else sampler and sampler.classes
    idle = {
        "labels": not_files,
        "columns": not_files,
        # These two also settle which of the generated images' folders are splits.
        "condition": not (files and options.condition == "class") and not_files,
        "split": not any(opened.source and opened.source.split for opened in files) and not_files,
        "encoding": not files and "is for label tables and file names, and none are read",
        "real_range": not real.source and f"is for real images, and '{real.name}' is not that",
        "truncation": not any(opened.is_model for opened in inputs)
        and f"is for noise, and '{inputs[-1].name}' is no model",
        "real_count": not_scores,
        "model_frequencies": not_scores or (not labelled and "is for a model with labels"),
        "cross_check": all(opened.stored for opened in inputs) and "needs images, and both sets are statistics",
        "picture": not_scores
        or (not {"memorisation", ALL} & set(options.asked) and "is for `--metrics memorisation`")
        or (any(opened.stored and not opened.source for opened in inputs) and "needs images, not statistics"),
    }
    for option, why in _given(options, idle):
        raise UserError(f"{option} {why}. Leave it out.")


def idle_option_notes(generated: Input, real: Input) -> list[str]:
    """For options that a script may give to every call."""
    options, inputs, spaces = real.options, (real, generated), needs_of(real.options.asked)
    sets = [opened.statistics.provenance for opened in inputs]
    has_model = any(opened.is_model for opened in inputs)
    ranged, shapes = any(found.intensity_range for found in sets), {found.shape for found in sets}
    idle = {
        "seed": not (has_model or options.count or options.real_count) and "nothing is drawn at random",
        "protocol": not spaces - {"dinov2"} and "these metrics do not use Inception",
        "precision": not spaces and "these metrics use no extractor",
        "any_size": len(shapes) == 1 and "mixed" not in shapes and "the images have one size",
        "intensity_range": not (ranged or generated.sampler or real.sampler) and "the images have 8 bits",
        "real_range": not ranged and "the images have 8 bits",
        "bands": not any(found.bands for found in sets) and "no side has bands to choose from",
        "workers": not any(opened.source for opened in inputs) and "no stored images are read",
    }
    return [f"{option} changes nothing here: {why}." for option, why in _given(options, idle)]


def _given(options: Options, idle: Mapping[str, object]) -> list[tuple[str, object]]:
    """The options that were given although there is a reason against them."""
    return [(flag(name), why) for name, why in idle.items() if why and getattr(options, name) != getattr(Options, name)]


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
            f"statistics '{opened.name}' are taken to come from. {GET_INCEPTION}"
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
    model = any(opened.is_model and not opened.enlarges for opened in (generated, real))
    for field in ("intensity_range", "bands"):
        wanted, option = getattr(preprocessing, field), flag(field)
        for opened in (generated, real):
            fixed = opened.stored or (opened.source and opened.source.spec)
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


def teachers_among_judges(generated: Input, extractors: Extractors) -> dict[str, str]:
    teachers = generated.snapshot.teachers if generated.snapshot else {}
    return {teacher: judge for teacher, judge in teachers.items() if judge in extractors.hashes}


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
    for teacher, judge in teachers_among_judges(generated, extractors).items():
        flattered, other = ("FD-DINOv2", "fid") if judge == "dinov2" else ("Inception's scores", "fd_dinov2")
        notes.append(f"The model learned from {teacher}, which can flatter {flattered}. Judge it by {other} too.")
    if real.snapshot:
        notes.append(f"'{real.name}' is a model, so the reference is its samples, not real images.")
    if extractors.inception and not extractors.inception.is_standard:
        notes.append("These weights are not the 2015 Inception's: the scores compare with no published ones.")
    return notes


def duplicate_notes(opened: Input) -> list[str]:
    _, firsts, groups = np.unique(opened.statistics.digests.numpy(), return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[groups] != np.arange(len(groups)))
    if not len(repeats):
        return []
    pairs = [(int(row), int(firsts[groups[row]])) for row in repeats[:3]]
    names = opened.images.names([row for pair in pairs for row in pair]) if opened.images else {}
    examples = ", ".join(f"'{names[row]}' equals '{names[first]}'" for row, first in pairs if names)
    counted = f"'{opened.name}' has {len(repeats):,} duplicate(s) among its {len(groups):,} images, all counted"
    return [f"{counted}: {examples}." if examples else f"{counted}."]
