"""Nearest neighbours in feature space, block by block, and the metrics that come from them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distgan.evaluation.metrics.frechet import inner_products
from distgan.evaluation.tables import progress

PRECISION_K = 3  # Kynkäänniemi et al. (2019)
NEIGHBOURS = 5  # Naeem et al. (2020), for density and coverage
BLOCK = 2048


def manifold(comparison: Any) -> dict[str, float]:
    asked = comparison.built_in
    scores = comparison.search.manifold_scores("recall" in asked, "agreement" in asked or "memorisation" in asked)
    return {name: score for name, score in scores.items() if name in asked}


class Nearest:
    """For each of `count` rows, the squared distances and indices of the nearest seen so far, nearest first."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.distances = torch.full((count, NEIGHBOURS), torch.inf, device=device)
        self.indices = torch.zeros((count, NEIGHBOURS), dtype=torch.int64, device=device)

    def update(self, rows: slice, columns: slice, block: Tensor) -> None:
        distances, indices = block.topk(min(NEIGHBOURS, block.shape[1]), largest=False)
        self.distances[rows], order = torch.cat([self.distances[rows], distances], 1).topk(NEIGHBOURS, largest=False)
        self.indices[rows] = torch.cat([self.indices[rows], indices + columns.start], 1).gather(1, order)


@dataclass
class Neighbourhoods:
    """Each search runs when a metric first needs it. Both sets need more than NEIGHBOURS rows."""

    generated: Tensor
    real: Tensor
    device: torch.device

    def manifold_scores(self, with_recall: bool = True, with_nearest: bool = False) -> dict[str, float]:
        """Precision, recall, density and coverage from one pass over all pairs, which can find `nearest_real` too."""
        if with_nearest:
            self.nearest_real = Nearest(len(self.generated), self.device)
        narrow, wide = self.among_real.distances[:, PRECISION_K - 1], self.among_real.distances[:, NEIGHBOURS - 1]
        sample_radii = self._among(self.generated).distances[:, PRECISION_K - 1] if with_recall else None
        precise = torch.zeros(len(self.generated), dtype=torch.bool, device=self.device)
        recalled = torch.zeros(len(self.real), dtype=torch.bool, device=self.device)
        samples_inside = torch.zeros(len(self.real), dtype=torch.int64, device=self.device)
        for rows, columns, block in self._blocks(self.generated, self.real):
            precise[rows] |= (block <= narrow[columns]).any(1)
            samples_inside[columns] += (block < wide[columns]).sum(0, dtype=torch.int32)
            if sample_radii is not None:
                recalled[columns] |= (block <= sample_radii[rows, None]).any(0)
            if with_nearest:
                self.nearest_real.update(rows, columns, block)
        scores = {
            "precision": int(precise.sum()) / len(self.generated),
            "density": int(samples_inside.sum()) / (NEIGHBOURS * len(self.generated)),
            "coverage": int(samples_inside.count_nonzero()) / len(self.real),
        }
        return scores | ({"recall": int(recalled.sum()) / len(self.real)} if with_recall else {})

    @functools.cached_property
    def among_real(self) -> Nearest:
        return self._among(self.real)

    @functools.cached_property
    def nearest_real(self) -> Nearest:
        nearest = Nearest(len(self.generated), self.device)
        for rows, columns, block in self._blocks(self.generated, self.real):
            nearest.update(rows, columns, block)
        return nearest

    def _among(self, features: Tensor) -> Nearest:
        nearest = Nearest(len(features), self.device)
        for rows, columns, block in self._blocks(features, features, upper_half=True):
            if rows == columns:
                block.fill_diagonal_(torch.inf)
            else:
                nearest.update(columns, rows, block.T.contiguous())
            nearest.update(rows, columns, block)
        return nearest

    @functools.cached_property
    def _centre(self) -> Tensor:
        return self.real.mean(0).to(self.device)

    def _blocks(self, a: Tensor, b: Tensor, upper_half: bool = False) -> Iterator[tuple[slice, slice, Tensor]]:
        """Squared distances. Centring keeps the norms small, and with them the rounding of |x|² + |y|² - 2x·y."""
        for top in progress(range(0, len(a), BLOCK), "neighbours", unit="block"):
            rows = slice(top, top + BLOCK)
            x = a[rows].to(self.device) - self._centre
            x_norms = x.square().sum(1, keepdim=True)
            for left in range(top if upper_half else 0, len(b), BLOCK):
                columns = slice(left, left + BLOCK)
                y = b[columns].to(self.device) - self._centre
                norms = x_norms + y.square().sum(1)
                yield rows, columns, norms.sub_(inner_products(x, y), alpha=2).clamp_(min=0)
