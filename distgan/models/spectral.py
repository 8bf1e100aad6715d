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


def power_iterations(weights: list[Tensor], vectors: list[Tensor], eps: float) -> tuple[list[Tensor], list[Tensor]]:
    """The same for a whole network, in a few launches: with v = Wᵀu, σ is |Wv| / |v|, so all norms can come last.

    It rounds otherwise, so it serves training alone, and a stored generator keeps making the same bits.
    """
    if not weights:
        return [], []
    matrices = [as_matrix(weight) for weight in weights]
    right = [matrix.detach().T.mv(u) for matrix, u in zip(matrices, vectors, strict=True)]
    left = [matrix.mv(v) for matrix, v in zip(matrices, right, strict=True)]
    norms = torch._foreach_norm(left + right)
    lengths = torch._foreach_clamp_min([norm.detach() for norm in norms[len(left) :]], eps)
    sigmas = torch._foreach_div(norms[: len(left)], lengths)
    with torch.no_grad():
        following = torch._foreach_div(left, torch._foreach_mul(torch._foreach_clamp_min(sigmas, eps), lengths))
    return list(sigmas), list(following)


class Weighted(nn.Module):
    """A layer with a weight and, if its network has it, spectral norm.

    While `prepared` is set the layer computes with that. Otherwise it prepares its weight at each call.
    Given a network's `settings`, it leaves the first weights to whoever builds that network, who may load them instead.
    """

    u: Tensor | None
    prepared: Tensor | None
    deviation: float | None = None
    """Of the first weights, in a family that knows no other scheme."""

    def __init__(self, shape: tuple[int, ...], settings: NetworkSettings | None, bias: bool, spectral: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.zeros(shape[0])) if bias else None
        self.eps = 1e-12 if settings is None else settings.spectral_eps
        self.glorot_gain = 1.0
        normalised = spectral and (settings is None or settings.spectral_norm)
        self.register_buffer("u", torch.full(shape[:1], shape[0] ** -0.5) if normalised else None)
        self.register_buffer("prepared", None, persistent=False)
        if settings is None:
            self.initialise("orthogonal")

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, bias={self.bias is not None}, spectral={self.u is not None}"

    def initialise(self, scheme: str) -> None:
        if self.deviation is not None:
            nn.init.normal_(self.weight, std=self.deviation)
        elif scheme == "orthogonal":
            nn.init.orthogonal_(self.weight)
        elif scheme == "normal":
            nn.init.normal_(self.weight, std=0.02)
        else:
            nn.init.xavier_uniform_(self.weight, self.glorot_gain)
        if self.u is not None:
            self.u.copy_(F.normalize(torch.randn_like(self.u), dim=0))

    def constrain(self) -> None:
        """Follows each update, for a layer that keeps its stored weight within bounds."""

    def arrange(self, weight: Tensor, half: torch.dtype | None) -> Tensor:
        """From the normalised weight to the tensor that `forward` computes with."""
        return weight

    def prepare(self, sigma: Tensor, half: torch.dtype | None = None) -> Tensor:
        """The kernel, given the weight's largest singular value."""
        return self.arrange(self.weight if self.u is None else self.weight * sigma.reciprocal(), half)

    def kernel(self) -> Tensor:
        if self.prepared is not None:
            return self.prepared
        with full_precision(self.weight):
            if self.u is None:
                return self.arrange(self.weight, None)
            sigma, u = power_iteration(as_matrix(self.weight), self.u, self.eps)
            if self.training:
                self.u.copy_(u)
            return self.prepare(sigma.clamp_min(self.eps))  # a weight of zeros stays zero


def weighted_layers(network: nn.Module) -> list[Weighted]:
    return [module for module in network.modules() if isinstance(module, Weighted)]


@torch.no_grad()
def converge_spectral_vectors(network: nn.Module, iterations: int = 30) -> None:
    """For weights that no training step has iterated on, such as averaged ones."""
    for layer in weighted_layers(network):
        if layer.u is not None:
            matrix, u = as_matrix(layer.weight), layer.u
            for _ in range(iterations):
                u = power_iteration(matrix, u)[1]
            layer.u.copy_(u)
