"""A β₂ that changes from step to step, for torch's fused Adam, whose own is a Python number that a CUDA graph keeps."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class MovingBeta2:
    """The kernel runs with `fixed`, on second moments that are changed so that its result is that of the moving β₂.

    With β, Adam divides by v' / (1 − βᵗ), where v' = βv + (1 − β)g². The kernel, with b, does the same if its own sum
    comes to r·v', where r = (1 − bᵗ) / (1 − βᵗ). So it is given (r·v' − (1 − b)g²) / b, and its sum is divided by r.
    """

    def __init__(self, fixed: float, like: Tensor) -> None:
        self.fixed, self.log_beta = fixed, like.new_zeros(())

    def set(self, beta2: float) -> None:
        self.log_beta.fill_(math.log(beta2) if beta2 else -math.inf)

    @contextmanager
    def applied(self, optimiser: torch.optim.Optimizer, overflow: Tensor | None) -> Iterator[None]:
        """Around the optimiser's step."""
        (group,) = optimiser.param_groups
        weights = [value.detach() for value in group["params"]]
        gradients: Any = [value.grad for value in group["params"]]
        moments = [optimiser.state[value]["exp_avg_sq"] for value in group["params"]]
        updates = optimiser.state[group["params"][0]]["step"].to(self.log_beta) + 1
        ratio = torch.expm1(updates * math.log(self.fixed)) / torch.expm1(updates * self.log_beta)
        old = ratio * self.log_beta.exp() / self.fixed
        new = (self.fixed - 1 - ratio * self.log_beta.expm1()) / self.fixed
        if overflow is not None:  # the kernel skips such a step, so nothing may change here
            ratio, old, new = ratio.where(~overflow, 1), old.where(~overflow, 1), new.where(~overflow, 0)
            gradients = [gradient.nan_to_num_() for gradient in gradients]
        if group["weight_decay"] and not group["decoupled_weight_decay"]:
            gradients = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
        torch._foreach_mul_(moments, old)
        torch._foreach_addcmul_(moments, torch._foreach_mul(gradients, new), gradients)
        yield
        torch._foreach_mul_(moments, 1 / ratio)
