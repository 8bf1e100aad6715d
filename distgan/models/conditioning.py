"""Every kind of condition as a row of numbers, so that one linear map serves them all."""

import torch
from torch import Tensor, nn

from distgan.conditions import kind_of
from distgan.config.data import Condition


class ConditionEncoder(nn.Module):
    """Classes become one-hot, vectors are standardised to about unit length, and no condition is a constant 1."""

    mean: Tensor
    scale: Tensor

    def __init__(self, condition: Condition) -> None:
        super().__init__()
        self.kind = kind_of(condition)
        self.width = max(len(condition.names), 1)
        std = [value or 1.0 for value in condition.std] or [1.0]
        self.register_buffer("mean", torch.tensor(condition.mean or [0.0]), persistent=False)
        self.register_buffer("scale", 1 / (torch.tensor(std) * self.width**0.5), persistent=False)

    def forward(self, conditions: Tensor) -> Tensor:
        return self.kind.encode(conditions, self.mean, self.scale)
