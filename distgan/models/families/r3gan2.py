"""R3GAN2: R3GAN's blocks with weights of unit length, so that no network can inflate its activations."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings, NetworkSettings
from distgan.models.discriminator import Head, Trunk, Verdict
from distgan.models.families.bottlenecks import (
    EXPANSION,
    SLOPE,
    Kernels,
    activate,
    discriminator_stage,
    generator_stage,
    trunk_layout,
    widths_from_small_end,
)
from distgan.models.generator import Generator
from distgan.models.layers import Embedding
from distgan.models.spectral import Weighted
from distgan.models.stages import centre, doublings, first_side
from distgan.runtime.groups import BatchGroup
from distgan.runtime.precision import full_precision, narrow, widen

# It gives the leaky ReLU unit variance, since the next layer's centring removes the mean. That layer's kernel takes it.
GAIN = ((1 + SLOPE**2 - (1 - SLOPE) ** 2 / math.pi) / 2) ** -0.5
EPS = 1e-4


class Normalised(Weighted):
    """Each row computes at an RMS of `scale`, by default 1/√fan-in, and is stored at an RMS of 1."""

    def __init__(
        self, shape: tuple[int, ...], settings: NetworkSettings, scale: float | None = None, centred: bool = True
    ) -> None:
        Weighted.__init__(self, shape, settings, bias=False, spectral=False)
        self.deviation, self.scale, self.centred = 1.0, scale or math.prod(shape[1:]) ** -0.5, centred

    def constrained(self, weight: Tensor) -> Tensor:
        row = tuple(range(1, weight.ndim))
        weight = weight - weight.mean(row, keepdim=True) if self.centred else weight
        return weight / (EPS + torch.linalg.vector_norm(weight, dim=row, keepdim=True) / weight[0].numel() ** 0.5)

    def constrain(self) -> None:
        self.weight.copy_(self.constrained(self.weight))

    def arrange(self, weight: Tensor, half: torch.dtype | None) -> Tensor:
        return self.constrained(weight) * self.scale


class ClassRows(Normalised, Embedding):
    """All classes start from one row."""

    def initialise(self, scheme: str) -> None:
        with torch.no_grad():
            self.weight.copy_(self.constrained(torch.randn_like(self.weight[:1])))


class Block(nn.Module):
    """The last column of `expand` is its bias. In G, the one before takes a map of noise."""

    def __init__(self, width: int, group_width: int, noisy: bool, settings: NetworkSettings) -> None:
        super().__init__()
        self.expand = Normalised((EXPANSION * width, width + noisy + 1), settings)
        self.grouped = Normalised((EXPANSION * width, group_width, 3, 3), settings)
        self.contract = Normalised((width, EXPANSION * width), settings)
        self.gate = nn.Parameter(torch.zeros(width))

    def kernels(self, variance: Tensor) -> tuple[Kernels, Tensor]:
        """Given that of each channel so far. The variance after the block comes second."""
        expand, gate, width = self.expand.kernel(), self.gate.tanh(), len(self.gate)
        kernels = Kernels(
            _pointwise(expand[:, :width] * variance.rsqrt()),
            expand[:, -1],
            self.grouped.kernel() * GAIN,
            None,
            _pointwise(self.contract.kernel() * (GAIN * gate[:, None])),
            expand[:, width] if expand.shape[1] > width + 1 else None,
        )
        return kernels, variance + gate.square()


class _Stage(nn.Module):
    """`transition` is the 1×1 to or from the image, or another width."""

    def __init__(
        self, width: int, group_width: int, transition: Normalised | None, noisy: bool, settings: NetworkSettings
    ) -> None:
        super().__init__()
        self.width, self.transition = width, transition
        self.blocks = nn.ModuleList(Block(width, group_width, noisy, settings) for _ in range(settings.depth))

    def kernels(self, like: Tensor) -> tuple[list[Kernels], Tensor]:
        """And the factors that bring the stage's result back to unit variance."""
        blocks, variance = [], widen(like.new_ones(self.width))
        for block in self.blocks.children():
            assert isinstance(block, Block)
            kernels, variance = block.kernels(variance)
            blocks.append(kernels)
        return blocks, variance.rsqrt()


class GeneratorStage(_Stage):
    def forward(self, x: Tensor, noises: Tensor, gain: Tensor | float) -> Tensor:
        blocks, scale = self.kernels(x)
        leave = _pointwise(self.transition.kernel() * (gain * scale)) if self.transition else None
        x = generator_stage(narrow(x), blocks, noises.split(1, 1), True, leave)
        return x if self.transition else x * scale.to(x.dtype)[:, None, None]


class DiscriminatorStage(_Stage):
    def forward(self, x: Tensor) -> Tensor:
        blocks, scale = self.kernels(x)
        enter = _pointwise(self.transition.kernel()) if self.transition else None
        x = discriminator_stage(narrow(x), blocks, enter, True)
        return x * scale.to(x.dtype)[:, None, None]


