"""One class for each image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from distgan.conditions.base import Kind, Subset, spread
from distgan.conditions.parsing import parse_indices
from distgan.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from distgan.data.loading.prior import ConditionPrior


class Classes(Kind):
    has_classes = countable = True
    noun, plural, description = "class", "classes", "{} classes"

    def counts(self, values: np.ndarray) -> tuple[int, ...]:
        return tuple(np.bincount(values, minlength=len(self.names)).tolist())

    def has(self, values: np.ndarray, index: int) -> np.ndarray:
        return values == index

    def members(self, value: np.ndarray) -> dict[str, bytes]:
        return {"cls": b"%d" % int(value)}

    def encode(self, labels: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        """One-hot. Rows, which mix classes, pass as they are."""
        if labels.ndim > 1:
            return labels.to(mean.dtype)
        return mean.new_zeros(labels.shape[0], len(self.names)).scatter(1, labels.long()[:, None], 1.0)

    def mixable(self, labels: Tensor) -> Tensor:
        return self.encode(labels, labels.float(), labels)

    def prediction_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -(outputs.log_softmax(1) * y).sum(1).mean()

    def subsets(self, prior: ConditionPrior) -> list[Subset]:
        assert prior.class_weights is not None
        return [self._subset(index, weight) for index, weight in enumerate(prior.class_weights.tolist())]

    def overview(self, prior: ConditionPrior, most: int) -> list[Subset]:
        return [self._subset(index) for index in spread(len(self.names), most)]

    def select(self, prior: ConditionPrior, classes: Sequence[str], values: Sequence[str]) -> list[Subset]:
        if values:
            raise UserError("This model takes a class, not values. Use --classes.")
        return [self._subset(index) for index in parse_indices(classes, self.names)]

    def _subset(self, index: int, weight: float = 1.0) -> Subset:
        name = self.names[index]
        return Subset(name, np.array([index]), index, weight, prefix="" if name == str(index) else f"{index} ")
