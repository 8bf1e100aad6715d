"""Networks that learn in minutes: one convolution for each doubling, and small heads on pixels and frozen features."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.core.errors import UserError
from distgan.models.backbone import Backbone, as_maps, in_one_row
from distgan.models.discriminator import Head, Trunk, Verdict
from distgan.models.generator import Generator
from distgan.models.layers import Conv, Conv2d, Embedding, Linear, area_resize, project_together
from distgan.models.normalisation import ConditionalBatchNorm, Modulation
from distgan.models.stages import Stage, centre, doublings, first_side, stretch
from distgan.runtime.groups import BatchGroup
from distgan.runtime.precision import narrow, widen

SLOPE = 0.2
G_MULTIPLIERS = (8, 4, 2, 1)
JUDGED_SIDE = 8
"""Heads shrink larger maps to about this side, and give a logit for each place."""


class Doubling(nn.Module):
    def __init__(self, inputs: int, outputs: int, code_width: int, settings: GeneratorSettings, last: bool) -> None:
        super().__init__()

        def projection(channels: int) -> Linear:
            layer = Linear(code_width, channels, settings, bias=False)
            layer.deviation = 0.2 / code_width**0.5
            return layer

        self.norm = ConditionalBatchNorm(inputs, settings.bn_eps, projection)
        self.conv = Conv(inputs, outputs, 3, settings, "up", bias=last)

    def forward(self, x: Tensor, modulation: Modulation, group: BatchGroup | None) -> Tensor:
        return self.conv(F.leaky_relu_(self.norm(x, modulation, group), SLOPE))


class LightGenerator(Generator):
    """The first map comes from z alone, without a bias, so that no class can settle on one layout."""

    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        count = doublings(spec.size)
        self.widths = [settings.width * each for each in stretch(settings.multipliers or G_MULTIPLIERS, count)]
        self.first_side = first_side(spec.size, count)
        self.embedding, code_width = None, self.encode.width + self.z_dim
        if settings.embedding and self.encode.kind.conditional:
            self.embedding = Embedding(self.encode.width, settings.embedding, settings, spectral=False)
            self.embedding.deviation, code_width = 1.0, settings.embedding + self.z_dim
        self.stem = Linear(self.z_dim, self.widths[0] * self.first_side**2, settings, bias=False)
        self.stages = nn.ModuleList(
            Stage([Doubling(inputs, outputs, code_width, settings, last=index == count - 1)])
            for index, (inputs, outputs) in enumerate(pairwise([*self.widths, spec.channels]))
        )

    def synthesise(self, z: Tensor, y: Tensor, group: BatchGroup | None) -> Tensor:
        norms: list[Any] = [each for each in self.modules() if isinstance(each, ConditionalBatchNorm)]
        projections = [each for norm in norms for each in (norm.gain, norm.bias)]
        parts = project_together(projections, torch.cat([self.embedding(y) if self.embedding else y, z], 1))
        x = self.stem(z).unflatten(1, (self.first_side, self.first_side, -1)).permute(0, 3, 1, 2)
        for stage, gain, bias in zip(self.stages, parts[::2], parts[1::2], strict=True):
            x = stage(x, (1 + gain, bias), group)
        return centre(x, self.spec.size)


class Unit(nn.Module):
    """A convolution, a norm over each place's channels, and a leaky ReLU. A size of 4 halves the map."""

    def __init__(self, inputs: int, outputs: int, size: int, settings: DiscriminatorSettings, norm: bool = True):
        super().__init__()
        self.conv = Conv2d(inputs, outputs, size, 1 + (size == 4), (size - 1) // 2, settings=settings)
        self.norm = nn.LayerNorm(outputs) if norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return F.leaky_relu(narrow(x), SLOPE)


class Branches(nn.ModuleList):
    """One for the image, and one for each of the backbone's maps."""

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, frozen: list[tuple[int, ...]]) -> None:
        super().__init__()
        self.frozen_shapes, self.shapes = frozen, list[tuple[int, ...]]()
        count = max(1, _halvings(spec.size))
        widths = [spec.channels, *(max(2, 2 * settings.width >> min(left, 3)) for left in reversed(range(count)))]
        halving = [Unit(a, b, 4, settings, norm=index > 0) for index, (a, b) in enumerate(pairwise(widths))]
        self._add([*halving, Unit(widths[-1], widths[-1], 3, settings)], widths[-1], spec.size >> count)
        for channels, side, _ in frozen:
            width, count = settings.width * (2 if side <= JUDGED_SIDE // 2 else 1), _halvings(side)
            sizes = [4] * count or [3]
            units = [Unit(channels, width, 1, settings), *(Unit(width, width, size, settings) for size in sizes)]
            self._add(units, width, side >> count)

    def forward(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        maps = [images, *(as_maps(frozen, self.frozen_shapes) if frozen is not None else ())]
        return in_one_row([branch(x) for branch, x in zip(self, maps, strict=True)])

    def _add(self, units: list[Unit], width: int, side: int) -> None:
        self.append(Stage(units))
        self.shapes.append((width, side, side))


class PlaceProjection(Head):
    """The projection at each place of each branch. Logits are repeated until all branches weigh the same.

    Where the condition is a small image, each place projects the colour that lies under it.
    """

    kinds = (*Head.kinds, "image")

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: "LightTrunk") -> None:
        super().__init__(settings, spec, trunk)
        self.shapes = trunk.branches.shapes
        self.widths = [width for width, _, _ in self.shapes]
        rows = spec.channels if kind_of(spec.condition).spatial else len(spec.condition.names) or 1
        self.embedding = Embedding(rows, sum(self.widths), settings, spectral=False)
        self.embedding.deviation = 0.3
        self.realness = nn.Parameter(torch.randn(sum(self.widths)))
        self.bias = nn.Parameter(torch.zeros(len(self.shapes))) if settings.head_bias else None

    def forward(self, features: Tensor, y: Tensor) -> Verdict:
        places = [side * side for _, side, _ in self.shapes]
        parts = features.split([count * width for count, width in zip(places, self.widths, strict=True)], 1)
        logits = []
        for index, (part, direction) in enumerate(zip(parts, self._directions(y), strict=True)):
            width = direction.shape[2]
            own = (part.unflatten(1, (-1, width)) * direction).sum(2) / width**0.5
            own = own if self.bias is None else own + self.bias[index]
            logits.append(own.repeat(1, round(max(places) / places[index])))
        return Verdict(torch.cat(logits, 1))

    def _directions(self, y: Tensor) -> Sequence[Tensor]:
        """For each branch, (N, 1 or places, width)."""
        if y.ndim == 2:
            return (self.embedding(y) + self.realness)[:, None].split(self.widths, 2)
        colours = (area_resize(y, (side, side)).flatten(2).mT for _, side, _ in self.shapes)
        tables, realness = self.embedding.kernel().split(self.widths, 1), self.realness.split(self.widths)
        return [colour @ table + own for colour, table, own in zip(colours, tables, realness, strict=True)]


class LightTrunk(Trunk):
    projection = PlaceProjection

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, at_input: int, at_middle: int) -> None:
        super().__init__(settings, spec, at_input, at_middle)
        if at_input or at_middle:
            raise UserError("A `light` discriminator joins nothing to its maps. Set discriminator.architecture=resnet.")
        if settings.backbone and spec.latents:
            raise UserError("A backbone looks at pixels, and this data has latents. Set discriminator.backbone=null.")
        if settings.backbone:
            self.backbone = Backbone(settings.backbone, settings.backbone_size or backbone_side(spec.size))
        self.stages = nn.ModuleList([Branches(settings, spec, self.backbone.shapes if settings.backbone else [])])
        self.width = self.middle_width = sum(map(math.prod, self.branches.shapes))

    @property
    def branches(self) -> Branches:
        return self.stages[0]  # type: ignore[return-value]

    def pool(self, x: Tensor) -> Tensor:
        return widen(x)


def backbone_side(size: int) -> int:
    """A backbone has learned at about 224 pixels, and tells far more of a small image once that is enlarged."""
    return min(max(2 * size, 96), 256)


def _halvings(side: int) -> int:
    return max(0, round(math.log2(side / JUDGED_SIDE)))
