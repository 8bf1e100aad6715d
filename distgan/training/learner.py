"""One network under training: its prepared weights, its gradient and its optimiser."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from distgan.config.training import OptimSettings
from distgan.models.spectral import power_iterations, weighted_layers
from distgan.runtime.precision import HALF_DTYPES, widen
from distgan.runtime.ranks import Runtime

ALIGNMENT = 64  # elements; vectorised kernels want aligned inputs
REPORT_SLOTS = 8
SCALE_GROWS_AFTER = 2000
NUDGE = 1e-4  # for the vector of a weight that starts at zero, which would stay zero itself

Prepared = tuple[list[Tensor], list[Tensor]]
"""Each layer's kernel; then each one's next left singular vector, and each one's largest singular value."""


class Learner:
    """The parameters are views of one flat tensor, so reducing, Adam and averaging are one operation each.

    An update is `prepare`, `accumulate` for each pass, `reduce`, then `update`. Nothing in it reads from the device.
    """

    def __init__(self, network: nn.Module, optim: OptimSettings, precision: str, passes: int, runtime: Runtime) -> None:
        self.network, self.optim, self.runtime = network, optim, runtime
        self.half = HALF_DTYPES.get(precision)
        self.parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self.layers = weighted_layers(network)
        self.weights = [layer.weight for layer in self.layers if layer.weight.requires_grad]
        self.others = [value for value in self.parameters.values() if all(value is not w for w in self.weights)]

        self.lengths = [-(-value.numel() // ALIGNMENT) * ALIGNMENT for value in self.parameters.values()]
        self.flat = next(network.parameters()).new_zeros(sum(self.lengths))
        for name, view in self.views(self.flat).items():
            self.parameters[name].data = view.copy_(self.parameters[name].detach())

        # A few means over the batch travel behind the gradient, which saves them a collective of their own.
        self.message = self.flat.new_zeros(len(self.flat) + REPORT_SLOTS)
        self.gradient, self.report = self.message.split([len(self.flat), REPORT_SLOTS])
        self.gradient_of = dict(zip(self.parameters.values(), self.views(self.gradient).values(), strict=True))
        self.first_moment, self.second_moment = torch.zeros_like(self.flat), torch.zeros_like(self.flat)
        self.updates = self.flat.new_zeros((), dtype=torch.float32)
        self.scaled = precision == "fp16"
        self.loss_scale = self.flat.new_full((), 2.0**13 if self.scaled else 1.0)
        self.updates_at_scale = self.flat.new_zeros(())
        self.share = self.flat.new_full((), 1 / (passes * runtime.world_size))

        # Layers without spectral norm join the power iteration, so that the log has only to read their values.
        self.sigmas = self.flat.new_zeros(len(self.layers))
        self.vectors = [self.flat.new_ones(len(layer.weight)) if layer.u is None else layer.u for layer in self.layers]
        self.probes = [u for layer, u in zip(self.layers, self.vectors, strict=True) if layer.u is None]
        self.eps = max((layer.eps for layer in self.layers), default=0.0)

        self._kernels: list[Tensor] = []
        self._iterated: list[Tensor] = []
        self._leaves: list[Tensor] = []
        self._sums: list[Tensor | None] = []

    @property
    def nbytes(self) -> int:
        """Of the network, frozen parts too, with its gradient and moments."""
        weights = sum(value.nbytes for value in self.network.state_dict().values())
        return weights + self.message.nbytes + self.first_moment.nbytes + self.second_moment.nbytes

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """A flat tensor cut into the parameters' shapes, convolutions channels-last."""
        views = {}
        for (name, value), part in zip(self.parameters.items(), flat.split(self.lengths), strict=True):
            part = part[: value.numel()]
            if value.ndim == 4:
                views[name] = part.view(value.movedim(1, -1).shape).movedim(-1, 1)
            else:
                views[name] = part.view(value.shape)
        return views

    def state(self) -> dict[str, Tensor]:
        """What the optimiser needs to go on. With β₁ = 0 the first moment has no memory."""
        moments = {"second_moment": self.second_moment}
        if self.optim.betas[0]:
            moments["first_moment"] = self.first_moment
        state = {f"{kind}.{name}": view for kind, flat in moments.items() for name, view in self.views(flat).items()}
        if self.scaled:
            state |= {"loss_scale": self.loss_scale, "updates_at_scale": self.updates_at_scale}
        return state | {"updates": self.updates} | {f"probe.{index}": u for index, u in enumerate(self.probes)}

    def prepare(self) -> None:
        """Normalise, fold and cast the weights for all passes until `reduce`."""
        kernels, self._iterated = self.prepare_all()
        for layer, kernel in zip(self.layers, kernels, strict=True):
            layer.prepared = kernel.detach()
            if layer.weight.requires_grad and torch.is_grad_enabled():
                self._kernels.append(kernel)
                self._leaves.append(layer.prepared.requires_grad_())

    @contextmanager
    def held(self) -> Iterator[None]:
        """Prepared for passes from which only the other network learns."""
        with torch.no_grad():
            self.prepare()
        for value in self.others:
            value.requires_grad_(False)
        try:
            yield
        finally:
            for value in self.others:
                value.requires_grad_(True)
            self.release()

    def accumulate(self, loss: Tensor, report: Tensor | None = None) -> None:
        """Add one pass on this rank. `report` holds means, which `self.report` averages; a first pass must have one."""
        weight = self.share * self.loss_scale if self.scaled else self.share
        # The raw weights have a gradient of their own only where a plug-in computes with `layer.weight` itself.
        gradients = torch.autograd.grad(loss, self._leaves + self.others + self.weights, weight, allow_unused=True)
        if report is not None:
            means = self.report[: len(report)]
            means.addcmul_(report, self.share) if self._sums else torch.mul(report, self.share, out=means)
        if not self._sums:
            self._sums = list(gradients)
            return
        for index, gradient in enumerate(gradients):  # out of place: autograd may give one tensor to several inputs
            self._sums[index] = _plus(self._sums[index], gradient)

    def reduce(self) -> Callable[[], object]:
        """Carry the gradient back through the preparation and start its sum over ranks. Call the result to wait."""
        count, used = len(self._kernels), self._leaves + self.others
        sums = [torch.zeros_like(x) if total is None else total for x, total in zip(used, self._sums, strict=False)]
        through = torch.autograd.grad(self._kernels, self.weights, sums[:count]) if count else ()
        gradients = [*map(_plus, through, self._sums[len(used) :]), *sums[count:]]
        targets = [self.gradient_of[value] for value in self.weights + self.others]
        torch._foreach_copy_(targets, [_laid_out(gradient) for gradient in gradients])
        self.release()
        return self.runtime.start_sum(self.message)

    def release(self) -> None:
        """Store the new spectral vectors, which the preparation's backward pass had to see unchanged."""
        if self._iterated:
            torch._foreach_copy_([*self.vectors, *self.sigmas], self._iterated)
        if self.probes:
            torch._foreach_add_(self.probes, NUDGE)
        self.forget()

    def forget(self) -> None:
        """Drop the update that is under way."""
        for layer in self.layers:
            layer.prepared = None
        self._kernels, self._iterated, self._leaves, self._sums = [], [], [], []

    def update(self, rate: Tensor) -> Tensor:
        """Take Adam's step and give the gradient's norm. In fp16 a step that overflowed is skipped, with norm 0."""
        norm = torch.linalg.vector_norm(self.gradient)
        overflow = ~norm.isfinite() if self.scaled else None
        adam(
            [self.flat],
            [self.gradient],
            [self.first_moment],
            [self.second_moment],
            [],
            [self.updates],
            fused=True,
            grad_scale=self.loss_scale if self.scaled else None,
            found_inf=None if overflow is None else overflow.float(),
            amsgrad=False,
            beta1=self.optim.betas[0],
            beta2=self.optim.betas[1],
            lr=rate.float() if rate.is_cuda else rate,  # CUDA's kernel takes no other, even for float64 weights
            weight_decay=0.0,
            eps=self.optim.eps,
            maximize=False,
        )
        if overflow is None:
            return norm
        norm = norm / self.loss_scale
        grows = self.updates_at_scale >= SCALE_GROWS_AFTER
        self.loss_scale.mul_(torch.where(overflow, 0.5, torch.where(grows, 2.0, 1.0)))
        self.updates_at_scale.add_(1).masked_fill_(overflow | grows, 0)
        return norm.masked_fill(overflow, 0)

    def prepare_all(self) -> Prepared:
        """What `prepare` computes, and what gets compiled."""
        weights = [layer.weight.detach() if layer.u is None else layer.weight for layer in self.layers]
        sigmas, vectors = power_iterations(weights, self.vectors, self.eps)
        kernels = [layer.prepare(sigma, self.half) for layer, sigma in zip(self.layers, sigmas, strict=True)]
        return kernels, vectors + [sigma.detach() for sigma in sigmas]


def _plus(total: Any, gradient: Tensor | None) -> Any:
    """None stands for zero."""
    if total is None or gradient is None:
        return gradient if total is None else total
    return widen(total) + gradient


def _laid_out(gradient: Tensor) -> Tensor:
    """As in the flat tensor. With one gradient in another layout, each would be copied by a launch of its own."""
    return gradient.contiguous(memory_format=torch.channels_last if gradient.ndim == 4 else torch.contiguous_format)
