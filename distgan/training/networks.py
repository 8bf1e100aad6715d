"""A run's networks and terms at its start, and keeping their buffers equal on all ranks."""

import torch
from torch import Tensor, nn

from distgan.conditions import kind_of
from distgan.config.batches import plan_batches
from distgan.config.data import DataSpec
from distgan.config.plugin_code import plugin_names
from distgan.config.plugins import trust
from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.models.build import build_discriminator, build_generator
from distgan.models.discriminator import Discriminator
from distgan.models.families import model_spec
from distgan.models.generator import Generator
from distgan.models.plain import bare, each_of, plain_modules
from distgan.objectives.objective import Objective
from distgan.runtime.randomness import random_state_kept, seed_all
from distgan.runtime.ranks import Runtime
from distgan.training.fine_tuning import take_over_weights
from distgan.training.inputs import stream_seed
from distgan.training.planning.trials import ROUND, check_interface

CPU = torch.device("cpu")


def build_objective(settings: Settings, spec: DataSpec, runtime: Runtime, fresh: bool) -> Objective:
    """On the device, with the main rank's weights."""
    for name in plugin_names(settings).values():
        trust(name)
    with random_state_kept(CPU):
        seed_all(stream_seed(settings.run.seed, "weights"), CPU)
        generator = build_generator(settings.generator, spec, fresh and runtime.is_main, copy=False)
        discriminator = build_discriminator(settings.discriminator, spec, fresh and runtime.is_main, copy=False)
        if any(map(nn.parameter.is_lazy, [*generator.parameters(), *discriminator.parameters()])):
            blank = kind_of(spec.condition).blank(spec, ROUND)  # a first pass gives torch's lazy layers their shapes
            discriminator.cpu()(generator.cpu()(torch.zeros(ROUND, *generator.noise_shape(blank)), blank), blank)
        objective = Objective(generator, discriminator, settings, runtime.device)
    if fresh and settings.train.init_from:
        runtime.on_main(lambda: take_over_weights(generator, discriminator, settings, runtime.device))
    for tensor in _everything(objective).to(runtime.device).state_dict().values():
        if not torch.is_tensor(tensor):
            raise UserError("A checkpoint cannot hold what get_extra_state gives. Keep that state in a buffer.")
        runtime.broadcast(tensor)
    if settings.train.freeze_d_stages:
        if not isinstance(first := each_of(discriminator)[0], Discriminator):
            raise UserError("A plain module has no stages for train.freeze_d_stages. Use its requires_grad_(False).")
        first.trunk.stages[: settings.train.freeze_d_stages].requires_grad_(False)
    if plain := plain_modules(generator, discriminator):
        for module in plain:
            _wake(module, alone=module is bare(generator) or module is discriminator)
        check_interface(objective, runtime.device)
    return objective


def own_buffers(objective: Objective) -> list[Tensor]:
    """Of the layers that are not distgan's."""
    layers = (layer for layer in _everything(objective).modules() if not type(layer).__module__.startswith("distgan."))
    return [buffer for layer in layers for buffer in layer.buffers(recurse=False)]


def share_buffers(objective: Objective, runtime: Runtime) -> None:
    """As DDP does. distgan's own layers keep theirs equal without it."""
    buffers = own_buffers(objective) if runtime.world_size > 1 else []
    for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):
        alike = [buffer for buffer in buffers if buffer.dtype == dtype]
        runtime.broadcast(flat := torch.cat([buffer.flatten() for buffer in alike]))
        for buffer, part in zip(alike, flat.split([buffer.numel() for buffer in alike]), strict=True):
            buffer.data.copy_(part.view(buffer.shape))


def describe(settings: Settings, spec: DataSpec, world_size: int) -> str:
    plan, spec = plan_batches(settings.train, world_size), model_spec(settings, spec)
    with torch.device("meta"):
        generator = build_generator(settings.generator, spec, initialise=False)
        discriminator = build_discriminator(settings.discriminator, spec, initialise=False)
    Objective(generator, discriminator, settings, torch.device("meta"))  # for its checks of the settings
    g, d = (sum(value.numel() for value in network.parameters()) for network in (generator, discriminator))
    passes = f"{plan.passes} × {plan.micro}" if settings.train.micro_batch else "as few passes as fit"
    return (
        f"parameters: G {g:,}, D {d:,}\n"
        f"batch: {settings.train.batch_size} = {world_size} processes × {plan.local}, in {passes}; "
        f"BN groups of {plan.bn_group} on {plan.group_ranks} processes each"
    )


def _wake(module: nn.Module, alone: bool) -> None:
    """One that comes in eval mode, as from a loader, goes into training mode but for its frozen parts."""

    def is_frozen(part: nn.Module) -> bool:
        return {value.requires_grad for value in part.parameters()} == {False}

    if isinstance(module, torch.jit.ScriptModule):
        raise UserError("A TorchScript module cannot be trained here. Pass the module itself; distgan compiles it.")
    if module.training:
        return
    if alone and is_frozen(module) and isinstance(module, Generator | Discriminator):
        module.requires_grad_(True)
    for part in filter(is_frozen, module.train().modules()):
        part.eval()


def _everything(objective: Objective) -> nn.Module:
    return nn.ModuleList([objective.generator, objective.discriminator, *objective.terms.values()])
