"""This rank's copy of a network under training: its prepared weights, and its gradient over all ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distgan.core.errors import UserError
from distgan.models.plain import bare
from distgan.models.spectral import power_iterations, weighted_layers
from distgan.objectives.objective import Objective
from distgan.objectives.terms import Term
from distgan.runtime.precision import HALF_DTYPES, widen
from distgan.runtime.ranks import Runtime
from distgan.training.optimisers import Optimisers

ALIGNMENT = 64  # elements; vectorised kernels want aligned inputs
SCALE_GROWS_AFTER = 2000
CLIP_EPS = 1e-6  # as in torch's clip_grad_norm_
NUDGE = 1e-4  # for the vector of a weight that starts at zero, which would stay zero itself

Prepared = tuple[list[Tensor], list[Tensor]]
"""Each layer's kernel; then each one's next left singular vector, and each one's largest singular value."""


class Replica:
    """The parameters that train are views of one flat tensor, so reducing and averaging are one operation each.

    An update is `prepare`, `accumulate` and `note` for each pass, `reduce`, then `update`. None reads from the device.
    `side` is "g" or "d", and `reported` the number of means that `note` gets.
    """

    def __init__(self, side: str, objective: Objective, passes: int, reported: int, runtime: Runtime) -> None:
        self.network = bare(objective.generator) if side == "g" else objective.discriminator
        self.terms = objective.g_terms if side == "g" else objective.d_terms
        self.runtime, self.clip = runtime, objective.settings.optim.clip
        self.half, self.channels_last = HALF_DTYPES.get(runtime.precision), objective.channels_last
        self.parameters = _trainable(side, self.network, self.terms, objective)
        self.layers = weighted_layers(self.network)
        self.weights = [layer.weight for layer in self.layers if layer.weight.requires_grad]
        self.others = [value for value in self.parameters.values() if all(value is not w for w in self.weights)]

        self.lengths = [-(-value.numel() // ALIGNMENT) * ALIGNMENT for value in self.parameters.values()]
        self.flat = next(iter(self.parameters.values())).new_zeros(sum(self.lengths))
        self.place_of = dict(zip(self.parameters.values(), self.views(self.flat).values(), strict=True))

        # A few means over the batch travel behind the gradient, which saves them a collective of their own.
        self.message = self.flat.new_zeros(len(self.flat) + reported)
        self.gradient, self.report = self.message.split([len(self.flat), reported])
        self.gradient_of = dict(zip(self.parameters.values(), self.views(self.gradient).values(), strict=True))
        self._attach()
        self.optimisers = Optimisers(side, objective.settings.optim, self.parameters)
        self.scaled = runtime.precision == "fp16"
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
        self._noted = False

    @property
    def nbytes(self) -> int:
        """Of the network, frozen parts too, with its gradient and Adam's two moments."""
        weights = sum(value.nbytes for value in self.network.state_dict().values())
        return weights + self.message.nbytes + 2 * self.flat.nbytes

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """A flat tensor cut into the parameters' shapes and layouts."""
        views = {}
        for (name, value), part in zip(self.parameters.items(), flat.split(self.lengths), strict=True):
            part = part[: value.numel()]
            if value.ndim == 4 and self.channels_last:
                views[name] = part.view(value.movedim(1, -1).shape).movedim(-1, 1)
            else:
                views[name] = part.view(value.shape)
        return views

    def state(self) -> dict[str, Tensor]:
        """What an update needs to go on, beside the weights and the optimisers' state."""
        scale = {"loss_scale": self.loss_scale, "updates_at_scale": self.updates_at_scale} if self.scaled else {}
        return scale | {f"probe.{index}": u for index, u in enumerate(self.probes)}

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

    def note(self, means: Tensor) -> None:
        """`report` averages them over the passes and the ranks."""
        self.report.addcmul_(means, self.share) if self._noted else torch.mul(means, self.share, out=self.report)
        self._noted = True

    def accumulate(self, loss: Tensor) -> None:
        """Add the gradient of one pass on this rank."""
        weight = self.share * self.loss_scale if self.scaled else self.share
        # The raw weights have a gradient of their own only where a plug-in computes with `layer.weight` itself.
        gradients = torch.autograd.grad(loss, self._leaves + self.others + self.weights, weight, allow_unused=True)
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
        torch._foreach_copy_(targets, [self._laid_out(gradient) for gradient in gradients])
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
        self._noted = False

    def update(self) -> Tensor:
        """Clip and step. Gives the gradient's norm before clipping; 0 for an overflow in fp16, which is skipped."""
        if self.scaled:
            self.gradient.div_(self.loss_scale)
        norm = torch.linalg.vector_norm(self.gradient)
        if self.clip:
            self.gradient.mul_((self.clip / (norm + CLIP_EPS)).clamp_max(1))
        overflow = ~norm.isfinite() if self.scaled else None
        self._attach()
        self.optimisers.step(overflow)
        self._attach()
        with torch.no_grad():
            self.constrain_all()
        if overflow is None:
            return norm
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

    def constrain_all(self) -> None:
        for layer in self.layers:
            if layer.weight.requires_grad:
                layer.constrain()

    def _attach(self) -> None:
        """Make each parameter and its gradient views of the flat tensors. A user's code may have assigned others."""
        for value, place in self.place_of.items():
            if value.data_ptr() != place.data_ptr():
                value.data = place.copy_(value.detach())
            value.grad = self.gradient_of[value]

    def _laid_out(self, gradient: Tensor) -> Tensor:
        """As in the flat tensor. With one gradient in another layout, each would be copied by a launch of its own."""
        if gradient.ndim == 4 and self.channels_last:
            return gradient.contiguous(memory_format=torch.channels_last)
        return gradient.to_dense().contiguous()


def _trainable(side: str, network: nn.Module, terms: dict[str, Term], objective: Objective) -> dict[str, nn.Parameter]:
    """A term's own parameters train with its network's."""
    of_g, of_d = (set(each.parameters()) for each in (objective.generator, objective.discriminator))
    if any(value.requires_grad for value in of_g & of_d):
        raise UserError("G and D share parameters that train. Give each its own, or freeze the shared ones.")
    names = {value: name for name, value in network.named_parameters()}
    for name, term in terms.items():
        names |= {value: f"terms.{name}.{key}" for key, value in term.named_parameters() if value not in of_g | of_d}
    trainable = {name: value for value, name in names.items() if value.requires_grad}
    kinds = {value.dtype for value in trainable.values()}
    if kinds != {torch.get_default_dtype()}:
        found = f"are {' and '.join(sorted(map(str, kinds)))}" if kinds else "are all frozen"
        raise UserError(
            f"The parameters of {side.upper()} {found}. It needs some with requires_grad, and those in float32; "
            "run.precision decides what it computes in."
        )
    return trainable


def _plus(total: Any, gradient: Tensor | None) -> Any:
    """None stands for zero."""
    if total is None or gradient is None:
        return gradient if total is None else total
    return widen(total) + gradient
