"""Options that would change nothing about the inputs at hand."""

from collections.abc import Mapping

from distgan.conditions import kind_of
from distgan.config.metrics import ALL, needs_of
from distgan.core.errors import UserError
from distgan.evaluation.inputs.opening import Input
from distgan.evaluation.options import Options, flag


def refuse_idle_options(options: Options, real: Input, generated: Input | None) -> None:
    """Without `generated`, the command only writes the statistics of `real`."""
    inputs = [real, generated] if generated else [real]
    files = [opened for opened in inputs if opened.is_named and opened.source and not opened.stored]
    not_files = real not in files and f"is for real images in files, and '{real.name}' is not that"
    not_scores = not generated and "is for scores, not for statistics"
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
        "model_frequencies": not_scores or (not _draws_conditions(inputs[-1]) and "is for a model with labels"),
        "cross_check": all(opened.stored for opened in inputs) and "needs images, and both sets are statistics",
        "picture": not_scores
        or (not {"memorisation", ALL} & set(options.asked) and "is for `--metrics memorisation`")
        or (any(opened.stored and not opened.source for opened in inputs) and "needs images, not statistics"),
    }
    for option, why in _given(options, idle):
        raise UserError(f"{option} {why}. Leave it out.")


def idle_option_notes(options: Options, real: Input, generated: Input) -> list[str]:
    """For options that a script may give to every call."""
    inputs, spaces = (real, generated), needs_of(options.asked)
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


def _draws_conditions(opened: Input) -> bool:
    if opened.snapshot:
        return kind_of(opened.snapshot.spec.condition).conditional and not opened.enlarges
    return bool(opened.sampler and opened.sampler.classes)


def _given(options: Options, idle: Mapping[str, object]) -> list[tuple[str, object]]:
    """The options that were given although there is a reason against them."""
    return [(flag(name), why) for name, why in idle.items() if why and getattr(options, name) != getattr(Options, name)]
