"""The residual networks of SNGAN and BigGAN, which differ only in their settings."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.core.errors import UserError
from distgan.models.discriminator import Trunk
from distgan.models.generator import Generator
from distgan.models.layers import Attention, Conv, Embedding, Linear, Resample
from distgan.models.normalisation import BatchNorm, ConditionalBatchNorm, PlainBatchNorm, modulations
from distgan.models.stages import Stage, attending_stages, doublings, stretch
from distgan.runtime.groups import Group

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


def generator_layout(settings: GeneratorSettings, size: int) -> tuple[int, list[int], int]:
    """The number of doublings, the widths from the first map on, and that map's side."""
    count = doublings(size)
    multipliers = stretch(settings.multipliers or G_MULTIPLIERS[min(max(count, 3), 7)], count + 1)
    return count, [settings.width * multiplier for multiplier in multipliers], -(-size // 2**count)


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

    def forward(self, x: Tensor, code: Tensor | None, group: Group | None) -> Tensor:
        first, second = modulations((self.norm1, self.norm2), code)
        h = self.conv1(self.norm1(x, first, group).relu_())
        return self.conv2(self.norm2(h, second, group).relu_()) + self.shortcut(x)


class ToImage(nn.Module):
    def __init__(self, inputs: int, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__()
        self.norm = PlainBatchNorm(inputs, settings.output_bn_eps or settings.bn_eps)
        self.conv = Conv(inputs, spec.channels, 3, settings)

    def forward(self, x: Tensor, group: Group | None) -> Tensor:
        return self.conv(self.norm(x, None, group).relu_())


class ResNetGenerator(Generator):
    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        count, widths, self.first_side = generator_layout(settings, spec.size)
        self.chunk = settings.z_dim // (count + 1) if settings.split_z else 0
        if settings.split_z and not self.chunk:
            raise UserError(f"generator.z_dim={settings.z_dim} cannot be split into {count + 1} chunks. Raise it.")
        self.z_dim = self.chunk * (count + 1) or settings.z_dim

        self.codes_condition = self.encode.kind.conditional or not self.chunk
        shared = settings.embedding > 0 and self.encode.kind.conditional
        self.embedding = Embedding(self.encode.width, settings.embedding, settings, spectral=False) if shared else None
        code_width = (settings.embedding if shared else self.encode.width) * self.codes_condition + self.chunk

        def projection(channels: int) -> nn.Module:
            if shared or self.chunk:
                return Linear(code_width, channels, settings, bias=False)
            table = Embedding(code_width, channels, settings, spectral=settings.spectral_tables)
            table.glorot_gain = float(settings.spectral_tables)  # SNGAN's tables start as plain BN
            return table

        def norm(channels: int) -> BatchNorm:
            return ConditionalBatchNorm(channels, settings.bn_eps, projection)

        self.stem = Linear(self.chunk or self.z_dim, widths[0] * self.first_side**2, settings)
        self.stages = nn.ModuleList()
        self.resolutions = [8 << index for index in range(count)]
        attending = attending_stages(settings, self.resolutions)
        for index in range(count):
            stage = Stage([GeneratorBlock(widths[index], widths[index + 1], settings, norm)])
            self.stages.append(stage.append(Attention(widths[index + 1], settings)) if index in attending else stage)
        self.output = ToImage(widths[-1], settings, spec)

    def synthesise(self, z: Tensor, y: Tensor, group: Group | None) -> Tensor:
        embedded = y if self.embedding is None else self.embedding(y)
        if self.chunk:
            z, *chunks = z.split(self.chunk, 1)
            codes = [torch.cat([embedded, chunk], 1) for chunk in chunks] if self.codes_condition else chunks
        else:
            codes = [embedded] * len(self.stages)
        x = self.stem(z).unflatten(1, (-1, self.first_side, self.first_side))
        x = x.contiguous(memory_format=torch.channels_last)
        for stage, code in zip(self.stages, codes, strict=True):
            x = stage(x, code, group)
        return centre(self.output(x, group), self.spec.size)


def centre(images: Tensor, size: int) -> Tensor:
    """A size that no doubling reaches, such as 50, is cut from the next one that does."""
    margin = (images.shape[-1] - size) // 2
    return images if images.shape[-1] == size else images[..., margin : margin + size, margin : margin + size]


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
        attending = attending_stages(settings, self.resolutions)
        self.stages = nn.ModuleList()
        for index, down in enumerate(pooling):
            inputs, outputs = widths[index] + at_middle * (index == middle), widths[index + 1]
            stage = Stage([DiscriminatorBlock(inputs, outputs, settings, down, first=index == 0)])
            self.stages.append(stage.append(Attention(outputs, settings)) if index in attending else stage)

    @staticmethod
    def layout(settings: DiscriminatorSettings, spec: DataSpec) -> tuple[list[int], list[bool]]:
        """Each block's multiplier, and whether it pools."""
        count = doublings(spec.size)
        multipliers = stretch((settings.multipliers or D_MULTIPLIERS[min(max(count, 3), 7)])[::-1], count + 1)[::-1]
        pools = 2 if count == 3 and not settings.pool_to_4 else count
        return multipliers, [index < pools for index in range(count + 1)]
