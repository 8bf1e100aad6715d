"""Whether a plug-in lets the samples of a pass act on each other, so that the size of a pass matters."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from distgan.config.plugin_code import plugin_names
from distgan.models.build import blank_conditions
from distgan.runtime.groups import Group
from distgan.training.game import Game
from distgan.training.planning.footprint import trial_copy

GROUP = 2


def mixing_part(game: Game, device: torch.device) -> str | None:
    """What takes statistics across BN groups, such as a minibatch deviation. `game` stays as it is."""
    for layer in (*game.generator.modules(), *game.discriminator.modules()):
        if isinstance(layer, _BatchNorm) and layer.training:  # behind a gate that starts at zero, no trial shows it
            return f"torch's {type(layer).__name__}"
    if not plugin_names(game.settings).keys() - {"loss.adversarial"}:
        return None
    spec, count = game.generator.spec, 2 * GROUP
    conditions = blank_conditions(spec, count).to(device)
    z, images = (
        torch.randn(count, *shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        for shape in (game.generator.noise_shape(conditions), (spec.channels, spec.size, spec.size))
    )
    with trial_copy(game, device) as trial:
        if _crosses_groups(trial.generator(z, conditions, Group(GROUP)), z):
            return "your generator"
        return "your discriminator" if _crosses_groups(trial.discriminator(images, conditions), images) else None


def _crosses_groups(outputs: Tensor, inputs: Tensor) -> bool:
    [gradient] = torch.autograd.grad(outputs[0].sum(), inputs, materialize_grads=True)
    return bool(gradient[GROUP:].nan_to_num().any())
