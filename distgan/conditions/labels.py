"""Any number of labels for each image, as a row of 0 and 1."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from distgan.conditions.base import Subset
from distgan.conditions.parsing import find_index
from distgan.conditions.rows import Rows
from distgan.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from distgan.data.loading.prior import ConditionPrior


class Labels(Rows):
    countable = True
    noun, plural, description = "label", "labels", "{} labels at once"
    stored_dtype = "u1"

    def counts(self, values: np.ndarray) -> tuple[int, ...]:
        return tuple(values.sum(axis=0, dtype=np.int64).tolist())

    def has(self, values: np.ndarray, index: int) -> np.ndarray:
        return values[:, index] != 0

    def prediction_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(outputs, y, reduction="sum") / len(y)

    def overview(self, prior: ConditionPrior, most: int) -> list[Subset]:
        """The commonest combinations."""
        distinct, counts = np.unique(self.rows_of(prior), axis=0, return_counts=True)
        return [self.named_row(row) for row in distinct[np.argsort(-counts, kind="stable")[:most]]]

    def named_row(self, row: np.ndarray) -> Subset:
        pairs = zip(self.names, row.tolist(), strict=True)
        present = (name if value == 1 else f"{name}={value:g}" for name, value in pairs if value)
        return Subset("+".join(present) or "none", row[None])

    def parse_row(self, words: list[str]) -> np.ndarray:
        """A value for each label, the labels that are present, or `none`."""
        if len(words) == len(self.names) and all(re.fullmatch(r"[01]|[01]?\.\d*", word) for word in words):
            return super().parse_row(words)
        row = np.zeros(len(self.names), np.float32)
        if words != ["none"] or "none" in self.names:
            row[[find_index(word, self.names) for word in words]] = 1
        return row

    def checked(self, values: np.ndarray) -> np.ndarray:
        if not ((values >= 0) & (values <= 1)).all():
            raise UserError("A label's value lies between 0 (absent) and 1 (present). Change --values.")
        return values

    def rows_of(self, prior: ConditionPrior, like: dict[int, float] | None = None) -> np.ndarray:
        rows, like = super().rows_of(prior), like or {}
        agreeing = (rows[:, list(like)] == list(like.values())).all(axis=1)
        return rows[agreeing] if agreeing.any() else rows
