"""D's logits and the squared length of their gradient at the images, in one pass and in first-order kernels.

A gradient penalty takes four sweeps through D: (1) forward; (2) back to the images, for the gradient g; (3) forward
again along g, for the penalty's gradient at the weights; (4) back, for that of the logits and of D's curvature.
Sweeps 3 and 4 each end in a product at every weight.

Where D is piecewise linear, it has no curvature, and sweep 4 would only repeat sweep 2, times each logit's weight c in
the loss. So sweep 3 carries c·x along with g and adds c·bias at each layer, and one product at each weight serves both.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.grad import conv2d_input, conv2d_weight
from torch.overrides import TorchFunctionMode

from distgan.models.plain import is_built_in, verdict
from distgan.models.stages import Stage, set_recompute
from distgan.objectives.augmentation import Augmentation
from distgan.runtime.precision import full_precision, narrow, widen
from distgan.runtime.pullbacks import Pullback

# autograd's names for what is linear, or piecewise so, in its one input that depends on the images.
_LINEAR = {"_Layer", "_Box", "_Downsample", "AvgPool2D", "Relu", "LeakyRelu", "Mul", "Sum", "ToCopy", "Clone"}
_RESHAPING = {"View", "UnsafeView", "ReshapeAlias", "Select", "Slice", "Squeeze", "Unsqueeze", "Permute", "Alias"}
_JOINING = {"Add", "Cat"}  # linear if all their inputs do


class InputGradient(nn.Module):
    """Gives (squared lengths, logits, the rest of the verdict) and their pullback to `weights`.

    Several logits for an image count by their mean.
    """

    def __init__(self, discriminator: nn.Module, augment: Augmentation, before_augmentation: bool) -> None:
        super().__init__()
        self.discriminator, self.augment, self.before_augmentation = discriminator, augment, before_augmentation
        self.built_in = is_built_in(discriminator)

    def forward(
        self, weights: Sequence[Tensor], images: Tensor, labels: Tensor, draws: Tensor, channels_last: bool
    ) -> tuple[list[Tensor | None], Pullback]:
        images = images.detach().requires_grad_(self.before_augmentation)
        seen, labels = self.augment(images, labels, draws)
        seen = (seen.clone() if channels_last else seen.contiguous()).requires_grad_()
        sweeps = _Sweeps(self.built_in)
        # Flash attention has no second derivative, and these sweeps need every activation anyway.
        with sdpa_kernel(SDPBackend.MATH), _never_recomputed(self.discriminator), sweeps:
            judged = verdict(self.discriminator, seen, labels)
        with full_precision(seen):
            total = judged.logits.reshape(len(seen), -1).mean(1).sum()
            at_seen, gradient = torch.autograd.grad(
                total, (seen, images if self.before_augmentation else seen), create_graph=True
            )
            outputs = [widen(gradient).square().flatten(1).sum(1), *judged]
        sweeps.towards_images = False
        one_logit = judged.logits.ndim == 1 and all(each is None for each in judged[1:])
        merges = self.built_in and one_logit and _is_piecewise_linear(judged.logits, seen)

        def pullback(cotangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
            ends = list(outputs), list(cotangents)
            if merges:
                sweeps.logit_weights = cotangents[1]
                ends[0][1], ends[1][1] = at_seen, sweeps.weighted(seen.detach()).to(at_seen.dtype)
            used = [(end, value) for end, value in zip(*ends, strict=True) if end is not None and end.requires_grad]
            return torch.autograd.grad([end for end, _ in used], weights, [c for _, c in used], allow_unused=True)

        return outputs, pullback


class _Sweeps(TorchFunctionMode):
    """Routes convolutions and linear layers through `_Layer`, since torch's own second derivative is slow."""

    towards_images = True
    """Sweep 2 is under way."""
    logit_weights: Tensor | None = None
    """c, if sweep 3 is to do the work of sweep 4."""

    def __init__(self, linear_layers: bool) -> None:
        super().__init__()
        # Under a user's own activation checkpoint, `_Layer` saves what torch's convolution does, but not its `linear`.
        self.routes = {F.conv2d: self._conv2d} | ({F.linear: self._linear} if linear_layers else {})

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        route = self.routes.get(function, function) if torch.is_grad_enabled() else function
        return route(*arguments, **(options or {}))

    def weighted(self, per_sample: Tensor) -> Tensor:
        assert self.logit_weights is not None
        return per_sample * self.logit_weights.view(-1, *[1] * (per_sample.ndim - 1))

    def _conv2d(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *more: Any, **options: Any) -> Tensor:
        geometry = dict(zip(("stride", "padding", "dilation", "groups"), more, strict=False)) | options
        if input.ndim != 4 or isinstance(geometry.get("padding"), str):
            return F.conv2d(input, weight, bias, **geometry)
        if input.stride(1) == 1:  # `conv2d_input` takes its layout from the weight, and a 1×1's may say either
            weight = weight.to(memory_format=torch.channels_last)
        input_shape, weight_shape = input.shape, weight.shape
        layer = _Map(
            functools.partial(F.conv2d, **geometry),
            lambda y, w: conv2d_input(input_shape, w, y, **geometry),
            lambda x, y: conv2d_weight(x, weight_shape, y, **geometry),
        )
        return _Layer.apply(self, layer, narrow(input), narrow(weight), bias)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if input.ndim != 2:
            return F.linear(input, weight, bias)
        layer = _Map(F.linear, torch.mm, lambda x, y: y.T @ x)
        return _Layer.apply(self, layer, narrow(input), narrow(weight), bias)


