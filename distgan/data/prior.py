"""The distribution of conditions that the discriminator really sees."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_ROWS = 4096


@dataclass(frozen=True, eq=False)
class ConditionPrior:
    """Class frequencies, or real rows of labels or vectors. With neither, every draw is class 0."""

    class_weights: Tensor | None = None
    rows: Tensor | None = None

    @classmethod
    def uniform(cls, classes: int) -> ConditionPrior:
        return cls(class_weights=torch.full((classes,), 1 / classes)) if classes else cls()

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> ConditionPrior:
        return cls(tensors.get("class_weights"), tensors.get("rows"))

    def tensors(self) -> dict[str, Tensor]:
        both = {"class_weights": self.class_weights, "rows": self.rows}
        return {name: tensor for name, tensor in both.items() if tensor is not None}

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """`count` conditions on the CPU, from a CPU generator."""
        if self.rows is not None:
            return self.rows.cpu()[torch.randint(len(self.rows), (count,), generator=generator)]
        if self.class_weights is None or count == 0:
            return torch.zeros(count, dtype=torch.int64)
        return torch.multinomial(self.class_weights.cpu(), count, replacement=True, generator=generator)
