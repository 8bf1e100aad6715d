"""What the transformer's G and D share: linear layers, positions, attention and the gated MLP."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.data import DataSpec
from distgan.config.model import NetworkSettings
from distgan.models.layers import Embedding
from distgan.models.spectral import Weighted
from distgan.runtime.precision import full_precision

PARTS = 4  # of the blocks: G makes a draft after each
MOST_TOKENS_ACROSS = 16  # unless a patch size is set
HEAD_WIDTH, MOST_HEADS = 64, 16
MAPPING_RATE = 0.01
TABLE_STD = 0.02
EPS = 1e-6


def ceil_div(number: int, by: int) -> int:
    return -(-number // by)


def patch_side(settings: NetworkSettings, spec: DataSpec) -> int:
    return settings.patch or max(2, ceil_div(spec.size, MOST_TOKENS_ACROSS))


def hidden_width(width: int) -> int:
    """8/3 of the width, as a multiple of 8 for the tensor cores."""
    return 8 * ceil_div(width, 3)


def head_layout(width: int) -> tuple[int, int]:
    """How many heads, and how wide each is. Fused attention needs a multiple of 8."""
    heads = min(max(width // HEAD_WIDTH, 2), MOST_HEADS)
    return heads, 8 * ceil_div(width, 8 * heads)


def part_depths(depth: int) -> list[int]:
    parts = min(PARTS, depth)
    return [end - start for start, end in pairwise(depth * part // parts for part in range(parts + 1))]


def unit_rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=EPS)


class Dense(Weighted):
    """A linear layer in the step's precision. `gain` scales its first weights."""

    def __init__(self, inputs: int, outputs: int, settings: NetworkSettings, gain: float = 1.0) -> None:
        super().__init__((outputs, inputs), settings, bias=True, spectral=gain == 1)  # the norm would undo a gain
        self.gain = gain

    def initialise(self, scheme: str) -> None:
        super().initialise(scheme)
        self.weight.detach().mul_(self.gain)

    def arrange(self, weight: Tensor, half: torch.dtype | None) -> Tensor:
        return weight.to(half or weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.kernel(), self.bias)


class SlowLinear(nn.Module):
    """It stores its values 100 times too large, so Adam moves them at a hundredth of the rate.

    It is no `Weighted`, whose stored weights the log and the orthogonal term take at their face value.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(outputs, inputs), 1 / MAPPING_RATE))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            return MAPPING_RATE * F.linear(x, self.weight, self.bias)


def mapping(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(SlowLinear(inputs, outputs), nn.SiLU(), SlowLinear(outputs, outputs))


class Table(Embedding):
    deviation = TABLE_STD

    def __init__(self, spec: DataSpec, width: int, settings: NetworkSettings) -> None:
        super().__init__(max(len(spec.condition.names), 1), width, settings, spectral=False)


def _angles(across: int, count: int) -> tuple[Tensor, Tensor]:
    """Each token's row and column times `count` falling frequencies, both (across², count)."""
    places = torch.arange(across**2)[:, None]
    frequencies = 10_000 ** -(torch.arange(count) / count)
    return places // across * frequencies, places % across * frequencies


def sine_positions(across: int, width: int) -> Tensor:
    rows, columns = _angles(across, ceil_div(width, 4))
    return torch.cat([columns.sin(), columns.cos(), rows.sin(), rows.cos()], 1)[:, :width]


class Grids(nn.Module):
    """A sequence that holds several square grids of tokens, each after `leading` tokens that have no place."""

    cos: Tensor
    sin: Tensor

    def __init__(self, across: Sequence[int], width: int, leading: int = 0) -> None:
        super().__init__()
        self.lengths = [leading + side**2 for side in across]
        count = head_layout(width)[1] // 4
        angles = torch.cat([F.pad(torch.cat(_angles(side, count), 1), (0, 0, leading, 0)) for side in across])[:, None]
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], 2), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], 2), persistent=False)

    def rotate(self, x: Tensor) -> Tensor:
        """Rotary positions for (N, tokens, heads, width). A channel pairs with the one half a width away."""
        return x * self.cos + x.unflatten(3, (2, -1)).flip(3).flatten(3) * self.sin

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Within each grid. A call for each does less work than a mask, which the fastest kernels refuse."""
        grids = zip(*(each.transpose(1, 2).split(self.lengths, 2) for each in (query, key, value)), strict=True)
        attended = [F.scaled_dot_product_attention(*grid).transpose(1, 2) for grid in grids]
        return torch.cat(attended, 1) if len(attended) > 1 else attended[0]


class SelfAttention(nn.Module):
    def __init__(self, settings: NetworkSettings, grids: Grids) -> None:
        super().__init__()
        self.grids = grids
        self.heads, head_width = head_layout(settings.width)
        self.inputs = Dense(settings.width, 3 * self.heads * head_width, settings)
        self.query_gain, self.key_gain = (nn.Parameter(torch.ones(head_width)) for _ in range(2))
        self.output = Dense(self.heads * head_width, settings.width, settings)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.inputs(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        query, key = (
            self.grids.rotate(unit_rms(each) * gain).to(value.dtype)
            for each, gain in ((query, self.query_gain), (key, self.key_gain))
        )
        return self.output(self.grids.attend(query, key, value).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.inputs = Dense(settings.width, 2 * hidden_width(settings.width), settings)
        self.output = Dense(hidden_width(settings.width), settings.width, settings)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.inputs(x).chunk(2, 2)
        return self.output(F.silu(gate) * value)
