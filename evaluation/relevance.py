"""Options that would change nothing about the inputs at hand."""

from distgan.conditions import kind_of
from distgan.config.metrics import ALL, needs_of
from distgan.core.errors import UserError
from distgan.evaluation.inputs.opening import Input
from distgan.evaluation.options import Options

_SPELLINGS = {"intensity_range": "--range"}


def refuse_idle_options(options: Options, real: Input, generated: Input | None) -> None:
    """Without `generated`, the command only writes the statistics of `real`."""
    inputs = [real, generated] if generated else [real]
    if not _is_read_from_files(real):
        # Two of these also settle which of the generated images' folders are splits.
        files = generated.source if generated and _is_read_from_files(generated) else None
        used = {"split": files and files.split, "condition": files and options.condition == "class"}
        names = [name for name in ("labels", "columns", "condition", "split") if not used.get(name)]
        _refuse(options, names, f"is for real images in files, and '{real.name}' is not that")
    if not any(map(_is_read_from_files, inputs)):
        _refuse(options, ["encoding"], "is for label tables and file names, and none are read")
    if not real.source:
        _refuse(options, ["real_range"], f"is for real images, and '{real.name}' is not that")
    if not any(opened.is_model for opened in inputs):
        _refuse(options, ["truncation"], f"applies to a model's noise, and '{inputs[-1].name}' is no model")
    if generated is None:
        _refuse(options, ["real_count", "model_frequencies", "picture"], "is for scores, not for statistics")
        return
    if not _draws_conditions(generated):
        _refuse(options, ["model_frequencies"], f"is for a model with labels, and '{generated.name}' is none")
    if not {"memorisation", ALL} & set(options.asked_metrics()):
        _refuse(options, ["picture"], "is for `--metrics memorisation`")
    if any(opened.stored and not opened.source for opened in inputs):
        _refuse(options, ["picture"], "needs the images of both sides, not statistics")
    if real.stored and generated.stored:
        _refuse(options, ["cross_check"], "needs images, and both sets are statistics")


def idle_option_notes(options: Options, real: Input, generated: Input) -> list[str]:
    """For options that a script may give to every call."""
    inputs, spaces = (real, generated), needs_of(options.asked_metrics())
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
    return [
        f"{_spelt(name)} changes nothing here: {why}." for name, why in idle.items() if why and _given(options, name)
    ]


def _is_read_from_files(opened: Input) -> bool:
    return opened.is_named and opened.source is not None and opened.stored is None


def _draws_conditions(opened: Input) -> bool:
    if opened.snapshot:
        return kind_of(opened.snapshot.spec.condition).conditional and not opened.enlarges
    return bool(opened.sampler and opened.sampler.classes)


def _refuse(options: Options, names: list[str], reason: str) -> None:
    for name in names:
        if _given(options, name):
            raise UserError(f"{_spelt(name)} {reason}. Leave it out.")


def _given(options: Options, name: str) -> bool:
    return getattr(options, name) != Options.__dataclass_fields__[name].default


def _spelt(name: str) -> str:
    return _SPELLINGS.get(name, "--" + name.replace("_", "-"))
