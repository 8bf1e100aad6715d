"""The settings that a fine-tuning run takes from the model that it starts from."""

from typing import Any

from distgan.config.loading import dotted, preset_names, read_config, setting_fields
from distgan.config.plugin_code import PLUGIN_KEYS
from distgan.runs.folder import RunFolder, read_object

Values = dict[str, Any]

RECIPE = (
    *("optim.", "loss.", "augment.", "burn_in."),
    *("train.d_steps", "train.g_", "train.ema_", "train.fake_"),
)
G_WARMUP = 200
_BIGGAN_KIN = ("resnet", "deep", "superres")  # one recipe trains them all
_FAMILY = "generator.architecture"


def fine_tuning_values(preset: Values, own: Values) -> Values:
    """The preset's values, under those that `train.init_from` calls for. Only the user may name plug-ins."""
    if not isinstance(model := own.get("train.init_from"), str):
        return preset
    run = RunFolder(model)
    stored = read_object([run.root, *run.snapshot_folders().values()][-1] / "config.json")
    # A run's D lies in its checkpoints, so its snapshots need not describe it.
    recorded = run.last_attempt().get("settings", {})
    theirs = {key: value for key, value in recorded.items() if key.startswith("discriminator.")}
    theirs |= dotted({name: stored.get(name) for name in ("generator", "discriminator")})
    code = {key for key in PLUGIN_KEYS if ":" in str(theirs.get(key))}
    theirs = {key: value for key, value in theirs.items() if key in setting_fields().keys() - code}

    data = dotted({"data": stored.get("data")})
    is_like = all(
        preset.get(key, setting_fields()[key].default) == theirs.get(key) for key in (_FAMILY, "generator.width")
    )
    if _FAMILY in theirs | own and (other := other_recipe(preset, str((theirs | own)[_FAMILY]))):
        swapped = (*RECIPE, "train.bn_group", "generator.", "discriminator.")
        preset = {key: value for key, value in preset.items() if not key.startswith(swapped)}
        preset |= {key: value for key, value in read_config(other).inherited.items() if key.startswith(swapped)}
    if _FAMILY in theirs and "discriminator.width" not in theirs and not is_like:
        theirs |= _matching_discriminator(theirs)
    if stored and not run.checkpoint_folders() and "discriminator" not in str(stored.get("networks")):
        theirs["optim.g_warmup"] = G_WARMUP
    side = dotted({"latents": data.get("data.latents")}).get("latents.size", data.get("data.size"))
    sizes = {key: theirs.get(key) or side for key in ("generator.base_size", "discriminator.base_size")}
    return preset | theirs | sizes


def suited_preset(family: str) -> str | None:
    """The family's preset for the smallest images; None for a plug-in."""
    if family in _BIGGAN_KIN:
        return "small-data"
    presets = {name: read_config(name).inherited for name in preset_names()}
    suited = [name for name, values in presets.items() if values.get(_FAMILY) == family]
    return min(suited, key=lambda name: presets[name].get("data.size", 0), default=None)


def other_recipe(preset: Values, family: str) -> str | None:
    """The preset whose recipe the family needs, if this one's is for other networks."""
    suited = suited_preset(family)
    return None if suited == suited_preset(preset.get(_FAMILY, "resnet")) else suited


def _matching_discriminator(values: Values) -> Values:
    """The generator's mirror image."""
    shared = ("architecture", "width", "multipliers", "group_width", "depth", "patch", "base_size")
    ours = {name: values[f"generator.{name}"] for name in shared if f"generator.{name}" in values}
    mirrored = {name: value[::-1] if isinstance(value, list) else value for name, value in ours.items()}
    attends = values.get("generator.attention") or values.get("generator.attention_stages")
    return dotted({"discriminator": mirrored | {"attention": [64] if attends else []}})
