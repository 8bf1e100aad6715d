"""The stages that R3GAN and R3GAN2 share: blocks x + 1×1(lrelu(grouped 3×3(lrelu(1×1(x))))), and bilinear resampling.

Nearly all their arithmetic is in the 1×1s. These commute with resampling, and two in a row make one. So a stage runs
its outermost 1×1 at the lower resolution, or on the image's few channels.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distgan.config.model import NetworkSettings
from distgan.models.stages import stretch
from distgan.runtime.precision import full_precision

SLOPE = 0.2
EXPANSION = 2


class Kernels(NamedTuple):
    """A block's weights as it computes with them."""

    expand: Tensor
    expand_bias: Tensor
    grouped: Tensor
    grouped_bias: Tensor | None
    contract: Tensor
    noise_gain: Tensor | None = None


def widths_from_small_end(settings: NetworkSettings, count: int, reverse: bool = False) -> list[tuple[int, int]]:
    """Each stage's channels, and those of one group of its 3×3s. D's settings start at the image: pass `reverse`."""
    groups = settings.group_width if isinstance(settings.group_width, tuple) else (settings.group_width,)
    multipliers, group_widths = (
        stretch(values[:: -1 if reverse else 1], count) for values in (settings.multipliers or (1,), groups)
    )
    widths = [settings.width * multiplier for multiplier in multipliers]
    return [(width, math.gcd(EXPANSION * width, group)) for width, group in zip(widths, group_widths, strict=True)]


def trunk_layout(
    settings: NetworkSettings, count: int, channels: int, at_middle: int
) -> tuple[list[tuple[int | None, int, int]], int]:
    """From the image on: the channels that a stage's 1×1 `enter` reads, if it needs one, and the stage's widths.

    Second come the channels that reach the middle stage, where `at_middle` more are joined.
    """
    stages = widths_from_small_end(settings, count, reverse=True)[::-1]
    arriving = [channels, *(width for width, _ in stages[:-1])]
    middle = arriving[count // 2]
    arriving[count // 2] += at_middle
    return [
        (None if index and arriving[index] == width else arriving[index], width, group_width)
        for index, (width, group_width) in enumerate(stages)
    ], middle


def activate(x: Tensor) -> Tensor:
    return F.leaky_relu_(x, SLOPE)


def generator_stage(
    x: Tensor, blocks: Sequence[Kernels], noises: Sequence[Tensor | None], up: bool, leave: Tensor | None
) -> Tensor:
    """Upsampling, the blocks, and the 1×1 `leave` to another width or to the image."""
    for index, (block, noise) in enumerate(zip(blocks, noises, strict=True)):
        if up and not index:
            hidden, x = upsample(F.conv2d(x, block.expand)) + _map(block.expand_bias, x), upsample(x)
        else:
            hidden = F.conv2d(x, block.expand, block.expand_bias)
        if noise is not None and block.noise_gain is not None:
            hidden = torch.addcmul(hidden, noise.to(hidden.dtype), _map(block.noise_gain, hidden))
        hidden = _middle(hidden, block)
        if index == len(blocks) - 1 and leave is not None and len(leave) < x.shape[1]:
            return F.conv2d(x, leave) + F.conv2d(hidden, _chained(block.contract, leave))
        x = x + F.conv2d(hidden, block.contract)
    return x if leave is None else F.conv2d(x, leave)


def discriminator_stage(x: Tensor, blocks: Sequence[Kernels], enter: Tensor | None, down: bool) -> Tensor:
    """The 1×1 `enter` from the image or another width, the blocks, and downsampling."""
    narrow = x if enter is not None and len(enter) > x.shape[1] else None
    x = x if enter is None else F.conv2d(x, enter)
    for index, block in enumerate(blocks):
        if narrow is not None and enter is not None and not index:
            hidden = _middle(F.conv2d(narrow, _chained(enter, block.expand), block.expand_bias), block)
        else:
            hidden = _middle(F.conv2d(x, block.expand, block.expand_bias), block)
        if down and index == len(blocks) - 1:
            x, hidden = downsample(x), downsample(hidden)
        x = x + F.conv2d(hidden, block.contract)
    return x


def upsample(x: Tensor) -> Tensor:
    """Bilinear, with zeros beyond the border."""
    return _Upsample.apply(x, 2 * x.shape[2], 2 * x.shape[3], 1.0)


def downsample(x: Tensor) -> Tensor:
    """The filter (1, 3, 3, 1) at a stride of 2, with zeros beyond the border."""
    return _Downsample.apply(x, 1.0)


class _Upsample(torch.autograd.Function):
    """It and `_Downsample` are each other's gradient, but for a factor. torch's own are slow, or not repeatable."""

    @staticmethod
    def forward(context: Any, x: Tensor, height: int, width: int, gain: float) -> Tensor:
        context.gain = gain
        if height % 2 or width % 2:
            x = F.pad(x, (0, width % 2, 0, height % 2))
        with full_precision(x):
            x = F.interpolate(x.contiguous(memory_format=torch.channels_last), scale_factor=2, mode="bilinear")
        # That repeats the border, so with zeros a quarter of the outermost pixels is missing.
        rows, columns = (1 - 0.25 * (torch.arange(n, device=x.device) % (n - 1) == 0) for n in x.shape[2:])
        x = x.mul_((gain * torch.outer(rows, columns)).to(x.dtype))
        return x[..., :height, :width].clone() if height % 2 or width % 2 else x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Downsample.apply(gradient, context.gain * 4), None, None, None


class _Downsample(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, gain: float) -> Tensor:
        context.size, context.gain = x.shape[2:], gain
        taps = (2 - (torch.arange(4, device=x.device, dtype=x.dtype) - 1.5).abs()) / 4
        kernel = (gain * torch.outer(taps, taps)).repeat(x.shape[1], 1, 1, 1)
        with full_precision(x):
            return F.conv2d(x, kernel, stride=2, padding=1, groups=x.shape[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Upsample.apply(gradient, *context.size, context.gain / 4), None


def _middle(hidden: Tensor, block: Kernels) -> Tensor:
    groups = len(block.grouped) // block.grouped.shape[1]
    return activate(F.conv2d(activate(hidden), block.grouped, block.grouped_bias, padding=1, groups=groups))


def _chained(first: Tensor, second: Tensor) -> Tensor:
    """The 1×1 that does what these two do in turn."""
    with full_precision(first):
        return (second.flatten(1) @ first.flatten(1))[..., None, None]


def _map(per_channel: Tensor, like: Tensor) -> Tensor:
    return per_channel.to(like.dtype)[:, None, None]
