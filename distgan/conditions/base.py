"""What is asked of a kind of condition. The answers here are those for no condition, and a kind overrides them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from distgan.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from distgan.config.data import DataSpec
    from distgan.data.loading.prior import ConditionPrior


@dataclass(frozen=True)
class Subset:
    """Samples that belong together, such as a class's: a row of a grid, or a folder."""

    name: str
    conditions: np.ndarray
    """Each sample takes one of these rows at random; most subsets have only one."""
    stream: int = 0
    """Subsets with the same stream share their noise."""
    weight: float = 1.0
    prefix: str = ""

    @property
    def caption(self) -> str:
        return self.prefix + self.name


class Kind:
    conditional = True
    has_classes = False
    """An image has one index into `names`."""
    has_rows = False
    """An image has a number for each of the `names`."""
    countable = False
    """An image has each of the `names` or lacks it."""
    spatial = False
    """The condition is a picture, which is made from the real image and is not stored."""
    noun, plural = "value", "values"
    description = "no condition"
    """`{}` stands for the number of names."""
    stored_dtype = "<i4"
    """In the index of a set of shards."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.shape = (len(names),) if self.has_rows else ()

    def __str__(self) -> str:
        return self.description.format(f"{len(self.names):,}")

    # Stored conditions.

    def counts(self, values: np.ndarray) -> tuple[int, ...]:
        """How many images have each name, if it is `countable`."""
        return ()

    def has(self, values: np.ndarray, index: int) -> np.ndarray:
        """Which images have one name, if it is `countable`."""
        raise NotImplementedError

    def members(self, value: np.ndarray) -> dict[str, bytes]:
        """The files beside one image in a shard, by suffix."""
        return {}

    # Conditions as the networks take them.

    def blank(self, spec: DataSpec, count: int) -> Tensor:
        import torch

        return torch.zeros(count, *self.shape, dtype=None if self.has_rows else torch.int64)

    def of_images(self, images: Tensor, stored: Tensor) -> Tensor:
        """The conditions of real images, which are NCHW in [-1, 1]."""
        return stored

    def encode(self, labels: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        """As floats of `mean`'s type, so that one linear map serves every kind."""
        return labels.to(mean.dtype)

    def mixable(self, labels: Tensor) -> Tensor:
        """In a form in which points between two conditions are conditions too."""
        return labels

    def prediction_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of a classifier that tells the encoded condition."""
        raise NotImplementedError

    # Conditions to sample.

    def subsets(self, prior: ConditionPrior) -> list[Subset]:
        """As the training data had them."""
        return [Subset("", np.zeros(1, np.int64))]

    def overview(self, prior: ConditionPrior, most: int) -> list[Subset]:
        """The rows of a grid that shows what a model does with its condition."""
        return self.subsets(prior)

    def select(self, prior: ConditionPrior, classes: Sequence[str], values: Sequence[str]) -> list[Subset]:
        """What `--classes` and `--values` name."""
        if classes or values:
            raise UserError("This model is unconditional. Leave out --classes and --values.")
        return []

    def publishable(self, prior: ConditionPrior) -> ConditionPrior:
        """Without any real image's condition."""
        return prior


class Unconditional(Kind):
    conditional = False

    def encode(self, labels: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        return mean.new_ones(labels.shape[0], 1)


def spread(total: int, most: int) -> list[int]:
    """At most `most` of range(total), evenly spaced, with both ends."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist()
