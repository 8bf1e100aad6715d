"""Layers whose weight is prepared (normalised, folded, cast) once and then used for many passes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.model import NetworkSettings
from distgan.runtime.precision import full_precision


def as_matrix(weight: Tensor) -> Tensor:
    """(out, rest). The order of the rest is free, and this one needs no copy of a channels-last weight."""
    return weight.movedim(1, -1).flatten(1)


def power_iteration(matrix: Tensor, u: Tensor, eps: float = 1e-12) -> tuple[Tensor, Tensor]:
    """The largest singular value and a better left vector. The gradient flows through the value alone."""
    v = F.normalize(u @ matrix.detach(), dim=0, eps=eps)
    image = matrix @ v
    u = F.normalize(image.detach(), dim=0, eps=eps)
    return u @ image, u


class Weighted(nn.Module):
    """A layer with a weight and, if its network has it, spectral norm.

    While `prepared` is set the layer computes with that. Otherwise it prepares its weight at each call.
    """

    u: Tensor | None
    prepared: Tensor | None

    def __init__(self, shape: tuple[int, ...], settings: NetworkSettings, bias: bool, spectral: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.zeros(shape[0])) if bias else None
        self.eps = settings.spectral_eps
        self.glorot_gain = 1.0
        normalised = spectral and settings.spectral_norm
        self.register_buffer("u", torch.full(shape[:1], shape[0] ** -0.5) if normalised else None)
        self.register_buffer("prepared", None, persistent=False)

    def initialise(self, scheme: str) -> None:
        if scheme == "orthogonal":
            nn.init.orthogonal_(self.weight)
        elif scheme == "normal":
            nn.init.normal_(self.weight, std=0.02)
        else:
            nn.init.xavier_uniform_(self.weight, self.glorot_gain)
        if self.u is not None:
            self.u.copy_(F.normalize(torch.randn_like(self.u), dim=0))

    def arrange(self, weight: Tensor, half: torch.dtype | None) -> Tensor:
        """From the normalised weight to the tensor that `forward` computes with."""
        return weight

    def prepare(self, half: torch.dtype | None = None) -> tuple[Tensor, Tensor | None]:
        """The kernel, and the next `u`, which the caller stores if it trains."""
        with full_precision(self.weight):
            if self.u is None:
                return self.arrange(self.weight, half), None
            sigma, u = power_iteration(as_matrix(self.weight), self.u, self.eps)
            return self.arrange(self.weight * sigma.reciprocal(), half), u

    def kernel(self) -> Tensor:
        if self.prepared is not None:
            return self.prepared
        kernel, u = self.prepare()
        if self.training and self.u is not None and u is not None:
            self.u.copy_(u)
        return kernel

    @torch.no_grad()
    def top_singular_pair(self, iterations: int) -> tuple[Tensor, Tensor]:
        matrix = as_matrix(self.weight)
        u = torch.ones_like(matrix[:, 0]) if self.u is None else self.u
        for _ in range(iterations):
            sigma, u = power_iteration(matrix, u)
        return sigma, u


def weighted_layers(network: nn.Module) -> list[Weighted]:
    return [module for module in network.modules() if isinstance(module, Weighted)]


def converge_spectral_vectors(network: nn.Module, iterations: int = 30) -> None:
    """For weights that no training step has iterated on, such as averaged ones."""
    for layer in weighted_layers(network):
        if layer.u is not None:
            layer.u.copy_(layer.top_singular_pair(iterations)[1])


def largest_singular_value(network: nn.Module) -> Tensor:
    """Over all layers, before normalisation."""
    values = [layer.top_singular_pair(8 if layer.u is None else 1)[0] for layer in weighted_layers(network)]
    return torch.stack(values).max() if values else torch.zeros(())
