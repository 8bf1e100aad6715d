"""The residual networks of SNGAN and BigGAN, which differ only in their settings."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.core.errors import UserError
from distgan.models.discriminator import Trunk
from distgan.models.generator import Generator
from distgan.models.layers import Conv, Embedding, Linear, Resample
from distgan.models.normalisation import BatchNorm, ConditionalBatchNorm, PlainBatchNorm, modulations
from distgan.models.stages import attended_stages, centre, doublings, first_side, stretch
from distgan.runtime.groups import BatchGroup

# BigGAN's widths by the number of doublings: G's from its first map on, D's for each block's output.
G_MULTIPLIERS = {
    3: (4, 4, 4, 4),
    4: (16, 16, 8, 4, 2),
    5: (16, 16, 8, 4, 2, 1),
    6: (16, 16, 8, 8, 4, 2, 1),
    7: (16, 16, 8, 8, 4, 2, 1, 1),
}
D_MULTIPLIERS = {
    3: (4, 4, 4, 4),
    4: (1, 2, 4, 8, 16),
    5: (1, 2, 4, 8, 16, 16),
    6: (1, 2, 4, 8, 8, 16, 16),
    7: (1, 1, 2, 4, 8, 8, 16, 16),
}


class GeneratorBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, settings: GeneratorSettings, norm: Callable[[int], BatchNorm], up: bool = True
    ) -> None:
        super().__init__()
        resample: Resample = "up" if up else None
        self.norm1 = norm(inputs)
        self.conv1 = Conv(inputs, outputs, 3, settings, resample, residual=True)
        self.norm2 = norm(outputs)
        self.conv2 = Conv(outputs, outputs, 3, settings, residual=True)
        self.shortcut = Conv(inputs, outputs, 1, settings, resample) if up or inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, code: Tensor | None, group: BatchGroup | None) -> Tensor:
        first, second = modulations((self.norm1, self.norm2), code)
        h = self.conv1(self.norm1(x, first, group).relu_())
        return self.conv2(self.norm2(h, second, group).relu_()) + self.shortcut(x)


class ToImage(nn.Module):
    def __init__(self, inputs: int, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__()
        self.norm = PlainBatchNorm(inputs, settings.output_bn_eps or settings.bn_eps)
        self.conv = Conv(inputs, spec.channels, 3, settings)

    def forward(self, x: Tensor, group: BatchGroup | None) -> Tensor:
        return self.conv(self.norm(x, None, group).relu_())


class DoublingGenerator(Generator):
    """A linear map makes a small feature map, and each stage doubles its side under conditional BN."""

    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        count = doublings(spec.size)
        multipliers = stretch(settings.multipliers or G_MULTIPLIERS[min(max(count, 3), 7)], count + 1)
        self.widths = [settings.width * multiplier for multiplier in multipliers]
        self.resolutions = [8 << index for index in range(count)]
        self.first_side = first_side(spec.size, count)
        shared = settings.embedding > 0 and self.encode.kind.conditional
        self.embedding = Embedding(self.encode.width, settings.embedding, settings, spectral=False) if shared else None
        self.embedded_width = settings.embedding if shared else self.encode.width

    def add_stages(self, settings: GeneratorSettings, seed_width: int, blocks: Iterable[Sequence[nn.Module]]) -> None:
        self.stem = Linear(seed_width, self.widths[0] * self.first_side**2, settings)
        self.stages = attended_stages(settings, blocks, self.widths[1:], self.resolutions)
        self.output = ToImage(self.widths[-1], settings, self.spec)

    def codes(self, y: Tensor, noises: Sequence[Tensor]) -> list[Tensor]:
        """What BN is conditioned on: each of the noises behind the embedded condition, or that alone."""
        embedded = y if self.embedding is None else self.embedding(y)
        return [torch.cat([embedded, z], 1) if self.encode.kind.conditional else z for z in noises] or [embedded]

    def grow(self, seed: Tensor, codes: Sequence[Tensor], group: BatchGroup | None) -> Tensor:
        x = self.stem(seed).unflatten(1, (-1, self.first_side, self.first_side))
        x = x.contiguous(memory_format=torch.channels_last)
        for stage, code in zip(self.stages, codes, strict=True):
            x = stage(x, code, group)
        return centre(self.output(x, group), self.spec.size)


class ResNetGenerator(DoublingGenerator):
    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        chunks = len(self.widths)
        self.chunk = settings.z_dim // chunks if settings.split_z else 0
        if settings.split_z and not self.chunk:
            raise UserError(f"generator.z_dim={settings.z_dim} cannot be split into {chunks} chunks. Raise it.")
        self.z_dim = self.chunk * chunks or settings.z_dim
        code_width = self.embedded_width * self.encode.kind.conditional + self.chunk or 1  # no condition is a constant

        def projection(channels: int) -> nn.Module:
            if self.embedding or self.chunk:
                return Linear(code_width, channels, settings, bias=False)
            table = Embedding(code_width, channels, settings, spectral=settings.spectral_tables)
            table.glorot_gain = float(settings.spectral_tables)  # SNGAN's tables start as plain BN
            return table

        norm = partial(ConditionalBatchNorm, eps=settings.bn_eps, projection=projection)
        blocks = ([GeneratorBlock(inputs, outputs, settings, norm)] for inputs, outputs in pairwise(self.widths))
        self.add_stages(settings, self.chunk or self.z_dim, blocks)

    def synthesise(self, z: Tensor, y: Tensor, group: BatchGroup | None) -> Tensor:
        if not self.chunk:
            return self.grow(z, self.codes(y, []) * len(self.stages), group)
        seed, *chunks = z.split(self.chunk, 1)
        return self.grow(seed, self.codes(y, chunks), group)


class DiscriminatorBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, settings: DiscriminatorSettings, down: bool, first: bool) -> None:
        super().__init__()
        resample: Resample = "down" if down else None
        wide = not settings.thin_first if first else settings.wide
        hidden = outputs if wide else inputs
        self.first = first
        self.rectified_shortcut = settings.rectified_shortcut
        self.conv1 = Conv(inputs, hidden, 3, settings, residual=True)
        self.conv2 = Conv(hidden, outputs, 3, settings, resample, residual=True)
        self.shortcut = Conv(inputs, outputs, 1, settings, resample) if down or inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        h = x if self.first else F.relu(x)
        return self.conv2(self.conv1(h).relu_()) + self.shortcut(h if self.rectified_shortcut else x)


class ResNetTrunk(Trunk):
    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, at_input: int, at_middle: int) -> None:
        super().__init__(settings, spec, at_input, at_middle)
        multipliers, pooling = self.layout(settings, spec)
        widths = [spec.channels + at_input, *(settings.width * multiplier for multiplier in multipliers)]
        middle = len(multipliers) // 2
        self.middle_width, self.width = widths[middle], widths[-1]
        self.resolutions = [4 << doublings(spec.size) >> sum(pooling[: index + 1]) for index in range(len(pooling))]
        blocks = (
            [DiscriminatorBlock(widths[at] + at_middle * (at == middle), widths[at + 1], settings, down, first=at == 0)]
            for at, down in enumerate(pooling)
        )
        self.stages = attended_stages(settings, blocks, widths[1:], self.resolutions)

    @staticmethod
    def layout(settings: DiscriminatorSettings, spec: DataSpec) -> tuple[list[int], list[bool]]:
        """Each block's multiplier, and whether it pools."""
        count = doublings(spec.size)
        multipliers = stretch((settings.multipliers or D_MULTIPLIERS[min(max(count, 3), 7)])[::-1], count + 1)[::-1]
        pools = 2 if count == 3 and not settings.pool_to_4 else count
        return multipliers, [index < pools for index in range(count + 1)]
