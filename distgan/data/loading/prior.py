"""The distribution of conditions that the discriminator really sees."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_ROWS = 4096
GROUP_ROWS = 20  # at least; a summary holds nothing but averages over so many images


@dataclass(frozen=True, eq=False)
class ConditionPrior:
    """Class frequencies, or rows of labels or vectors. With neither, every draw is class 0."""

    class_weights: Tensor | None = None
    rows: Tensor | None = None
    summary: Mapping[str, Tensor] | None = None
    """If the rows are made up, what from. It is then stored in their place."""

    @classmethod
    def uniform(cls, classes: int) -> ConditionPrior:
        return cls(class_weights=torch.full((classes,), 1 / classes)) if classes else cls()

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> ConditionPrior:
        if "group_means" in tensors:
            return cls(rows=_made_up_rows(tensors), summary=tensors)
        return cls(tensors.get("class_weights"), tensors.get("rows"))

    def tensors(self) -> dict[str, Tensor]:
        both = {"class_weights": self.class_weights, "rows": self.rows}
        return dict(self.summary or {name: tensor for name, tensor in both.items() if tensor is not None})

    def summarised(self, binary: bool) -> ConditionPrior:
        """Fit for publishing: real rows give way to the moments of groups of similar ones."""
        if self.rows is None or self.summary:
            return self
        rows = self.rows.cpu().double()
        scaled = rows if binary else rows / rows.std(0, correction=0).clamp_min(1e-30)
        groups = [rows[members] for members in _similar_groups(scaled, torch.arange(len(rows)))]
        summary = {
            "group_sizes": torch.tensor([len(group) for group in groups]),
            "group_means": torch.stack([group.mean(0) for group in groups]).float(),
        }
        if not binary:
            summary["group_deviations"] = torch.stack([group.std(0, correction=0) for group in groups]).float()
        return self.from_tensors(summary)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """`count` conditions on the CPU, from a CPU generator."""
        if self.rows is not None:
            return self.rows.cpu()[torch.randint(len(self.rows), (count,), generator=generator)]
        if self.class_weights is None or count == 0:
            return torch.zeros(count, dtype=torch.int64)
        return torch.multinomial(self.class_weights.cpu(), count, replacement=True, generator=generator)


def _similar_groups(rows: Tensor, members: Tensor) -> Iterator[Tensor]:
    """Split along the column that varies most, where the halves differ most, so that a flag is not cut in two."""
    if len(members) < 2 * GROUP_ROWS:
        yield members
        return
    values, order = rows[members, rows[members].var(0).argmax()].sort(stable=True)
    below = torch.arange(1, len(values))
    contrast = (values - values.mean()).cumsum(0)[:-1].square() / (below * (len(values) - below))
    cut = GROUP_ROWS + int(contrast[GROUP_ROWS - 1 : len(values) - GROUP_ROWS].argmax())
    for part in (order[:cut], order[cut:]):
        yield from _similar_groups(rows, members[part])


def _made_up_rows(summary: Mapping[str, Tensor]) -> Tensor:
    """Always the same. Labels are tossed at their group's frequencies, and values spread evenly around its means."""
    random = torch.Generator().manual_seed(0)
    groups = torch.multinomial(summary["group_sizes"].float(), MAX_ROWS, replacement=True, generator=random)
    means = summary["group_means"][groups]
    chance = torch.rand(means.shape, generator=random)
    if "group_deviations" not in summary:
        return (chance < means).float()
    return means + summary["group_deviations"][groups] * (chance - 0.5) * 12**0.5
