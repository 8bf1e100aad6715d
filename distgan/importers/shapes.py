"""Reading an architecture off its tensors, and filling our network with them to the last one."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.core.errors import UserError

Weights = dict[str, Tensor]


def generator_settings(weights: Weights, stated: dict[str, Any]) -> tuple[GeneratorSettings, int, int]:
    """The settings, the image size and the number of classes, which is 0 for an unconditional generator."""
    classes, embedding = weights["embedding.weight"].shape if "embedding.weight" in weights else (0, 0)
    if "architecture" in stated:  # its reader has seen to all settings
        return GeneratorSettings(**stated), 2 << len(stated["multipliers"]), classes
    trunk, widths = _trunk_settings(weights, stated, first_width=len(weights["stem.weight"]) // 16)
    stages = len(widths) - 1
    stem_inputs = weights["stem.weight"].shape[1]
    gain = weights["blocks.0.norm1.gain.weight"]
    settings: dict[str, Any] = {"embedding": embedding, "z_dim": stem_inputs, "spectral_norm": "stem.u" in weights}
    if trunk["architecture"] == "deep":
        settings["z_dim"] -= embedding
    elif not embedding and not stated.get("split_z"):
        classes = len(gain)
        settings["spectral_tables"] = "blocks.0.norm1.gain.u" in weights
    elif gain.shape[1] > embedding:
        settings |= {"split_z": True, "z_dim": stem_inputs * (stages + 1)}
    return GeneratorSettings(**stated | trunk | settings), 4 << stages, classes


def discriminator_settings(weights: Weights, stated: dict[str, Any]) -> DiscriminatorSettings:
    if "architecture" in stated:
        return DiscriminatorSettings(**stated)
    opening = weights.get("input_conv.weight")
    trunk, _ = _trunk_settings(weights, stated, first_width=None if opening is None else len(opening))
    settings: dict[str, Any] = {"spectral_norm": "head.linear.u" in weights}
    last_convs = [tensor for key, tensor in weights.items() if key.endswith(".conv2.weight")]
    if any(tensor.shape[0] != tensor.shape[1] for tensor in last_convs):
        settings |= {"wide": False, "thin_first": True}
    if "head.projector.weight" in weights:
        settings["head_width"] = len(weights["head.projector.weight"])
    return DiscriminatorSettings(**stated | trunk | settings)


def _trunk_settings(
    weights: Weights, stated: dict[str, Any], first_width: int | None
) -> tuple[dict[str, Any], Sequence[int]]:
    deep = "blocks.0.conv4.weight" in weights
    depth, last_conv = (stated["depth"], "conv4") if deep else (1, "conv2")
    outputs: list[int] = []
    attending = []
    for block in range(len({key.split(".")[1] for key in weights if key.startswith("blocks.")})):
        if f"blocks.{block}.gate" in weights:
            attending.append(len(outputs) // depth - 1)
        else:
            outputs.append(len(weights[f"blocks.{block}.{last_conv}.weight"]))
    widths = ([first_width] if first_width else []) + outputs[depth - 1 :: depth]
    width = math.gcd(*widths, stated["width"] or 0)
    return {
        "architecture": "deep" if deep else "resnet",
        "depth": depth if deep else 2,
        "width": width,
        "multipliers": [channels // width for channels in widths],
        "attention_stages": attending,
    }, widths


def in_stages(network: nn.Module, weights: Weights) -> Weights:
    """With each of `blocks.k` at its place in the network."""
    ours = network.state_dict()
    places = [name for name, _ in network.named_modules() if name.split(".")[-3:-2] == ["stages"]]
    prefixes = {"input_conv": places.pop(0)} if "input_conv.weight" in weights else {}
    prefixes |= {f"blocks.{block}": place for block, place in enumerate(places)}
    placed = {}
    for key, tensor in weights.items():
        prefix = ".".join(key.split(".")[: 2 if key.startswith("blocks.") else 1])
        key = prefixes.get(prefix, prefix) + key.removeprefix(prefix)
        if key in ours and tensor.squeeze().shape == ours[key].squeeze().shape:
            tensor = tensor.reshape(ours[key].shape)
        placed[key] = tensor
    return placed


def fill(network: nn.Module, weights: Weights, path: Path) -> None:
    """Load the weights, unless a single tensor is missing, left over, of another shape or not finite."""
    ours, placed = network.state_dict(), in_stages(network, weights)
    for key in [*placed, *ours]:
        if key not in ours or key not in placed or placed[key].shape != ours[key].shape:
            cause = "is extra" if key not in ours else "is missing" if key not in placed else "has another shape"
            raise ValueError(f"'{key}' {cause}")
        if not placed[key].isfinite().all():
            raise UserError(f"'{path}' has values that are not finite, in '{key}'. Import an earlier checkpoint.")
    network.load_state_dict(placed)
