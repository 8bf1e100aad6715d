"""One network under training: its prepared weights, its gradient and its optimiser."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from distgan.config.training import OptimSettings
from distgan.models.spectral import weighted_layers
from distgan.runtime.precision import HALF_DTYPES, widen
from distgan.runtime.ranks import Runtime

ALIGNMENT = 64  # elements; vectorised kernels want aligned inputs
REPORT_SLOTS = 8
SCALE_GROWS_AFTER = 2000


class Learner:
    """The parameters are views of one flat tensor, so reducing, Adam and averaging are one operation each.

    An update is `prepare`, `accumulate` for each pass, `reduce`, then `update`. Nothing in it reads from the device.
    """

    def __init__(self, network: nn.Module, optim: OptimSettings, precision: str, runtime: Runtime) -> None:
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

        self.prepare_all: Callable[[], tuple[list[Tensor], list[Tensor]]] = self._prepare_all
        self._kernels: list[Tensor] = []
        self._next_u: list[Tensor] = []
        self._leaves: list[Tensor] = []
        self._sums: list[Tensor] = []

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
        return state | {"updates": self.updates}

    def prepare(self) -> None:
        """Normalise, fold and cast the weights for all passes until `reduce`."""
        kernels, self._next_u = self.prepare_all()
        self._kernels, self._leaves, self._sums = [], [], []
        for layer, kernel in zip(self.layers, kernels, strict=True):
            layer.prepared = kernel.detach()
            if layer.weight.requires_grad and torch.is_grad_enabled():
                self._kernels.append(kernel)
                self._leaves.append(layer.prepared.requires_grad_())
        self.report.zero_()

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

    def accumulate(self, loss: Tensor, passes: int, report: Tensor | None = None) -> None:
        """Add one of `passes` passes on this rank. `report` holds means, which `self.report` averages."""
        share = 1 / (passes * self.runtime.world_size)
        inputs = self._leaves + self.others
        gradients = torch.autograd.grad(loss, inputs, self.loss_scale * share, materialize_grads=True)
        if self._sums:
            # Out of place: autograd may give one tensor to several inputs.
            self._sums = [widen(total) + gradient for total, gradient in zip(self._sums, gradients, strict=True)]
        else:
            self._sums = list(gradients)
        if report is not None:
            self.report[: len(report)].add_(report.detach(), alpha=share)

    def reduce(self) -> Callable[[], object]:
        """Carry the gradient back through the preparation and start its sum over ranks. Call the result to wait."""
        count = len(self._kernels)
        through = torch.autograd.grad(self._kernels, self.weights, self._sums[:count]) if count else ()
        targets = [self.gradient_of[value] for value in self.weights + self.others]
        torch._foreach_copy_(targets, [*through, *self._sums[count:]])
        self.release()
        return self.runtime.start_sum(self.message)

    def release(self) -> None:
        """Store the new spectral vectors, which the preparation's backward pass had to see unchanged."""
        if self._next_u:
            torch._foreach_copy_([layer.u for layer in self.layers if layer.u is not None], self._next_u)
        for layer in self.layers:
            layer.prepared = None
        self._kernels, self._next_u, self._leaves, self._sums = [], [], [], []

    def update(self, rate: Tensor) -> Tensor:
        """Take Adam's step and give the gradient's norm. In fp16 a step that overflowed is skipped, with norm 0."""
        norm = torch.linalg.vector_norm(self.gradient) / self.loss_scale
        overflow = ~norm.isfinite()
        adam(
            [self.flat],
            [self.gradient],
            [self.first_moment],
            [self.second_moment],
            [],
            [self.updates],
            fused=True,
            grad_scale=self.loss_scale if self.scaled else None,
            found_inf=overflow.float() if self.scaled else None,
            amsgrad=False,
            beta1=self.optim.betas[0],
            beta2=self.optim.betas[1],
            lr=rate,
            weight_decay=0.0,
            eps=self.optim.eps,
            maximize=False,
        )
        if not self.scaled:
            return norm
        grows = self.updates_at_scale >= SCALE_GROWS_AFTER
        self.loss_scale.mul_(torch.where(overflow, 0.5, torch.where(grows, 2.0, 1.0)))
        self.updates_at_scale.add_(1).masked_fill_(overflow | grows, 0)
        return norm.masked_fill(overflow, 0)

    def _prepare_all(self) -> tuple[list[Tensor], list[Tensor]]:
        prepared = [layer.prepare(self.half) for layer in self.layers]
        return [kernel for kernel, _ in prepared], [u for _, u in prepared if u is not None]
