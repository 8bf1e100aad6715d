"""The Fréchet distance between Gaussians, with no matrix square root.

With covariances AᵀA and BᵀB, the trace of the root of their product is the sum of the singular values of A·Bᵀ. A factor
has as many rows as the covariance has rank, so few samples give a small problem and an exact answer.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgan.runtime.ranks import Runtime


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor
    factor: Tensor

    @classmethod
    def of_rows(cls, rows: Tensor) -> "Gaussian":
        """Centred rows are a factor already, and as nothing has been squared, float32 is enough for them."""
        mean = rows.mean(0)
        if len(rows) > rows.shape[1]:
            return Moments(mean.numpy(), rows.double().T.cov().numpy()).gaussian
        return cls(mean.double(), (rows - mean).div_((len(rows) - 1) ** 0.5))

    @functools.cached_property
    def variance(self) -> float:
        return float(torch.linalg.vector_norm(self.factor, dim=1).double().square().sum())


@dataclass(frozen=True)
class Moments:
    mean: np.ndarray
    covariance: np.ndarray

    @functools.cached_property
    def gaussian(self) -> Gaussian:
        from scipy.linalg.lapack import dpstrf

        # Pivoted Cholesky stops at the rank: what is left by then is the rounding of the stored numbers.
        rounding = max(16 * np.finfo(self.covariance.dtype).eps, 1e-13) * self.covariance.diagonal().max()
        upper, pivots, rank, _ = dpstrf(self.covariance.astype(np.float64), tol=rounding)
        factor = np.triu(upper[:rank])[:, np.argsort(pivots)]
        return Gaussian(torch.tensor(self.mean, dtype=torch.float64), torch.from_numpy(factor))


def fid(generated: Moments, real: Moments) -> float:
    return frechet_distance(generated.gaussian, real.gaussian)


def frechet_distance(a: Gaussian, b: Gaussian) -> float:
    small, large = sorted((a.factor, b.factor), key=len)
    common = torch.promote_types(small.dtype, large.dtype)
    product = inner_products(small.to(common), large.to(common)).double()
    singular_values = torch.linalg.eigvalsh(product @ product.T).clamp(min=0).sqrt()
    distance = float((a.mean - b.mean).square().sum() - 2 * singular_values.sum()) + a.variance + b.variance
    return max(distance, 0.0)


class RunningMoments:
    """Sums in float64, in memory that does not grow with the count."""

    ROWS_PER_UPDATE = 512  # an update passes over the whole matrix, so it should not come with every small batch

    def __init__(self, width: int, device: torch.device) -> None:
        self.count = 0
        self.sum = torch.zeros(width, dtype=torch.float64, device="cpu" if device.type == "mps" else device)
        self.products = self.sum.new_zeros(width, width)
        self.waiting = self.sum.new_empty(self.ROWS_PER_UPDATE, width)
        self.filled = 0

    def add(self, rows: Tensor) -> None:
        for part in rows.to(self.sum.device).split(self.ROWS_PER_UPDATE):
            if self.filled + len(part) > self.ROWS_PER_UPDATE:
                self._update()
            self.waiting[self.filled : self.filled + len(part)] = part
            self.filled += len(part)
        self.count += len(rows)

    def finish(self, runtime: Runtime) -> Moments:
        """The moments of all ranks' rows; collective."""
        self._update()
        count = sum(runtime.gather(self.count))
        mean = runtime.sum(self.sum) / count
        covariance = runtime.sum(self.products).addr_(mean, mean, alpha=-count).div_(count - 1)
        return Moments(mean.cpu().numpy(), covariance.cpu().numpy())

    def _update(self) -> None:
        rows, self.filled = self.waiting[: self.filled], 0
        self.sum += rows.sum(0)
        self.products.addmm_(rows.T, rows)


def inner_products(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ. On AMD processors oneDNN is twice as fast as the BLAS behind `@`."""
    if a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return a @ b.T
