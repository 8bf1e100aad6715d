"""R3GAN (Huang et al., 2024): no normalisation at all, and blocks that start as the identity."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings, NetworkSettings
from distgan.models.discriminator import Head, Trunk, Verdict
from distgan.models.families.bottlenecks import (
    EXPANSION,
    SLOPE,
    Kernels,
    discriminator_stage,
    generator_stage,
    trunk_layout,
    widths_from_small_end,
)
from distgan.models.generator import Generator
from distgan.models.layers import Conv2d, Embedding, Linear
from distgan.models.spectral import Weighted
from distgan.models.stages import centre, doublings, first_side
from distgan.runtime.groups import BatchGroup
from distgan.runtime.precision import full_precision, narrow, widen

Layer = TypeVar("Layer", bound=Weighted)


def _with_gain(layer: Layer, gain: float = 1.0) -> Layer:
    fan_in = len(layer.weight) if isinstance(layer, Embedding) else layer.weight[0].numel()
    layer.deviation = gain / fan_in**0.5
    return layer


def _conv(
    inputs: int, outputs: int, settings: NetworkSettings, size: int = 1, groups: int = 1, bias: bool = False
) -> Conv2d:
    return _with_gain(Conv2d(inputs, outputs, size, groups=groups, bias=bias, spectral=False, settings=settings))


class Block(nn.Module):
    """`count` is the number of blocks in the whole network."""

    def __init__(self, width: int, group_width: int, count: int, settings: NetworkSettings) -> None:
        super().__init__()
        hidden, gain = EXPANSION * width, (2 / (1 + SLOPE**2)) ** 0.5 * count**-0.25
        self.expand = _with_gain(_conv(width, hidden, settings, bias=True), gain)
        self.grouped = _with_gain(_conv(hidden, hidden, settings, 3, hidden // group_width, bias=True), gain)
        self.contract = _with_gain(_conv(hidden, width, settings), 0)

    def kernels(self) -> Kernels:
        assert self.expand.bias is not None
        return Kernels(
            self.expand.kernel(), self.expand.bias, self.grouped.kernel(), self.grouped.bias, self.contract.kernel()
        )


class _Stage(nn.Module):
    """`transition` is the 1×1 to or from the image, or another width. The smallest stage stays in float32."""

    def __init__(self, blocks: Sequence[Block], transition: Conv2d | None, smallest: bool) -> None:
        super().__init__()
        self.blocks, self.transition, self.smallest = nn.ModuleList(blocks), transition, smallest

    def forward(self, x: Tensor) -> Tensor:
        blocks = [block.kernels() for block in self.blocks.children() if isinstance(block, Block)]
        transition = self.transition.kernel() if self.transition else None
        with full_precision(x) if self.smallest else nullcontext():
            return self.run(widen(x) if self.smallest else narrow(x), blocks, transition)

    def run(self, x: Tensor, blocks: list[Kernels], transition: Tensor | None) -> Tensor:
        raise NotImplementedError


class GeneratorStage(_Stage):
    def run(self, x: Tensor, blocks: list[Kernels], transition: Tensor | None) -> Tensor:
        return generator_stage(x, blocks, [None] * len(blocks), not self.smallest, transition)


class DiscriminatorStage(_Stage):
    def run(self, x: Tensor, blocks: list[Kernels], transition: Tensor | None) -> Tensor:
        return discriminator_stage(x, blocks, transition, not self.smallest)


def _blocks(width: int, group_width: int, stages: int, settings: NetworkSettings) -> list[Block]:
    return [Block(width, group_width, stages * settings.depth, settings) for _ in range(settings.depth)]


class R3GANGenerator(Generator):
    bounded = False

    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        count = doublings(spec.size) + 1
        layout, side = widths_from_small_end(settings, count), first_side(spec.size, count - 1)
        embedded = (settings.embedding or self.encode.width) * self.encode.kind.conditional
        self.embedding = None
        if embedded and settings.embedding:
            self.embedding = _with_gain(Embedding(self.encode.width, embedded, settings, spectral=False))
        self.stem = _with_gain(Linear(self.z_dim + embedded, layout[0][0], settings, bias=False, spectral=False))
        self.basis = Weighted((layout[0][0], side, side), settings, bias=False, spectral=False)
        self.basis.deviation = 1.0
        self.stages = nn.ModuleList()
        for index, (width, group_width) in enumerate(layout):
            following = layout[index + 1][0] if index + 1 < count else None
            transition = None if following == width else _conv(width, following or spec.channels, settings)
            self.stages.append(GeneratorStage(_blocks(width, group_width, count, settings), transition, not index))

    def synthesise(self, z: Tensor, y: Tensor, group: BatchGroup | None) -> Tensor:
        if self.encode.kind.conditional:
            z = torch.cat([z, self.embedding(y) if self.embedding else y], 1)
        x = (self.stem(z)[..., None, None] * self.basis.kernel()).contiguous(memory_format=torch.channels_last)
        for stage in self.stages:
            x = stage(x)
        return centre(x, self.spec.size)


class InnerProduct(Head):
    """⟨h, e_y⟩ with no unconditional term. Without a condition, h is the logit."""

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__(settings, spec, trunk)
        rows = len(spec.condition.names)
        width = trunk.width if rows else 1
        self.linear = _with_gain(Linear(trunk.width, width, settings, bias=False, spectral=False))
        self.embedding = _with_gain(Embedding(rows, width, settings, spectral=False), width**-0.5) if rows else None

    def forward(self, features: Tensor, y: Tensor) -> Verdict:
        h = self.linear(features)
        return Verdict((h * self.embedding(y) if self.embedding else h).sum(1))


class R3GANTrunk(Trunk):
    projection = InnerProduct

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, at_input: int, at_middle: int) -> None:
        super().__init__(settings, spec, at_input, at_middle)
        count = doublings(spec.size) + 1
        layout, self.middle_width = trunk_layout(settings, count, spec.channels + at_input, at_middle)
        self.stages, self.width = nn.ModuleList(), layout[-1][1]
        for index, (arriving, width, group_width) in enumerate(layout):
            transition = _conv(arriving, width, settings) if arriving else None
            blocks = _blocks(width, group_width, count, settings)
            self.stages.append(DiscriminatorStage(blocks, transition, index == count - 1))
        self.basis = _conv(self.width, self.width, settings, spec.size >> (count - 1), groups=self.width)

    def pool(self, x: Tensor) -> Tensor:
        return (x * self.basis.kernel()[:, 0]).sum((2, 3))
