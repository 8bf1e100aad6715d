"""Super-resolution, where the condition is the image at a quarter of its side."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.conditions.kinds import FACTOR, bicubic
from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.core.errors import UserError
from distgan.models.families.light import SLOPE
from distgan.models.families.resnet import GeneratorBlock, ResNetTrunk, ToImage
from distgan.models.generator import Generator
from distgan.models.layers import Conv
from distgan.models.normalisation import PlainBatchNorm
from distgan.models.stages import Stage, stretch
from distgan.runtime.groups import BatchGroup

MOST_BLOCKS = 6  # G then sees less than the margin of a tile of `enlarge`
NOISE_GAIN, DETAIL_GAIN = 0.1, 0.25  # so that the first steps stay near bicubic


class SuperResolutionGenerator(Generator):
    """The projection paper's. z is a map over the small image: a fifth joins one doubling, the rest the next."""

    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        _check_size(spec)
        small, middle, large = (settings.width * m for m in stretch(settings.multipliers or (4, 2, 1), 3))
        norm = partial(PlainBatchNorm, eps=settings.bn_eps)

        def doubling(inputs: int, outputs: int) -> Stage:
            grow = GeneratorBlock(inputs + self.z_dim, outputs, settings, norm)
            return Stage([grow, GeneratorBlock(outputs, outputs, settings, norm, up=False)])

        body_inputs = (spec.channels, small, small, small)
        self.body = Stage([GeneratorBlock(inputs, small, settings, norm, up=False) for inputs in body_inputs])
        self.stages = nn.ModuleList([doubling(small, middle), doubling(middle, large)])
        self.output = ToImage(large, settings, spec)

    def noise_shape(self, conditions: Tensor) -> tuple[int, ...]:
        return (5 * self.z_dim, *conditions.shape[2:])

    def synthesise(self, z: Tensor, y: Tensor, group: BatchGroup | None) -> Tensor:
        x = self.body(y.contiguous(memory_format=torch.channels_last), None, group)
        for stage, noise in zip(self.stages, (z[:, : self.z_dim], F.pixel_shuffle(z[:, self.z_dim :], 2)), strict=True):
            x = stage(torch.cat([x, noise.to(x.dtype)], 1).contiguous(memory_format=torch.channels_last), None, group)
        return self.output(x, group)


class SuperResolutionTrunk(ResNetTrunk):
    """Its middle map has the small image's size."""

    @staticmethod
    def layout(settings: DiscriminatorSettings, spec: DataSpec) -> tuple[list[int], list[bool]]:
        multipliers = stretch((settings.multipliers or (1, 1, 2, 2, 4, 8, 16, 16))[::-1], 8)[::-1]
        return multipliers, [True, False, True, False, True, True, True, False]

    def pool(self, x: Tensor) -> Tensor:
        return super().pool(x) / (x.shape[2] * x.shape[3]) ** 0.5


class Residual(nn.Module):
    def __init__(self, width: int, settings: GeneratorSettings) -> None:
        super().__init__()
        self.first, self.second = (Conv(width, width, 3, settings) for _ in range(2))
        _start_at_zero(self.second)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.leaky_relu(self.first(x), SLOPE))


class LightSuperResolutionGenerator(Generator):
    """It starts as bicubic and learns what that lacks, mostly at the small side. z is a map over the small image."""

    bounded = False

    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        _check_size(spec)
        width = settings.width
        if settings.depth > MOST_BLOCKS:
            raise UserError(f"With a generator.depth above {MOST_BLOCKS}, the tiles of `enlarge` would leave seams.")
        self.stem = Conv(spec.channels, width, 3, settings)
        self.noise = Conv(self.z_dim, width, 1, settings, bias=False)
        self.noise.deviation = NOISE_GAIN / self.z_dim**0.5
        self.stages = nn.ModuleList([Stage([Residual(width, settings) for _ in range(settings.depth)])])
        self.doubling = Conv(width, -(-width // 2), 3, settings, "up")
        self.output = Conv(-(-width // 2), spec.channels, 3, settings, "up")
        _start_at_zero(self.output)

    def noise_shape(self, conditions: Tensor) -> tuple[int, ...]:
        return (self.z_dim, *conditions.shape[2:])

    def synthesise(self, z: Tensor, y: Tensor, group: BatchGroup | None) -> Tensor:
        y, z = (each.contiguous(memory_format=torch.channels_last) for each in (y, z))
        x = self.stages[0](self.stem(y) + self.noise(z))
        x = F.leaky_relu(self.doubling(x), SLOPE)
        return bicubic(y) + DETAIL_GAIN * self.output(x)


def _start_at_zero(layer: Conv) -> None:
    layer.deviation = 0.0 if layer.u is None else None  # spectral norm would divide by zero


def _check_size(spec: DataSpec) -> None:
    if spec.size % FACTOR or spec.size < 32:
        raise UserError(f"Super-resolution trains on sizes from 32 that {FACTOR} divides. Set data.size to one.")
