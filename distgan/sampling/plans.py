"""Which images to make: groups of them, such as classes, each with its own numbered sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distgan.config.data import DataSpec
from distgan.data.loading.prior import ConditionPrior
from distgan.sampling.generation import noise, noise_indices, truncate

_CONDITION_STREAM = 2**30  # beyond every class


@dataclass(frozen=True)
class Group:
    name: str
    caption: str
    conditions: Tensor
    """Each image takes one of these rows at random; most groups have only one."""
    stream: int = 0
    """Groups with the same stream share their noise."""
    weight: float = 1.0


@dataclass(frozen=True)
class Plan:
    """Image i is number `numbers[i]` of the group `members[i]`."""

    groups: Sequence[Group]
    members: Tensor
    numbers: Tensor
    seed: int = 0
    truncation: float | None = None

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, part: slice | Tensor) -> "Plan":
        return Plan(self.groups, self.members[part], self.numbers[part], self.seed, self.truncation)

    def noise(self, shape: Sequence[int]) -> Tensor:
        streams = torch.tensor([self.groups[member].stream for member in self.members.tolist()])
        return truncate(noise(self.seed, noise_indices(streams, self.numbers), shape), self.truncation)

    def conditions(self) -> Tensor:
        choices = [self.groups[member].conditions for member in self.members.tolist()]
        if all(len(rows) == 1 for rows in choices):
            return torch.cat(choices)
        indices = noise_indices(torch.tensor(_CONDITION_STREAM), self.numbers)
        draws = torch.special.ndtr(noise(self.seed, indices, ()).double()).tolist()
        return torch.stack([rows[int(draw * len(rows)) % len(rows)] for rows, draw in zip(choices, draws, strict=True)])


def make_plan(groups: Sequence[Group], count: int, seed: int = 0, truncation: float | None = None) -> Plan:
    """Deal `count` images to the groups by weight, interleaved, so that a smaller count gives a prefix."""
    weights = torch.tensor([group.weight for group in groups], dtype=torch.float64)
    # Sainte-Laguë's method: a group's k-th image is due at time (k + ½) / weight.
    enough = ((count + len(groups)) * weights / weights.sum()).ceil().long()
    members = torch.repeat_interleave(enough)
    numbers = torch.arange(len(members)) - (enough.cumsum(0) - enough)[members]
    order = ((numbers.double() + 0.5) / weights[members]).argsort(stable=True)[:count]
    return Plan(groups, members[order], numbers[order], seed, truncation)


def class_group(spec: DataSpec, index: int, weight: float = 1.0) -> Group:
    name = spec.condition.names[index]
    return Group(name, name if name == str(index) else f"{index} {name}", torch.tensor([index]), index, weight)


def data_groups(spec: DataSpec, prior: ConditionPrior) -> list[Group]:
    """Conditions as the training data had them."""
    if spec.condition.kind == "class":
        assert prior.class_weights is not None
        return [class_group(spec, index, weight) for index, weight in enumerate(prior.class_weights.tolist())]
    return [Group("", "", torch.tensor([0]) if prior.rows is None else prior.rows)]


def overview_groups(spec: DataSpec, prior: ConditionPrior, most: int) -> list[Group]:
    """The rows of a grid that shows what a model does with its condition."""
    names, rows = spec.condition.names, prior.rows
    if spec.condition.kind == "class":
        return [class_group(spec, index) for index in spread(len(names), most)]
    if spec.condition.kind == "none" or rows is None:
        return data_groups(spec, prior)
    if spec.condition.kind == "multilabel":
        distinct, counts = rows.unique(dim=0, return_counts=True)
        shown = distinct[counts.argsort(descending=True, stable=True)[:most]]
    else:
        shown = rows[rows[:, 0].argsort(stable=True)][spread(len(rows), most)].unique(dim=0)
    return [value_group(spec, row) for row in shown]


def value_group(spec: DataSpec, row: Tensor) -> Group:
    pairs = list(zip(spec.condition.names, row.tolist(), strict=True))
    if spec.condition.kind == "multilabel":
        name = "+".join(name if value == 1 else f"{name}={value:g}" for name, value in pairs if value) or "none"
    else:
        name = ",".join(f"{name}={value:.4g}" for name, value in pairs[:3]) + ",…" * (len(pairs) > 3)
    return Group(name, name, row[None])


def spread(total: int, most: int) -> list[int]:
    """At most `most` of range(total), evenly spaced, with both ends."""
    return torch.linspace(0, total - 1, min(total, most), dtype=torch.float64).round().long().tolist()
