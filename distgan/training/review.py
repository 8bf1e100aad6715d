"""Before a start, the settings that cannot act on this data and these networks."""

import os
from typing import Any

import torch

from distgan.config.data import DataSpec
from distgan.config.effects import idle_settings, object_to
from distgan.config.resuming import Origin
from distgan.config.settings import Settings
from distgan.errors import notify
from distgan.models.build import GENERATORS, TRUNKS, model_spec
from distgan.training.verdicts import VERDICT_FILE


def review_settings(settings: Settings, spec: DataSpec, origin: Origin | None, earlier: dict[str, Any]) -> None:
    """`earlier` is the record of the run's last start."""
    if origin is None:
        return
    idle, missed = idle_settings(settings, spec), _missed_attention(settings, model_spec(settings, spec))
    if VERDICT_FILE in os.environ:  # `submit` has judged these, and knows of its scoring job
        idle = {key: need for key, need in idle.items() if not key.startswith("eval.")}
    object_to(missed | idle, settings, origin, earlier.get("settings", {}))
    for key in () if earlier else sorted(missed.keys() - origin.given):
        notify(f"warning: the preset's {key} is lost at this image size: it needs {missed[key]}.")


def _missed_attention(settings: Settings, spec: DataSpec) -> dict[str, str]:
    missed = {}
    for section, families, joined in (("generator", GENERATORS, ()), ("discriminator", TRUNKS, (0, 0))):
        network = getattr(settings, section)
        if not (network.attention or network.attention_stages) or network.architecture not in families:
            continue
        with torch.device("meta"):
            sides = getattr(families[network.architecture](network, spec, *joined), "resolutions", ())
        if not set(network.attention) <= set(sides):
            missed[f"{section}.attention"] = f"resolutions that this {section} has, of {sorted(set(sides))}"
        if not set(network.attention_stages) <= set(range(len(sides))):
            missed[f"{section}.attention_stages"] = f"stages that this {section} has, from 0 to {len(sides) - 1}"
    return missed
