"""BigGAN-deep: bottleneck blocks whose shortcuts keep the identity, and all of z in every BN."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.models.discriminator import Trunk
from distgan.models.generator import Generator
from distgan.models.layers import Attention, Conv, Embedding, Linear, Resample, upsample
from distgan.models.normalisation import BatchNorm, ConditionalBatchNorm, modulations
from distgan.models.resnet import ResNetTrunk, ToImage, centre, generator_layout
from distgan.models.stages import Stage, attending_stages, doublings
from distgan.runtime.groups import Group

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

    def forward(self, x: Tensor, code: Tensor, group: Group | None) -> Tensor:
        h, norms = x, (self.norm1, self.norm2, self.norm3, self.norm4)
        convs = (self.conv1, self.conv2, self.conv3, self.conv4)
        for norm, modulation, conv in zip(norms, modulations(norms, code), convs, strict=True):
            h = conv(norm(h, modulation, group).relu_())
        kept = self.shortcut(x)[:, : self.outputs]
        return h + (upsample(kept) if self.up else kept)


class DeepGenerator(Generator):
    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        count, widths, self.first_side = generator_layout(settings, spec.size)

        self.codes_condition = self.encode.kind.conditional
        shared = settings.embedding > 0 and self.codes_condition
        self.embedding = Embedding(self.encode.width, settings.embedding, settings, spectral=False) if shared else None
        code_width = (settings.embedding if shared else self.encode.width) * self.codes_condition + self.z_dim

        def norm(channels: int) -> BatchNorm:
            return ConditionalBatchNorm(
                channels, settings.bn_eps, lambda n: Linear(code_width, n, settings, bias=False)
            )

        self.stem = Linear(code_width, widths[0] * self.first_side**2, settings)
        self.stages = nn.ModuleList()
        self.resolutions = [8 << index for index in range(count)]
        attending = attending_stages(settings, self.resolutions)
        for index in range(count):
            inputs, outputs = widths[index : index + 2]
            stage = Stage(DeepGeneratorBlock(inputs, inputs, settings, norm, False) for _ in range(settings.depth - 1))
            stage.append(DeepGeneratorBlock(inputs, outputs, settings, norm, True))
            self.stages.append(stage.append(Attention(outputs, settings)) if index in attending else stage)
        self.output = ToImage(widths[-1], settings, spec)

    def synthesise(self, z: Tensor, y: Tensor, group: Group | None) -> Tensor:
        embedded = y if self.embedding is None else self.embedding(y)
        code = torch.cat([embedded, z], 1) if self.codes_condition else z
        x = self.stem(code).unflatten(1, (-1, self.first_side, self.first_side))
        x = x.contiguous(memory_format=torch.channels_last)
        for stage in self.stages:
            x = stage(x, code, group)
        return centre(self.output(x, group), self.spec.size)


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
        attending = attending_stages(settings, self.resolutions)
        self.stages = nn.ModuleList()
        for index, down in enumerate(pooling):
            joined, outputs = at_middle * (index == middle), widths[index + 1]
            stage = Stage([] if index else [Conv(spec.channels + at_input + joined, widths[0], 3, settings)])
            stage.append(DeepDiscriminatorBlock(widths[index] + joined * bool(index), outputs, settings, down))
            stage.extend(DeepDiscriminatorBlock(outputs, outputs, settings, False) for _ in range(settings.depth - 1))
            self.stages.append(stage.append(Attention(outputs, settings)) if index in attending else stage)
