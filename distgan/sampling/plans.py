"""Which images to make: subsets of them, such as classes, each with its own numbered sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from distgan.conditions.base import Subset
from distgan.sampling.generation import Renderer, noise, noise_indices, truncate

_CONDITION_STREAM = 2**30  # beyond every class


@dataclass(frozen=True)
class Plan:
    """Image i is number `numbers[i]` of the subset `members[i]`."""

    subsets: Sequence[Subset]
    members: Tensor
    numbers: Tensor
    seed: int = 0
    truncation: float | None = None
    noise_dim: int = 0
    """The generator's: so many numbers at the end of z are never truncated."""

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, part: slice | Tensor) -> "Plan":
        return replace(self, members=self.members[part], numbers=self.numbers[part])

    def noise(self, shape: Sequence[int]) -> Tensor:
        streams = torch.tensor([self.subsets[member].stream for member in self.members.tolist()])
        return self.truncated(noise(self.seed, noise_indices(streams, self.numbers), shape), self.truncation)

    def truncated(self, z: Tensor, threshold: float | None) -> Tensor:
        if not self.noise_dim:
            return truncate(z, threshold)
        return torch.cat([truncate(z[:, : -self.noise_dim], threshold), z[:, -self.noise_dim :]], 1)

    def conditions(self) -> Tensor:
        choices = [self.subsets[member].conditions for member in self.members.tolist()]
        if all(len(rows) == 1 for rows in choices):
            return torch.from_numpy(np.concatenate(choices))
        indices = noise_indices(torch.tensor(_CONDITION_STREAM), self.numbers)
        draws = torch.special.ndtr(noise(self.seed, indices, ()).double()).tolist()
        drawn = [rows[int(draw * len(rows)) % len(rows)] for rows, draw in zip(choices, draws, strict=True)]
        return torch.from_numpy(np.stack(drawn))

    def images(self, render: Renderer) -> np.ndarray:
        return render(self.noise(render.noise_shape), self.conditions()) if len(self) else np.empty(0, np.uint8)


def make_plan(
    subsets: Sequence[Subset], count: int, seed: int = 0, truncation: float | None = None, noise_dim: int = 0
) -> Plan:
    """Deal `count` images to the subsets by weight, interleaved, so that a smaller count gives a prefix."""
    weights = torch.tensor([subset.weight for subset in subsets], dtype=torch.float64)
    # Sainte-Laguë's method: a subset's k-th image is due at time (k + ½) / weight.
    enough = ((count + len(subsets)) * weights / weights.sum()).ceil().long()
    members = torch.repeat_interleave(enough)
    numbers = torch.arange(len(members)) - (enough.cumsum(0) - enough)[members]
    order = ((numbers.double() + 0.5) / weights[members]).argsort(stable=True)[:count]
    return Plan(subsets, members[order], numbers[order], seed, truncation, noise_dim)
