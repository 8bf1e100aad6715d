"""The augmentation of StyleGAN2-ADA (Karras et al., 2020), with the parts and strengths that R3GAN uses.

Each change has a row of uniform draws for each image: whether it applies, and then its amounts.
"""

import math

import torch
from torch import Tensor

from distgan.objectives.warp import warp

CHANGES = (
    *("mirror", "quarter turns", "whole shift", "scale", "first turn", "stretch", "second turn", "shift"),
    *("brightness", "contrast", "inversion", "hue", "saturation", "cutout"),
)


def ada(images: Tensor, draws: Tensor, probability: Tensor, latent: bool) -> Tensor:
    """`draws` is (N, len(CHANGES), 4). The channels of a latent are no colours, and its mirror image is no latent."""
    images = move(images, draws, probability, latent)
    return cut_out(images if latent else recolour(images, draws, probability / 2), draws, probability)


def move(images: Tensor, draws: Tensor, probability: Tensor, latent: bool, cell: int = 1) -> Tensor:
    """Follows each pixel back through the changes, last one first. Whole shifts count squares of `cell` pixels."""
    height, width = images.shape[2:]
    turning = 1 - (1 - probability).sqrt()  # so that at least one of the two turns has the full probability
    x, y, one = torch.eye(3, dtype=images.dtype, device=images.device)

    shift = 0.125 * _normal(draws, "shift", probability)
    x, y = x - shift[:, :1] * width * one, y - shift[:, 1:] * height * one
    x, y = _turned(x, y, _angle(draws, "second turn", turning))
    stretch = _octaves(0.2 * _normal(draws, "stretch", probability)[:, :1])
    x, y = _turned(x / stretch, y * stretch, _angle(draws, "first turn", turning))
    scale = _octaves(0.2 * _normal(draws, "scale", probability)[:, :1])
    shift = (2 * _uniform(draws, "whole shift", probability, 0.5) - 1) / (8 * cell)
    x = x / scale - (shift[:, :1] * width).round() * cell * one
    y = y / scale - (shift[:, 1:] * height).round() * cell * one
    x, y = _turned(x, y, (4 * _uniform(draws, "quarter turns", probability, 0)[:, :1]).floor() * (math.pi / 2))
    return warp(images, x if latent else x * _sign(draws, "mirror", probability), y)


def recolour(images: Tensor, draws: Tensor, probability: Tensor) -> Tensor:
    """Grey is the mean of all channels. Hue turns the first three about it."""
    brightness, contrast, saturation = (
        _normal(draws, name, probability)[:, :1, None, None] for name in ("brightness", "contrast", "saturation")
    )
    grey = images.mean(1, keepdim=True)
    chroma = images - grey
    if images.shape[1] >= 3:
        angle, rgb = _angle(draws, "hue", probability)[..., None, None], chroma[:, :3]
        sideways = (rgb.roll(1, 1) - rgb.roll(-1, 1)) / math.sqrt(3)
        rgb = rgb + (angle.cos() - 1) * (rgb - rgb.mean(1, keepdim=True)) + angle.sin() * sideways
        chroma = torch.cat([rgb, chroma[:, 3:]], 1) if images.shape[1] > 3 else rgb
    grey = (grey + 0.2 * brightness) * _sign(draws, "inversion", probability)[..., None, None]
    return (grey + chroma * _octaves(saturation)) * _octaves(0.5 * contrast)


def cut_out(images: Tensor, draws: Tensor, probability: Tensor) -> Tensor:
    centres = _uniform(draws, "cutout", probability, -1)  # from there the hole misses the image
    rows, columns = (
        ((torch.arange(side, device=images.device) + 0.5) / side - centre[:, None]).abs() < 0.25
        for side, centre in zip(images.shape[2:], (centres[:, 1], centres[:, 0]), strict=True)
    )
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def _uniform(draws: Tensor, change: str, probability: Tensor, neutral: float) -> Tensor:
    """Two amounts for each image, which are `neutral` where the change does not apply."""
    row = draws[:, CHANGES.index(change)]
    return torch.where(row[:, :1] < probability, row[:, 1:3], neutral)


def _normal(draws: Tensor, change: str, probability: Tensor) -> Tensor:
    """By Box and Muller's method. `erfinv` and `exp2` would each need CUDA's compiler at run time."""
    amounts = _uniform(draws, change, probability, 0)
    angle = 2 * math.pi * amounts[:, 1:]
    return (-2 * torch.log1p(-amounts[:, :1])).sqrt() * torch.cat([angle.cos(), angle.sin()], 1)


def _octaves(count: Tensor) -> Tensor:
    return torch.exp(math.log(2) * count)


def _angle(draws: Tensor, change: str, probability: Tensor) -> Tensor:
    return (2 * _uniform(draws, change, probability, 0.5)[:, :1] - 1) * math.pi


def _sign(draws: Tensor, change: str, probability: Tensor) -> Tensor:
    return 1 - 2 * (2 * _uniform(draws, change, probability, 0)[:, :1]).floor()


def _turned(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos(), angle.sin()
    return cos * x - sin * y, sin * x + cos * y
