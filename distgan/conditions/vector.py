"""A vector of real values for each image, in the data's own units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from distgan.conditions.base import Subset, spread
from distgan.conditions.rows import Rows
from distgan.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from distgan.data.loading.prior import ConditionPrior


class Vector(Rows):
    description = "{} real values"
    stored_dtype = "<f4"

    def encode(self, labels: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        """Standardised to about unit length."""
        return (labels.to(mean.dtype).reshape(-1, len(self.names)) - mean) * scale

    def prediction_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs - y).square().sum(1).mean()

    def overview(self, prior: ConditionPrior, most: int) -> list[Subset]:
        """From the lowest to the highest first component."""
        rows = self.rows_of(prior)
        shown = rows[rows[:, 0].argsort(kind="stable")][spread(len(rows), most)]
        return [self.named_row(row) for row in np.unique(shown, axis=0)]

    def select(self, prior: ConditionPrior, classes: Sequence[str], values: Sequence[str]) -> list[Subset]:
        if classes:
            raise UserError(f"This model takes values, not classes. Use --values, such as {self.names[0]}=1.5.")
        return super().select(prior, classes, values)

    def named_row(self, row: np.ndarray) -> Subset:
        first = (f"{name}={value:.4g}" for name, value in zip(self.names[:3], row.tolist(), strict=False))
        return Subset(",".join(first) + ",…" * (len(row) > 3), row[None])
