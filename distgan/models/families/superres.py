"""The projection paper's super-resolution, where the condition is the image at a quarter of its side."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.conditions.kinds import FACTOR
from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.core.errors import UserError
from distgan.models.families.resnet import GeneratorBlock, ResNetTrunk, ToImage
from distgan.models.generator import Generator
from distgan.models.normalisation import PlainBatchNorm
from distgan.models.stages import Stage, stretch
from distgan.runtime.groups import BatchGroup


class SuperResolutionGenerator(Generator):
    """Fully convolutional. z is a map over the small image: a fifth joins the first doubling, the rest the second."""

    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        if spec.size % FACTOR or spec.size < 32:
            raise UserError(f"Super-resolution trains on sizes from 32 that {FACTOR} divides. Set data.size to one.")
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
