"""Before a start, the settings that cannot act on this data and these networks."""

import os
from dataclasses import replace
from typing import Any

import torch

from distgan.config.data import DataSpec
from distgan.config.loading import AUTO, Origin, read_config
from distgan.config.settings import Settings
from distgan.core.errors import VERDICT_FILE, UserError, notify
from distgan.data.loading.reader import is_compressed
from distgan.data.shards.shardset import ShardSet
from distgan.effects import idle_in_so_few_steps, idle_settings, object_to, refuse_in_latents
from distgan.models.families import GENERATORS, TRUNKS, model_spec
from distgan.models.families.resizing import laid_out
from distgan.objectives.schedules import describe_burn_in
from distgan.runs.sources import other_recipe


def review_settings(
    settings: Settings, spec: DataSpec, origin: Origin, earlier: dict[str, Any], shards: ShardSet | None = None
) -> None:
    """`earlier` is the record of the run's last start."""
    if spec.latents:
        refuse_in_latents(settings, spec.latents)
    if {"train.steps", "train.minutes"} <= origin.typed and settings.train.minutes and origin.preset != AUTO:
        raise UserError("train.steps and train.minutes both say how long to train. Give one of them.")
    idle, missed = idle_settings(settings), _missed_attention(settings, model_spec(settings, spec))
    here = idle_in_so_few_steps(settings) | idle_settings(settings, spec) | (_idle_reading(shards) if shards else {})
    here = {key: need for key, need in here.items() if key not in idle}
    if VERDICT_FILE in os.environ:  # `submit` has judged these, and knows of its scoring job
        idle = {key: need for key, need in idle.items() if not key.startswith("eval.")}
    object_to(missed | idle, settings, origin, earlier.get("settings", {}))
    # One command may serve other data and longer runs too, as a file does.
    object_to(here, settings, replace(origin, typed=frozenset()), earlier.get("settings", {}))
    for key in () if earlier else sorted(missed.keys() - origin.given):
        notify(f"warning: {key} is lost at this image size: it needs {missed[key]}.")
    if settings.train.init_from and not earlier:
        _name_other_recipe(origin.preset, settings.generator.architecture)
    if settings.burn_in.images and not origin.goes_by_time(settings):
        notify(describe_burn_in(settings))


def _name_other_recipe(preset: str | None, family: str) -> None:
    if other := other_recipe(read_config(preset).inherited if preset else {}, family):
        notify(
            f"The recipe of {preset or 'the defaults'} does not suit `{family}` networks, so the losses, optimisers, "
            f"augmentation and average are those of {other}, where you have set no others."
        )


def _idle_reading(shards: ShardSet) -> dict[str, str]:
    idle = {}
    if shards.packed:
        idle["data.skip_damaged"] = "shards from another tool"
    if not shards.remote and not any(map(is_compressed, shards.urls)):
        idle["data.cache_gb"] = "remote or compressed shards"
    return idle


def _missed_attention(settings: Settings, spec: DataSpec) -> dict[str, str]:
    missed = {}
    for section, families, joined in (("generator", GENERATORS, ()), ("discriminator", TRUNKS, (0, 0))):
        network = laid_out(getattr(settings, section), spec.size)
        if not (network.attention or network.attention_stages) or network.architecture not in families:
            continue
        with torch.device("meta"):
            sides = getattr(families[network.architecture](network, spec, *joined), "resolutions", ())
        if not set(network.attention) <= set(sides):
            missed[f"{section}.attention"] = f"resolutions that this {section} has, of {sorted(set(sides))}"
        if not set(network.attention_stages) <= set(range(len(sides))):
            missed[f"{section}.attention_stages"] = f"stages that this {section} has, from 0 to {len(sides) - 1}"
    return missed
