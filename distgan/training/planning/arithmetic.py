"""How much arithmetic a training step does, counted without doing it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.config.loading import with_values
from distgan.config.settings import Settings
from distgan.models.build import build_discriminator, build_generator
from distgan.models.families import model_spec
from distgan.objectives.objective import Judged, Objective
from distgan.objectives.terms import Labelled
from distgan.runtime.groups import BatchGroup

_LEFT_OUT = {
    "augment.policy": (),
    "augment.adaptive": False,
    "loss.alignment": 0,
    "loss.d_terms": {},
    "loss.g_terms": {},
}


def step_flops(settings: Settings, data: DataSpec) -> float:
    """Of the networks' folded convolutions and matrix products, with R1 and R2 but without recomputation."""
    train, loss, meta = settings.train, settings.loss, torch.device("meta")
    spec = model_spec(settings, data)
    with meta:
        generator = build_generator(settings.generator, spec, initialise=False)
        discriminator = build_discriminator(settings.discriminator, spec, initialise=False)
        labels = kind_of(spec.condition).blank(spec, train.batch_size)
        z = torch.zeros(train.batch_size, *generator.noise_shape(labels))
        real = Labelled(torch.zeros(train.batch_size, spec.channels, spec.size, spec.size), labels)
        draws = torch.zeros(train.batch_size, 2, 0)
    objective = Objective(generator, discriminator, with_values(settings, _LEFT_OUT), meta)
    of_g = set(generator.parameters())
    trained = [value for value in (*of_g, *discriminator.parameters()) if value.requires_grad]

    def update(loss_of: Callable[..., Judged], of_generator: bool) -> int:
        for value in trained:
            value.requires_grad_(value in of_g if of_generator else value not in of_g)
        with _Counter() as counter:
            fakes = objective.generate(z, labels, BatchGroup(len(z), 1))
            loss_of(real, Labelled(fakes, labels), draws).loss.backward()
        return counter.flops

    for_d: float = update(objective.d_loss, False)
    if sides := {on_real for on_real, gamma in ((True, loss.r1), (False, loss.r2)) if gamma}:
        noise = real.images if loss.penalty == "difference" else None
        penalised = update(functools.partial(objective.penalised_d_loss, sides, noise), False)
        for_d += (penalised - for_d) / loss.penalty_every
    return train.d_steps * for_d + train.g_batch_multiple * update(objective.g_loss, True)


class _Counter(TorchDispatchMode):
    """torch's own fails in a penalty's backward pass, and forgets the groups in the gradient of a convolution."""

    flops = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **(options or {}))
        if operator is torch.ops.aten.convolution_backward.default:
            y, x, weight, *_, transposed, _, _, wanted = arguments
            places = (x if transposed else y)[:, 0].numel()
            self.flops += 2 * places * weight.numel() * sum(wanted[:2])
        elif formula := flop_registry.get(operator.overloadpacket):
            self.flops += formula(*arguments, **(options or {}), out_val=result)
        return result
