"""The networks as they were trained: D, and the raw generator that goes with it."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distgan.config.loading import flatten, validate
from distgan.config.plugin_code import plugin_names
from distgan.config.plugins import require_trusted
from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.models.build import build_discriminator
from distgan.runs.folder import RunFolder
from distgan.snapshots.snapshot import StoredSnapshot, fill, open_snapshot
from distgan.training.outputs.checkpoint import find_damage, part_of, read_attempt, read_tensors

Weights = dict[str, Tensor]


def stored_weights(model: str | PathLike[str], snapshot: StoredSnapshot) -> tuple[Weights, Weights | None]:
    """Of G and of D. A run has both in its checkpoints."""
    if checkpoint := _newest_checkpoint(model):
        return _networks_in(checkpoint)
    return snapshot.weights("raw_generator") or snapshot.weights("generator") or {}, snapshot.weights("discriminator")


def stored_discriminator(model: str | PathLike[str], own: dict[str, Any]) -> nn.Module:
    """`own` names the modules that the user has passed to be filled."""
    snapshot, code = open_snapshot(model), {}
    if checkpoint := _newest_checkpoint(model):
        attempt, weights = read_attempt(checkpoint), _networks_in(checkpoint)[1]
        values, code = attempt["settings"], attempt.get("code", {})
    elif snapshot.config.discriminator and (weights := snapshot.weights("discriminator") or {}):
        values = flatten(Settings(discriminator=snapshot.config.discriminator))
    else:
        raise UserError(f"'{model}' holds no discriminator. Name its run, or train with snapshot.trainable=true.")
    values = {key: value for key, value in values.items() if key.startswith("discriminator.")}
    for key, name in plugin_names(validate(values)).items():
        setting, _, place = key.partition(".others.")
        if place and "discriminator.others" not in own:
            values["discriminator.others"][int(place)] = require_trusted(name, code.get(key))
        elif not place and setting not in own:
            values[key] = require_trusted(name, code.get(key))
    with torch.random.fork_rng(devices=[]):
        network = build_discriminator(validate(values | own).discriminator, snapshot.config.data, False, copy=not own)
    fill(network, weights, model)
    return network.eval() if own else network.eval().requires_grad_(False)


def _newest_checkpoint(model: str | PathLike[str]) -> Path | None:
    return next(
        (each for each in reversed(RunFolder(Path(model)).checkpoint_folders().values()) if not find_damage(each)), None
    )


def _networks_in(checkpoint: Path) -> tuple[Weights, Weights]:
    state = read_tensors(checkpoint)
    return part_of(state, "generator"), part_of(state, "discriminator")
