"""The settings that a fine-tuning run takes from the model that it starts from."""

import os
from pathlib import Path
from typing import Any

from distgan.config.loading import dotted, flatten, preset_names, read_config, setting_fields
from distgan.config.plugin_code import PLUGIN_KEYS
from distgan.config.settings import Settings
from distgan.runs.folder import RunFolder, read_object

Values = dict[str, Any]

RECIPE = (
    *("optim.", "loss.", "augment.", "burn_in."),
    *("train.d_steps", "train.g_", "train.ema_", "train.fake_", "train.reuse_fakes"),
)
G_WARMUP = 100
_SWAPPED = (*RECIPE, "train.bn_group", "generator.", "discriminator.")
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
    side = dotted({"latents": data.get("data.latents")}).get("latents.size", data.get("data.size"))
    size = _size_to_come(preset | own) or side
    usual, family = flatten(Settings()) | preset, (theirs | own).get(_FAMILY)
    is_the_presets = all(usual[key] == theirs.get(key) for key in (_FAMILY, "generator.width"))
    if _FAMILY in theirs and "discriminator.width" not in theirs and not is_the_presets:
        theirs |= _matching_discriminator(theirs, side if data.get("data.latents") else size)
    recipe = preset
    if family and (other := other_recipe(preset, str(family))):
        recipe = read_config(other).inherited
        preset = {key: value for key, value in preset.items() if not key.startswith(_SWAPPED)}
        preset |= {key: value for key, value in recipe.items() if key.startswith(_SWAPPED)}
    if family == "r3gan" and not data.get("data.latents"):
        theirs |= _scaled_penalties(recipe, size)
    if stored and not run.checkpoint_folders() and "discriminator" not in str(stored.get("networks")):
        theirs["optim.g_warmup"] = G_WARMUP
    sizes = {key: theirs.get(key) or side for key in ("generator.base_size", "discriminator.base_size")}
    return preset | theirs | sizes


def _size_to_come(values: Values) -> object:
    """Of the images to train on, if a setting or a packed set on this machine tells it."""
    manifest = read_object(Path(os.path.expanduser(str(values.get("data.path"))), "manifest.json"))
    return values.get("data.size") or dotted({"spec": manifest.get("spec")}).get("spec.size")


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


def _matching_discriminator(values: Values, side: object) -> Values:
    """The generator's mirror image."""
    shared = ("architecture", "width", "multipliers", "group_width", "depth", "patch", "base_size")
    ours = {name: values[f"generator.{name}"] for name in shared if f"generator.{name}" in values}
    mirrored = {name: value[::-1] if isinstance(value, list) else value for name, value in ours.items()}
    attends = values.get("generator.attention") or values.get("generator.attention_stages")
    return dotted(
        {"discriminator": mirrored | {"attention": [64] if attends and isinstance(side, int) and side >= 128 else []}}
    )


def _scaled_penalties(recipe: Values, side: object) -> Values:
    """R3GAN's authors took γ = 0.05 at 32 pixels, 1 and 2 at 64, and 150 at 256: about the side's fourth power."""
    factor = max(side / (recipe.get("data.size") or 32), 1) ** 4 if isinstance(side, int) else 1
    return {key: recipe[key] * factor for key in ("loss.r1", "loss.r2") if key in recipe}
