"""A run's networks and all their state, advanced one step at a time."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distgan.conditions.image import shrink
from distgan.config.batches import plan_batches
from distgan.config.data import DataSpec
from distgan.config.plugins import trust
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.data.loading.prior import ConditionPrior
from distgan.models.build import blank_conditions, build_discriminator, build_generator, model_spec
from distgan.models.generator import Generator
from distgan.models.normalisation import take_standing_statistics
from distgan.models.spectral import converge_spectral_vectors
from distgan.runtime.groups import neighbours
from distgan.runtime.precision import autocast
from distgan.runtime.ranks import Runtime
from distgan.runtime.tuning import tune_device
from distgan.training.compilation import STEPS_BEFORE_CAPTURE, GraphedStep, compile_step
from distgan.training.fine_tuning import take_over_weights
from distgan.training.game import Game
from distgan.training.inputs import InputMaker, StepInputs, rate_factor, stream_seed
from distgan.training.planning.choices import choose
from distgan.training.step import D_METRICS, G_METRICS, Step

MAX_STANDING_BATCH = 64
KEPT_SMALL_IMAGES = 256


def describe(settings: Settings, spec: DataSpec, world_size: int) -> str:
    plan, spec = plan_batches(settings.train, world_size), model_spec(settings, spec)
    with torch.device("meta"):
        generator = build_generator(settings.generator, spec, initialise=False)
        discriminator = build_discriminator(settings.discriminator, spec, initialise=False)
    Game(generator, discriminator, settings, torch.device("meta"))  # for its checks of the settings
    g, d = (sum(value.numel() for value in network.parameters()) for network in (generator, discriminator))
    passes = f"{plan.passes} × {plan.micro}" if settings.train.micro_batch else "as few passes as fit"
    return (
        f"parameters: G {g:,}, D {d:,}\n"
        f"batch: {settings.train.batch_size} = {world_size} processes × {plan.local}, in {passes}; "
        f"BN groups of {plan.bn_group} on {plan.group_ranks} processes each"
    )


class Trainer:
    """`recorded` holds the `choices` of an earlier start; a resume passes them, and then calls `load_state`."""

    def __init__(
        self,
        settings: Settings,
        spec: DataSpec,
        prior: ConditionPrior,
        runtime: Runtime,
        recorded: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings, self.runtime, self.spec = settings, runtime, model_spec(settings, spec)
        self.prior = ConditionPrior() if self.spec.condition.kind == "image" else prior
        self.plan = plan_batches(settings.train, runtime.world_size)
        self.step = 0
        tune_device(runtime.device, settings.run.deterministic)
        self._build_networks(fresh=recorded is None)
        game = Game(self.generator, self.discriminator, settings, runtime.device)
        if self.plan.group_ranks > 1:
            neighbours(self.plan.group_ranks)

        self.choices = choose(game, self.plan, runtime, recorded or {})
        self.plan = dataclasses.replace(self.plan, micro=self.choices["micro_batch"])
        self.core = Step(game, settings, self.plan, self.choices["precision"], runtime)
        self._run: Callable[[StepInputs, bool], None] = self.core
        if self.choices["execution"] != "eager":
            if runtime.is_main:
                notify("Compiling during the first step, which can take minutes. Later starts reuse the result.")
            compile_step(self.core, runtime.device, settings.run.deterministic)
        if self.choices["execution"] == "graph":
            self._run = GraphedStep(self.core, runtime)
        blank = blank_conditions(self.spec, KEPT_SMALL_IMAGES).to(runtime.device)
        noise_shape = self.generator.noise_shape(blank)
        self.make_inputs = InputMaker(settings, self.spec, prior, noise_shape, game.adversarial.paired, runtime)
        self._calls = {False: 0, True: 0}
        self._steps_summed = torch.zeros((), dtype=torch.int64)
        # Super-resolution has no prior to take standing statistics on, so it keeps its last real conditions.
        self._small_images = blank if self.spec.condition.kind == "image" else None

    @property
    def warming_up(self) -> bool:
        """The next step may compile, search for kernels or capture."""
        return self._calls[self._penalises()] <= STEPS_BEFORE_CAPTURE

    def advance(self, images: Tensor, conditions: Tensor) -> None:
        """One step on this rank's uint8 images, (D steps, samples, H, W, C), and their conditions."""
        penalise = self._penalises()
        self._run(self.make_inputs(self.step, images, conditions), penalise)
        if self._small_images is not None:
            new = shrink(images.flatten(0, 1)[:KEPT_SMALL_IMAGES].permute(0, 3, 1, 2) / 127.5 - 1)
            older = self._small_images if self.step else new.repeat(KEPT_SMALL_IMAGES // len(new), 1, 1, 1)
            self._small_images.copy_(torch.cat([new, older])[:KEPT_SMALL_IMAGES])
        self._calls[penalise] += 1
        self._steps_summed += 1
        self.step += 1

    def take_metrics(self, reset: bool = True) -> dict[str, float]:
        """Means over all ranks and over the steps since the last reset. It waits for the device."""
        core, factor = self.core, rate_factor(self.settings, self.step - 1)
        metrics = dict(zip(D_METRICS + G_METRICS, (core.metric_sums.cpu() / self._steps_summed).tolist(), strict=True))
        for name, learner, rate in (("g", core.g, self.settings.optim.g_lr), ("d", core.d, self.settings.optim.d_lr)):
            metrics[f"{name}_sigma_max"] = learner.sigmas.max().item() if learner.layers else 0.0
            metrics[f"{name}_lr"] = rate * factor
            if learner.scaled:
                metrics[f"{name}_loss_scale"] = learner.loss_scale.item()
        if self.settings.augment.adaptive:
            metrics["augment_probability"] = core.game.probability.item()
        if reset:
            core.metric_sums.zero_()
            self._steps_summed.zero_()
        return metrics

    def state(self) -> dict[str, Tensor]:
        """Live views of all that a resume needs. The main rank's serves them all."""
        core = self.core
        parts = {
            "generator": self.generator.state_dict(),
            "discriminator": self.discriminator.state_dict(),
            "average": core.g.views(core.average),
            "g_optimiser": core.g.state(),
            "d_optimiser": core.d.state(),
            "game": core.game.state(),
            "metrics": {"sums": core.metric_sums, "steps": self._steps_summed},
            "standing": {} if self._small_images is None else {"conditions": self._small_images},
        }
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def load_state(self, tensors: Mapping[str, Tensor], step: int) -> None:
        """State that only new settings call for, such as a loss scale, starts afresh."""
        for name, live in self.state().items():
            if name in tensors or name.startswith(("generator.", "discriminator.", "average.")):
                if name not in tensors or tensors[name].shape != live.shape:
                    raise UserError(f"The checkpoint's {name} does not fit the networks. Has a plug-in been edited?")
                live.copy_(tensors[name])
        self.step = step

    def synchronise(self) -> None:
        """Make sure that the replicas are still equal to the bit."""
        if self.runtime.world_size == 1:
            return
        flats = (self.core.g.flat, self.core.d.flat)
        digests = self.runtime.gather([flat.nan_to_num().view(torch.int32).sum().item() for flat in flats])
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise UserError(
                f"The weights on ranks {others} differ from rank 0's, which points to faulty or unlike hardware. "
                "Run the same command on other nodes to go on from the last checkpoint."
            )

    def averaged_generator(self) -> Generator:
        """A frozen copy with the averaged weights, and with spectral vectors and BN statistics that fit them."""
        generator = copy.deepcopy(self.generator)
        with torch.no_grad():
            for name, value in self.core.g.views(self.core.average).items():
                generator.get_parameter(name).copy_(value)
        converge_spectral_vectors(generator)
        with autocast(self.runtime.device, self.choices["precision"]):
            take_standing_statistics(generator.freeze(), self._standing_batches())
        return generator

    def _standing_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        random = torch.Generator().manual_seed(stream_seed(self.settings.run.seed, "standing"))
        count, small = min(self.plan.bn_group, MAX_STANDING_BATCH), self._small_images
        for _ in range(self.settings.snapshot.standing_batches):
            if small is None:
                conditions = self.prior.draw(count, random)
            else:
                conditions = small[torch.randperm(len(small), generator=random)[:count]]
            z = torch.randn(len(conditions), *self.generator.noise_shape(conditions), generator=random)
            yield z.to(self.runtime.device), conditions.to(self.runtime.device)

    def _build_networks(self, fresh: bool) -> None:
        settings, runtime = self.settings, self.runtime
        for name in (settings.generator.architecture, settings.discriminator.architecture, settings.discriminator.head):
            trust(name)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(stream_seed(settings.run.seed, "weights"))
            self.generator = build_generator(settings.generator, self.spec, fresh and runtime.is_main)
            self.discriminator = build_discriminator(settings.discriminator, self.spec, fresh and runtime.is_main)
            if any(map(nn.parameter.is_lazy, [*self.generator.parameters(), *self.discriminator.parameters()])):
                blank = blank_conditions(self.spec, 2)  # a first pass gives torch's lazy layers their shapes
                self.discriminator(self.generator(torch.zeros(2, *self.generator.noise_shape(blank)), blank), blank)
        if fresh and settings.train.init_from:
            runtime.on_main(lambda: take_over_weights(self.generator, self.discriminator, settings))
        for tensor in nn.ModuleList([self.generator, self.discriminator]).to(runtime.device).state_dict().values():
            runtime.broadcast(tensor)
        self.discriminator.trunk.stages[: settings.train.freeze_d_stages].requires_grad_(False)

    def _penalises(self) -> bool:
        loss = self.settings.loss
        return bool(loss.r1 or loss.r2) and self.step % loss.penalty_every == 0