@dataclass(frozen=True)
class _Map:
    """y = x·w, where channels are the second dimension."""

    forward: Callable[..., Tensor]
    to_input: Callable[[Tensor, Tensor], Tensor]
    to_weight: Callable[[Tensor, Tensor], Tensor]


class _Layer(torch.autograd.Function):
    """Sweep 1, and as its gradient sweep 2 and then sweep 4."""

    @staticmethod
    def forward(context: Any, sweeps: _Sweeps, layer: _Map, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.sweeps, context.layer, context.bias, context.swept = sweeps, layer, bias, False
        context.set_materialize_grads(False)
        context.save_for_backward(x, weight)
        return layer.forward(x, weight, bias)

    @staticmethod
    def backward(context: Any, y: Tensor | None) -> tuple[Tensor | None, ...]:
        sweeps, layer = context.sweeps, context.layer
        if y is None or (context.swept and sweeps.logit_weights is not None):
            return (None,) * 5
        x, weight = context.saved_tensors
        if sweeps.towards_images:
            context.swept = True
            return None, None, _Transposed.apply(sweeps, layer, y, weight, context.bias), None, None
        *_, for_x, for_weight, for_bias = context.needs_input_grad
        return (
            None,
            None,
            layer.to_input(y, weight) if for_x else None,
            layer.to_weight(x, y) if for_weight else None,
            _per_sample_sums(y).sum(0) if for_bias else None,
        )


class _Transposed(torch.autograd.Function):
    """Sweep 2, and as its gradient sweep 3."""

    @staticmethod
    def forward(context: Any, sweeps: _Sweeps, layer: _Map, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.sweeps, context.layer = sweeps, layer
        context.save_for_backward(y, weight, bias)
        return layer.to_input(y, weight)

    @staticmethod
    def backward(context: Any, x: Tensor) -> tuple[Tensor | None, ...]:
        sweeps, layer, (y, weight, bias) = context.sweeps, context.layer, context.saved_tensors
        *_, for_y, for_weight, for_bias = context.needs_input_grad
        onward, to_bias = layer.forward(x, weight) if for_y else None, None
        if bias is not None and sweeps.logit_weights is not None:
            to_bias = sweeps.weighted(_per_sample_sums(y)).sum(0) if for_bias else None
            if onward is not None:
                onward += sweeps.weighted(bias.view(1, -1, *[1] * (y.ndim - 2))).to(onward.dtype)
        return None, None, onward, layer.to_weight(x, y) if for_weight else None, to_bias


@contextmanager
def _never_recomputed(network: nn.Module) -> Iterator[None]:
    before = any(module.recompute for module in network.modules() if isinstance(module, Stage))
    set_recompute(network, False)
    try:
        yield
    finally:
        set_recompute(network, before)


def _per_sample_sums(y: Tensor) -> Tensor:
    return widen(y) if y.ndim == 2 else y.sum((2, 3), dtype=torch.promote_types(y.dtype, torch.float32))


def _is_piecewise_linear(logits: Tensor, images: Tensor) -> bool:
    """With all biases in `_Layer`s. Whatever this does not know counts as curved, which costs only time."""
    follows_images: dict[Node | None, bool] = {None: False, get_gradient_edge(images).node: True}
    waiting = [logits.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in follows_images:
            continue
        inputs = [each for each, _ in node.next_functions]
        if unknown := [each for each in inputs if each not in follows_images]:
            waiting += [node, *unknown]
            continue
        count, name = sum(follows_images[each] for each in inputs), node.name().partition("Backward")[0]
        follows_images[node] = count > 0
        joins = name in _JOINING and count == len(inputs) > 1
        if count and not joins and not (count == 1 and name in _LINEAR | _RESHAPING):
            return False
    return True
