"""Batch normalisation over groups of samples, plain or conditional."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.models.layers import Embedding, project_together
from distgan.runtime.groups import BatchGroup
from distgan.runtime.precision import widen

Modulation = tuple[Tensor, Tensor]
"""Gain and bias, for each channel or for each sample and channel."""


class BatchNorm(nn.Module):
    """Training uses each group's own statistics and keeps none. Eval mode uses the standing `mean` and `variance`."""

    mean: Tensor
    variance: Tensor
    momentum = 0.0
    """Above zero, training keeps running statistics after all, for a loop that takes no standing ones."""

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))

    def modulation(self, code: Tensor | None) -> Modulation:
        raise NotImplementedError

    def forward(self, x: Tensor, code: Tensor | Modulation | None = None, group: BatchGroup | None = None) -> Tensor:
        gain, bias = code if isinstance(code, tuple) else self.modulation(code)
        if not self.training:
            return self._normalise(x, self.mean, self.variance, gain, bias)
        if self.momentum:  # apart from the graph, which DDP would spoil by writing to the buffers between two passes
            F.batch_norm(x.detach(), self.mean, self.variance, training=True, momentum=self.momentum)
        group = group or BatchGroup(len(x))
        if group.ranks > 1 or torch.compiler.is_compiling():
            wide = widen(x)
            moments = group.mean(torch.stack([wide.mean((2, 3)), wide.square().mean((2, 3))], 1))
            mean, variance = moments[:, 0], (moments[:, 1] - moments[:, 0].square()).clamp_min(0)
            return self._normalise(x, mean, variance, gain, bias)
        # With no compiler to fuse the lines above, torch's own kernel is several times faster.
        parts = [F.batch_norm(part, None, None, training=True, eps=self.eps) for part in x.split(group.share)]
        normalised = torch.cat(parts) if len(parts) > 1 else parts[0]
        return torch.addcmul(bias[..., None, None].to(x.dtype), normalised, gain[..., None, None].to(x.dtype))

    def _normalise(self, x: Tensor, mean: Tensor, variance: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        scale = gain * torch.rsqrt(variance + self.eps)
        scale, shift = scale[..., None, None], (bias - mean * scale)[..., None, None]
        if x.is_cuda and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            return torch.addcmul(shift, x, scale, out=torch.empty_like(x))  # in float32, with no map of it in memory
        return (x * scale).add_(shift).to(x.dtype)


class PlainBatchNorm(BatchNorm):
    def __init__(self, channels: int, eps: float) -> None:
        super().__init__(channels, eps)
        self.gain = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def modulation(self, code: Tensor | None) -> Modulation:
        return self.gain, self.bias


class ConditionalBatchNorm(BatchNorm):
    """Gain and bias are linear in the code, so mixing two classes' codes mixes their gains and biases."""

    def __init__(self, channels: int, eps: float, projection: Callable[[int], nn.Module]) -> None:
        super().__init__(channels, eps)
        self.gain = projection(channels)
        self.bias = projection(channels)

    def modulation(self, code: Tensor | None) -> Modulation:
        return 1 + self.gain(code), self.bias(code)


class ConditionalBatchNorm2d(ConditionalBatchNorm):
    """torch's `BatchNorm2d` with a gain and a bias for each class, called as `norm(x, labels)`."""

    def __init__(self, num_features: int, num_classes: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(num_features, eps, lambda width: Embedding(num_classes, width, spectral=False))
        self.momentum = float(momentum)
        for table in self.parameters():
            nn.init.zeros_(table)


def modulations(norms: Sequence[Any], code: Tensor | None) -> list[Modulation]:
    """For the layers of one block. They share a code, so on CUDA one launch serves them all."""
    if code is None or not code.is_cuda:
        return [norm.modulation(code) for norm in norms]
    parts = project_together([projection for norm in norms for projection in (norm.gain, norm.bias)], code)
    return [(1 + gain, bias) for gain, bias in zip(parts[::2], parts[1::2], strict=True)]


@torch.no_grad()
def take_standing_statistics(network: nn.Module, batches: Iterable[tuple[Tensor, ...]]) -> None:
    """Set each layer's statistics to the average of those that it sees in training mode."""
    seen: dict[Any, list[Tensor]] = defaultdict(list)

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = widen(inputs[0])
        mean = x.mean((0, 2, 3), keepdim=True)
        seen[layer].append(torch.stack([mean.flatten(), (x - mean).square_().mean((0, 2, 3))]))

    with ExitStack() as undo:
        for layer in network.modules():
            if isinstance(layer, BatchNorm):
                undo.callback(layer.train, layer.training)
                undo.enter_context(layer.train().register_forward_pre_hook(record))
        for batch in batches:
            network(*batch)
    for layer, moments in seen.items():
        layer.mean[:], layer.variance[:] = torch.stack(moments).mean(0)
