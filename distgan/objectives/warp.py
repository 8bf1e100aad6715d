"""An anti-aliased affine warp of fixed shapes: up to twice the size, a bilinear lookup, and down again.

It is made of matrix products and one gather. Unlike `grid_sample`, those have derivatives of every order, and
repeatable ones on CUDA.
"""

import math

import torch
from torch import Tensor

from distgan.runtime.precision import full_precision

# The low-pass filter of the symlet with six vanishing moments. It is orthogonal, so up and down alone change nothing.
SYM6 = (
    *(0.015404109327027373, 0.0034907120842174702, -0.11799011114819057, -0.048311742585633),
    *(0.4910559419267466, 0.787641141030194, 0.3379294217276218, -0.07263752278646252),
    *(-0.021060292512300564, 0.04472490177066578, 0.0017677118642428036, -0.007800708325034148),
)
REACH = len(SYM6) // 2 - 1  # fine pixels that the filter needs beyond each edge


def warp(images: Tensor, source_x: Tensor, source_y: Tensor) -> Tensor:
    """The pixel at (x, y) from the centre comes from `source_x` · (x, y, 1) and `source_y` · (x, y, 1), each (N, 3).

    Beyond its edges an image is reflected, again and again. So one period of that serves every warp.
    """
    count, channels, height, width = images.shape
    taps = torch.stack([images.new_full((), tap) for tap in SYM6])  # a copy from the host could not be captured
    x, y = (torch.arange(1 - side - REACH, 1 + side + REACH, device=images.device) / 2 for side in (width, height))
    (left, across), (top, down) = (
        _fine_place(each[:, 0] * x + each[:, 1] * y[:, None] + each[:, 2], side)
        for each, side in ((source_x[..., None, None], width), (source_y[..., None, None], height))
    )
    row = _period(width) + 1
    corners = torch.arange(4, device=images.device)[:, None, None]
    index = (top * row + left)[:, None] + (corners // 2 * row + corners % 2)
    weights = torch.stack([a * b for a in (1 - down, down) for b in (1 - across, across)], 1)
    with full_precision(images):
        fine = _enlarging(taps, height) @ (images @ _enlarging(taps, width).T)
        near = fine.flatten(2).gather(2, index.view(count, 1, -1).expand(-1, channels, -1))
        moved = (near.view(count, channels, 4, len(y), len(x)) * weights[:, None]).sum(2)
        return _shrinking(taps, height) @ (moved @ _shrinking(taps, width).T)


def _period(side: int) -> int:
    """In fine pixels."""
    return 4 * (side - 1)


def _fine_place(places: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """The fine pixel before each place, within the first period, and how far beyond it the place lies."""
    fine = 2 * places + (side - 1)
    below = fine.floor()
    periods = ((below + 0.5) / _period(side)).floor()  # much faster than the remainder of integers
    return (below - periods * _period(side)).long(), fine - below


def _enlarging(taps: Tensor, side: int) -> Tensor:
    """The matrix from a row of pixels to one period of fine ones, and one more."""
    fine = torch.arange(_period(side) + 1, device=taps.device)[:, None] + REACH
    used = torch.arange(0, len(taps), 2, device=taps.device) + fine % 2
    reflected = side - 1 - ((fine - used) // 2 % (2 * side - 2) - (side - 1)).abs()
    hits = reflected[..., None] == torch.arange(side, device=taps.device)
    return math.sqrt(2) * (taps[used, None] * hits).sum(1)


def _shrinking(taps: Tensor, side: int) -> Tensor:
    """The matrix from a row of fine pixels, with their margins, to a row of pixels."""
    used = torch.arange(2 * (side + REACH), device=taps.device) - 2 * torch.arange(side, device=taps.device)[:, None]
    return taps[used.clamp(0, len(taps) - 1)] * ((used >= 0) & (used < len(taps))) / math.sqrt(2)
