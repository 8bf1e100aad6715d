"""What a user's networks do, found out on copies and a few blank samples."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from distgan.conditions import kind_of
from distgan.config.loading import with_values
from distgan.config.plugin_code import plugin_names
from distgan.core.errors import UserError, first_line
from distgan.models.plain import bare, copy_of, each_of, plain_modules
from distgan.objectives.adversarial import LOSSES
from distgan.objectives.objective import Objective
from distgan.runtime.groups import BatchGroup
from distgan.runtime.randomness import random_state_kept

ROUND = 4  # samples that suit a minibatch deviation
GROUP = 2
_WITHOUT_OWN = {"loss.d_terms": {}, "loss.g_terms": {}, "optim.g_optimizer": "Adam", "optim.d_optimizer": "Adam"}


@contextmanager
def trial_copy(objective: Objective, device: torch.device) -> Iterator[Objective]:
    """For passes that leave no trace, and compile and tune nothing. A user's terms and optimisers never see them."""
    uncompiled = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with uncompiled, random_state_kept(device), torch.backends.cudnn.flags(True, benchmark=False):
        networks = copy_of(objective.generator), copy_of(objective.discriminator)
        trial = Objective(*networks, with_values(objective.settings, _WITHOUT_OWN), device)
        trial.channels_last = objective.channels_last
        yield trial


def check_interface(objective: Objective, device: torch.device) -> None:
    """That plain modules fit the data."""
    spec = objective.generator.spec
    z, images, labels = _inputs(objective, device)
    with trial_copy(objective, device) as trial:
        calls = [("G(z, labels)", bare(trial.generator), z)]
        calls += [("D(images, labels)", each, images) for each in each_of(trial.discriminator)]
        for call, network, first in calls:
            name = f"{type(network).__name__}, called as {call},"
            try:
                output = network(first, labels)
            except (TypeError, RuntimeError, IndexError, ValueError) as error:
                raise UserError(
                    f"{name} fails on {tuple(first.shape)}: {first_line(error)}. The data has images of "
                    f"{spec.channels}×{spec.size}×{spec.size} and {kind_of(spec.condition)}."
                ) from error
            found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            if first is z and found != images.shape:
                raise UserError(
                    f"{name} gives {found} for data of {tuple(images.shape)}. Change it, or data.size or data.channels."
                )
            if found[:1] != (ROUND,):
                raise UserError(f"{name} gives {found} for {ROUND} images. It must give logits, (N,) or (N, K).")
            if first is images and objective.settings.loss.adversarial in LOSSES and _ends_in_sigmoid(output):
                raise UserError(
                    f"{name} ends in a sigmoid, and the losses take logits. Leave it out, and set "
                    "loss.adversarial=softplus for the same loss."
                )


def takes_channels_last(objective: Objective, device: torch.device) -> bool:
    """`view` fails on such tensors. Terms and optimisers are not tried, so with a user's the answer is no."""
    own = plugin_names(objective.settings)
    if any(key.startswith(tuple(_WITHOUT_OWN)) for key in own):
        return False
    if not plain_modules(objective.generator, objective.discriminator):
        return True
    z, images, labels = _inputs(objective, device)
    with trial_copy(objective, device) as trial:
        for value in (*trial.generator.parameters(), *trial.discriminator.parameters(), images):
            if value.ndim == 4:
                value.data = value.data.to(memory_format=torch.channels_last)
        try:
            (trial.generator(z, labels).sum() + trial.discriminator(images, labels).sum()).backward()
        except RuntimeError:
            return False
    return True


def mixing_part(objective: Objective, device: torch.device) -> str | None:
    """What takes statistics across BN groups, such as a minibatch deviation, so that the size of a pass matters."""
    for layer in (*objective.generator.modules(), *objective.discriminator.modules()):
        if isinstance(layer, _BatchNorm) and layer.training:  # behind a gate that starts at zero, no trial shows it
            return f"torch's {type(layer).__name__}"
    if not any(key.startswith(("generator", "discriminator")) for key in plugin_names(objective.settings)):
        return None
    z, images, labels = _inputs(objective, device)
    with trial_copy(objective, device) as trial:
        if _crosses_groups(trial.generator(z, labels, BatchGroup(GROUP)), z):
            return "your generator"
        return "your discriminator" if _crosses_groups(trial.discriminator(images, labels), images) else None


def _inputs(objective: Objective, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """z, images and labels, which are of the last class."""
    spec, kind = objective.generator.spec, kind_of(objective.generator.spec.condition)
    labels = kind.blank(spec, ROUND).to(device) + (len(kind.names) - 1) * kind.has_classes
    z, images = (
        torch.randn(ROUND, *shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        for shape in (objective.generator.noise_shape(labels), (spec.channels, spec.size, spec.size))
    )
    return z, images, labels


def _ends_in_sigmoid(logits: Tensor) -> bool:
    node = logits.grad_fn
    while node and node.name().startswith(("View", "Squeeze", "Select", "Reshape", "UnsafeView")):
        node = node.next_functions[0][0]
    return bool(node and node.name().startswith("Sigmoid"))


def _crosses_groups(outputs: Tensor, inputs: Tensor) -> bool:
    [gradient] = torch.autograd.grad(outputs[0].sum(), inputs, materialize_grads=True)
    return bool(gradient[GROUP:].nan_to_num().any())
