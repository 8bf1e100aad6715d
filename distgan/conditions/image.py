"""The condition of super-resolution: the image at a quarter of its side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from distgan.conditions.base import Kind, Subset
from distgan.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from distgan.config.data import DataSpec
    from distgan.data.loading.prior import ConditionPrior

FACTOR = 4


def shrink(images: Tensor) -> Tensor:
    from torch.nn.functional import interpolate

    return interpolate(images, scale_factor=1 / FACTOR, mode="bilinear", antialias=True)


class SmallImage(Kind):
    spatial = True
    description = "a smaller image"

    def blank(self, spec: DataSpec, count: int) -> Tensor:
        import torch

        return torch.zeros(count, spec.channels, spec.size // FACTOR, spec.size // FACTOR)

    def of_images(self, images: Tensor, stored: Tensor) -> Tensor:
        return shrink(images)

    def select(self, prior: ConditionPrior, classes: Sequence[str], values: Sequence[str]) -> list[Subset]:
        raise UserError("This is a super-resolution model, which needs images. Use `distgan enlarge`.")
