"""Each protocol's resize as two matrix products, so that it runs batched on the device."""

import functools

import torch
from torch import Tensor

from distgan.evaluation.options import Filter


def resize(images: Tensor, side: int, kind: Filter, rounded: bool = False) -> Tensor:
    """From uint8 NCHW to float32 in [0, 255]. `rounded` rounds after each axis, as Pillow does with 8-bit images."""
    height, width = images.shape[-2:]
    wide = images.float() @ _taps(width, side, kind, images.device).T
    if rounded:
        wide = wide.add_(0.5).floor_().clamp_(0, 255)
    square = (_taps(height, side, kind, images.device) @ wide).clamp_(0, 255)
    return square.add_(0.5).floor_() if rounded else square


@functools.lru_cache(maxsize=64)
def _taps(source: int, target: int, kind: Filter, device: torch.device) -> Tensor:
    """The (target, source) matrix of each input pixel's share in each output pixel."""
    scale = source / target
    inputs = torch.arange(source, dtype=torch.float64)
    # Pillow finds positions in float64, and the two bilinear filters in float32.
    outputs = torch.arange(target, dtype=torch.float64 if kind == "bicubic" else torch.float32)[:, None]
    # TensorFlow 1 lines up the first pixels; the others line up the images' edges.
    centres = outputs * scale if kind == "tensorflow" else (outputs + 0.5) * scale - 0.5
    if kind == "bicubic":
        weights = _cubic((inputs - centres).abs() / max(scale, 1))
    else:
        weights = (1 - (inputs - centres.clamp(0, source - 1)).abs()).clamp(min=0)
    return (weights / weights.sum(1, keepdim=True)).float().to(device)


def _cubic(distance: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5, which is Pillow's."""
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return torch.where(distance < 1, near, far) * (distance < 2)
