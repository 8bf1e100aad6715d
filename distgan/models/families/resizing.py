"""Networks that were laid out for one image size, at another: they gain or lose stages at the image's end."""

import functools
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings, NetworkSettings
from distgan.models.families import GENERATORS, TRUNKS, Trait
from distgan.models.families.resnet import D_MULTIPLIERS, G_MULTIPLIERS
from distgan.models.families.transformer.layers import ceil_div, patch_side
from distgan.models.layers import Conv, Embedding
from distgan.models.normalisation import ConditionalBatchNorm
from distgan.models.stages import doublings, stretch

Network = TypeVar("Network", bound=NetworkSettings)

ENTRY, EXIT = "entry.", "exit."


def laid_out(settings: Network, size: int) -> Network:
    """The settings with which the family builds that network for this size."""
    base, registry = settings.base_size, GENERATORS if isinstance(settings, GeneratorSettings) else TRUNKS
    has = functools.partial(registry.has, settings.architecture)
    if not base or base == size or not (has(Trait.DOUBLES) or has(Trait.TOKENS)):
        return settings
    if has(Trait.TOKENS):  # as many as before
        across = ceil_div(base, patch_side(settings, DataSpec(size=base, channels=3)))
        return settings.model_copy(update={"patch": ceil_div(size, across)})
    before, now = doublings(base), doublings(size)
    order = 1 if isinstance(settings, GeneratorSettings) else -1

    def fitted(values: Sequence[int]) -> tuple[int, ...]:
        stages = stretch(values[::order], before + 1)
        return tuple((stages + stages[-1:] * now)[: now + 1][::order])

    usual = (G_MULTIPLIERS if order == 1 else D_MULTIPLIERS)[min(max(before, 3), 7)]
    changes: dict[str, Any] = {
        "multipliers": fitted(settings.multipliers or ((1,) if has(Trait.BOTTLENECKS) else usual))
    }
    if isinstance(settings.group_width, tuple):
        changes["group_width"] = fitted(settings.group_width)
    if isinstance(settings, GeneratorSettings) and settings.split_z and settings.architecture == "resnet":
        changes["z_dim"] = settings.z_dim // (before + 1) * (now + 1)
    if isinstance(settings, DiscriminatorSettings):
        changes["pool_to_4"] = settings.pool_to_4 or before != 3
        changes["attention_stages"] = tuple(at + now - before for at in settings.attention_stages if at >= before - now)
    return settings.model_copy(update=changes)


def roles(names: Sequence[str], architecture: str) -> dict[str, str]:
    """For each name in a state dict, one that is the same at every size.

    Stages count from the small end. The layers that read and write the image belong to none.
    """
    if not GENERATORS.has(architecture, Trait.DOUBLES):
        return {name: EXIT * bool(re.match(r"outputs\.\d+\.linear\.", name)) + name for name in names}
    last = max((int(found[1]) for name in names if (found := re.search(r"stages\.(\d+)", name))), default=0)

    def role(name: str) -> str:
        if found := re.match(rf"output\.|stages\.{last}\.transition\.|(?=gain$)", name):
            return EXIT + name[found.end() :]
        if found := re.match(r"trunk\.stages\.0\.(0|transition)\.", name):
            return ENTRY + name[found.end() :]
        if found := re.match(r"trunk\.stages\.(\d+)\.(\w+)", name):
            block = int(found[2]) - 1 if architecture == "deep" and found[1] == "0" else found[2]  # behind the entry
            return f"trunk.stages.{last - int(found[1])}.{block}{name[found.end() :]}"
        return name

    return {name: role(name) for name in names}


def resampled(name: str, old: Tensor, like: Tensor, channels: int, first_width: int) -> Tensor:
    """A weight with a value for each place of a first map, a last map or a patch, for another side. Others stay."""
    # The dimension that holds the places, how many channels come before and after them, and whether they are summed.
    layouts = {
        r"stem\.(weight|bias)": (0, first_width, 1, False),
        r"(trunk\.)?basis\.weight": (-1, 1, 1, name.startswith("trunk")),
        r"outputs\.\d+\.linear\.(weight|bias)": (0, 1, channels, False),
        r"trunk\.stages\.0\.0\.linear\.weight": (1, 1, channels, True),
    }
    for pattern, (dim, before, after, summed) in layouts.items():
        if re.fullmatch(pattern, name) and before * after and old.ndim == like.ndim:
            source, target = (each.flatten(-2) if dim < 0 else each.movedim(dim, -1) for each in (old, like))
            was, side = (round((each.shape[-1] / before / after) ** 0.5) for each in (source, target))
            if source.shape[:-1] == target.shape[:-1] and source.shape[-1] == before * was**2 * after:
                maps = source.reshape(-1, was, was, after).permute(0, 3, 1, 2)
                maps = F.interpolate(maps, (side, side), mode="bilinear", antialias=True) * (was / side) ** (2 * summed)
                flat = maps.permute(0, 2, 3, 1).reshape(target.shape)
                return flat.reshape(like.shape) if dim < 0 else flat.movedim(-1, dim)
    return old


@torch.no_grad()
def start_as_identity(network: nn.Module, new: set[nn.Module]) -> None:
    """Let the new parts of BigGAN's blocks pass their input on, as R3GAN's do from the start."""
    for block in network.modules():
        shortcut = getattr(block, "shortcut", None)
        if shortcut is None or getattr(block, "first", False):  # D's first block reads the image
            continue
        if isinstance(shortcut, Conv) and shortcut in new:
            nn.init.dirac_(shortcut.weight)
        convs = [layer for layer in block.children() if isinstance(layer, Conv) and layer is not shortcut]
        if len(convs) > 1 and new.issuperset(convs):
            _silence(convs[-2], convs[-1], getattr(block, f"norm{len(convs)}", None))


def _silence(before: Conv, last: Conv, between: Any) -> None:
    """Spectral norm cannot take a weight of zeros, so one entry stays, and reads a channel that is always 0."""
    last.weight.zero_()
    if last.u is not None:
        last.weight[0, 0, 0, 0] = 1
        if len(before.weight) > 1:
            before.weight[0] = 0
            if isinstance(between, ConditionalBatchNorm):
                shift: Any = between.bias
                (shift.weight.T if isinstance(shift, Embedding) else shift.weight)[0] = 0
