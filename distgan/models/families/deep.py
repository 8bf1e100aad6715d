"""BigGAN-deep: bottleneck blocks whose shortcuts keep the identity, and all of z in every BN."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, starmap

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.models.discriminator import Trunk
from distgan.models.families.resnet import DoublingGenerator, ResNetTrunk
from distgan.models.layers import Conv, Linear, Resample, upsample
from distgan.models.normalisation import BatchNorm, ConditionalBatchNorm, modulations
from distgan.models.stages import attended_stages, doublings
from distgan.runtime.groups import BatchGroup

BOTTLENECK = 4


class DeepGeneratorBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, settings: GeneratorSettings, norm: Callable[[int], BatchNorm], up: bool
    ) -> None:
        super().__init__()
        hidden = max(inputs // BOTTLENECK, 1)
        self.outputs, self.up = outputs, up
        self.norm1, self.conv1 = norm(inputs), Conv(inputs, hidden, 1, settings, residual=True)
        self.norm2, self.conv2 = norm(hidden), Conv(hidden, hidden, 3, settings, "up" if up else None, residual=True)
        self.norm3, self.conv3 = norm(hidden), Conv(hidden, hidden, 3, settings, residual=True)
        self.norm4, self.conv4 = norm(hidden), Conv(hidden, outputs, 1, settings, residual=True)
        learned = settings.learned_shortcuts or outputs > inputs
        self.shortcut = Conv(inputs, outputs, 1, settings) if learned else nn.Identity()

    def forward(self, x: Tensor, code: Tensor, group: BatchGroup | None) -> Tensor:
        h, norms = x, (self.norm1, self.norm2, self.norm3, self.norm4)
        convs = (self.conv1, self.conv2, self.conv3, self.conv4)
        for norm, modulation, conv in zip(norms, modulations(norms, code), convs, strict=True):
            h = conv(norm(h, modulation, group).relu_())
        kept = self.shortcut(x)[:, : self.outputs]
        return h + (upsample(kept) if self.up else kept)


class DeepGenerator(DoublingGenerator):
    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        code_width = self.embedded_width * self.encode.kind.conditional + self.z_dim
        projection = partial(Linear, code_width, settings=settings, bias=False)
        norm = partial(ConditionalBatchNorm, eps=settings.bn_eps, projection=projection)

        def stage(inputs: int, outputs: int) -> list[nn.Module]:
            level = (DeepGeneratorBlock(inputs, inputs, settings, norm, up=False) for _ in range(settings.depth - 1))
            return [*level, DeepGeneratorBlock(inputs, outputs, settings, norm, up=True)]

        self.add_stages(settings, code_width, starmap(stage, pairwise(self.widths)))

    def synthesise(self, z: Tensor, y: Tensor, group: BatchGroup | None) -> Tensor:
        [code] = self.codes(y, [z])
        return self.grow(code, [code] * len(self.stages), group)


class DeepDiscriminatorBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, settings: DiscriminatorSettings, down: bool) -> None:
        super().__init__()
        hidden = max(outputs // BOTTLENECK, 1)
        resample: Resample = "down" if down else None
        learned = settings.learned_shortcuts
        self.down, self.rectified_shortcut = down, settings.rectified_shortcut
        self.conv1 = Conv(inputs, hidden, 1, settings, residual=True)
        self.conv2 = Conv(hidden, hidden, 3, settings, residual=True)
        self.conv3 = Conv(hidden, hidden, 3, settings, resample if learned else None, residual=True)
        self.conv4 = Conv(hidden, outputs, 1, settings, None if learned else resample, residual=True)
        # A head's joined channels can make a block narrow, which appending cannot do.
        self.appends = outputs > inputs and not learned
        projects = inputs != outputs or (learned and down)
        self.shortcut = Conv(inputs, outputs - inputs * self.appends, 1, settings) if projects else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        h = F.relu(x)
        kept = h if self.rectified_shortcut else x
        kept = F.avg_pool2d(kept, 2) if self.down else kept
        kept = torch.cat([kept, self.shortcut(kept)], 1) if self.appends else self.shortcut(kept)
        return self.conv4(self.conv3(self.conv2(self.conv1(h).relu_()).relu_()).relu_()) + kept


class DeepTrunk(Trunk):
    """The first multiplier is that of the opening 3×3, which belongs to the first stage."""

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, at_input: int, at_middle: int) -> None:
        super().__init__(settings, spec, at_input, at_middle)
        multipliers, pooling = ResNetTrunk.layout(settings, spec)
        widths, pooling = [settings.width * multiplier for multiplier in multipliers], pooling[:-1]
        middle = len(pooling) // 2
        self.middle_width, self.width = widths[middle] if middle else spec.channels, widths[-1]
        self.resolutions = [4 << doublings(spec.size) >> sum(pooling[: index + 1]) for index in range(len(pooling))]

        def stage(index: int, down: bool) -> list[nn.Module]:
            joined, outputs = at_middle * (index == middle), widths[index + 1]
            opening = [] if index else [Conv(spec.channels + at_input + joined, widths[0], 3, settings)]
            first = DeepDiscriminatorBlock(widths[index] + joined * bool(index), outputs, settings, down)
            level = (DeepDiscriminatorBlock(outputs, outputs, settings, False) for _ in range(settings.depth - 1))
            return [*opening, first, *level]

        self.stages = attended_stages(settings, starmap(stage, enumerate(pooling)), widths[1:], self.resolutions)
