"""Fixed positions go in, z and the condition modulate each block, and each quarter of the blocks adds to the image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import GeneratorSettings
from distgan.models.families.transformer import layers
from distgan.models.families.transformer.layers import Dense, Grids, SelfAttention, SwiGLU, Table, unit_rms
from distgan.models.generator import Generator
from distgan.models.layers import Linear
from distgan.models.stages import Stage
from distgan.runtime.groups import BatchGroup
from distgan.runtime.precision import widen

MODULATION_GAIN = 0.1


def modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """GAT has no shift. With one, the parameter counts are those published for CAT-M and CAT-H."""
    return unit_rms(x) * (1 + scale) + shift


class ModulatedBlock(nn.Module):
    def __init__(self, settings: GeneratorSettings, grids: Grids) -> None:
        super().__init__()
        self.attention, self.mlp = SelfAttention(settings, grids), SwiGLU(settings)
        self.modulation = Dense(settings.width, 6 * settings.width, settings, MODULATION_GAIN)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        for branch, values in zip((self.attention, self.mlp), widen(self.modulation(style)).chunk(2, 2), strict=True):
            scale, shift, gate = values.chunk(3, 2)
            x = x + gate * branch(modulated(x, scale, shift))
        return x


class ToPatches(nn.Module):
    def __init__(self, settings: GeneratorSettings, values: int) -> None:
        super().__init__()
        self.modulation = Dense(settings.width, 2 * settings.width, settings, MODULATION_GAIN)
        self.linear = Linear(settings.width, values, settings)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        return self.linear(modulated(x, *widen(self.modulation(style)).chunk(2, 2)))


class TransformerGenerator(Generator):
    """GAT brings z to unit RMS. Here it keeps its length, so that truncating it has its usual effect."""

    bounded = False
    positions: Tensor

    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        self.side, self.patch = spec.size, layers.patch_side(settings, spec)
        self.across = layers.ceil_div(self.side, self.patch)
        embedded = (settings.embedding or settings.width) * self.encode.kind.conditional
        self.embedding = Table(spec, embedded, settings) if embedded else None
        self.mapping = layers.mapping(embedded + self.z_dim, settings.width)
        self.register_buffer("positions", layers.sine_positions(self.across, settings.width)[None], persistent=False)
        grids, depths = Grids([self.across], settings.width), layers.part_depths(settings.depth)
        self.stages = nn.ModuleList(Stage(ModulatedBlock(settings, grids) for _ in range(depth)) for depth in depths)
        self.outputs = nn.ModuleList(ToPatches(settings, self.patch**2 * spec.channels) for _ in depths)

    def synthesise(self, z: Tensor, y: Tensor, group: BatchGroup | None) -> Tensor:
        return self._running_sums(z, y)[-1]

    def drafts(self, z: Tensor, labels: Tensor, group: BatchGroup | None = None) -> Tensor:
        return torch.stack(self._running_sums(z, self.encode(labels)), 1).contiguous()

    def _running_sums(self, z: Tensor, y: Tensor) -> list[Tensor]:
        if self.embedding is not None:
            embedded = self.embedding(y)
            # The length of a row of values is part of what it says.
            z = torch.cat([unit_rms(embedded) if self.encode.kind.has_classes else embedded / layers.TABLE_STD, z], 1)
        style, x = F.silu(self.mapping(z))[:, None], self.positions
        sums: list[Tensor] = []
        for stage, output in zip(self.stages, self.outputs, strict=True):
            x = stage(x, style)
            added = self._image(output(x, style))
            sums.append(sums[-1] + added if sums else added)
        return sums

    def _image(self, patches: Tensor) -> Tensor:
        pieces = patches.unflatten(2, (self.patch, self.patch, -1)).unflatten(1, (self.across, self.across))
        return pieces.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, : self.side, : self.side].permute(0, 3, 1, 2)