class R3GAN2Generator(Generator):
    """z is the code of `generator.z_dim` numbers, and then a map of noise for each block."""

    bounded = False

    def __init__(self, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        count = max(doublings(spec.size), 1)
        layout, side = widths_from_small_end(settings, count), first_side(spec.size, count)
        self.maps = [(settings.depth, side << index, side << index) for index in range(1, count + 1)]
        self.noise_dim = sum(map(math.prod, self.maps))
        self.z_dim += self.noise_dim

        embedded = (settings.embedding or self.encode.width) * self.encode.kind.conditional
        self.embedding = None
        if embedded and settings.embedding:
            self.embedding = ClassRows((self.encode.width, embedded), settings, scale=1)
        width, group_width = layout[0]
        self.stem = Normalised((EXPANSION * width, settings.z_dim + embedded + 1), settings)
        self.basis = Normalised((EXPANSION * width, group_width, side, side), settings, scale=group_width**-0.5)
        self.contract = Normalised((width, EXPANSION * width), settings)
        self.stages = nn.ModuleList(
            GeneratorStage(*stage, transition, True, settings)
            for stage, transition in zip(layout, _generator_transitions(layout, spec, settings), strict=True)
        )
        self.gain = nn.Parameter(torch.ones(()))

    def synthesise(self, z: Tensor, y: Tensor, group: BatchGroup | None) -> Tensor:
        code, *noises = z.split([self.z_dim - self.noise_dim, *map(math.prod, self.maps)], 1)
        if self.encode.kind.conditional:
            code = torch.cat([code, self.embedding(y) if self.embedding else y], 1)
        with full_precision(z):
            x = self._first_map(code)
        for stage, noise, shape in zip(self.stages, noises, self.maps, strict=True):
            x = stage(x, noise.unflatten(1, shape), self.gain if stage is self.stages[-1] else 1.0)
        return centre(x, self.spec.size)

    def _first_map(self, code: Tensor) -> Tensor:
        stem, basis = self.stem.kernel(), self.basis.kernel() * GAIN
        hidden = activate(F.linear(code.to(stem.dtype), stem[:, :-1], stem[:, -1]))
        # Within each group, a linear map from its channels to all channels at all places.
        groups = (-1, basis.shape[1])
        x = torch.einsum("ngi,goihw->ngohw", hidden.unflatten(1, groups), basis.unflatten(0, groups)).flatten(1, 2)
        x = activate(x.clone(memory_format=torch.channels_last))
        return F.conv2d(x, _pointwise(self.contract.kernel() * GAIN))


def _generator_transitions(
    layout: list[tuple[int, int]], spec: DataSpec, settings: NetworkSettings
) -> Iterator[Normalised | None]:
    for (width, _), (following, _) in pairwise(layout):
        yield None if following == width else Normalised((following, width), settings)
    yield Normalised((spec.channels, layout[-1][0]), settings, centred=False)


class InnerProduct(Head):
    """⟨h, e_y⟩/√width with no unconditional term. Without a condition, h is the logit."""

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__(settings, spec, trunk)
        rows = len(spec.condition.names)
        width = trunk.width // EXPANSION if rows else 1
        self.linear = Normalised((width, trunk.width), settings)
        self.embedding = ClassRows((rows, width), settings) if rows else None

    def forward(self, features: Tensor, y: Tensor) -> Verdict:
        h = F.linear(features, self.linear.kernel())
        return Verdict((h * self.embedding(y) if self.embedding else h).sum(1))


class R3GAN2Trunk(Trunk):
    projection = InnerProduct

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, at_input: int, at_middle: int) -> None:
        super().__init__(settings, spec, at_input, at_middle)
        count = max(doublings(spec.size), 1)
        layout, self.middle_width = trunk_layout(settings, count, spec.channels + at_input, at_middle)
        self.stages = nn.ModuleList()
        for index, (arriving, width, group_width) in enumerate(layout):
            transition = Normalised((width, arriving), settings, centred=index > 0) if arriving else None
            self.stages.append(DiscriminatorStage(width, group_width, transition, False, settings))
        self.width, side = EXPANSION * width, spec.size >> count
        self.expand = Normalised((self.width, width + 1), settings)
        self.basis = Normalised((self.width, group_width, side, side), settings)

    def pool(self, x: Tensor) -> Tensor:
        expand, basis = self.expand.kernel(), self.basis.kernel() * GAIN
        x = activate(F.conv2d(widen(x), _pointwise(expand[:, :-1]), expand[:, -1]))
        return activate(F.conv2d(x, basis, groups=len(basis) // basis.shape[1])).flatten(1) * GAIN


def _pointwise(matrix: Tensor) -> Tensor:
    return matrix[..., None, None]
