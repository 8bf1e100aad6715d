"""A run's networks and all their state, advanced one step at a time."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from distgan.conditions import kind_of
from distgan.conditions.kinds import shrink
from distgan.config.batches import plan_batches
from distgan.config.data import DataSpec
from distgan.config.plugin_code import plugin_names
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.data.loading.prior import ConditionPrior
from distgan.models.families import model_spec
from distgan.models.generator import Generator
from distgan.models.plain import bare, copy_of
from distgan.objectives import schedules
from distgan.runtime.groups import neighbours
from distgan.runtime.randomness import seed_all
from distgan.runtime.ranks import Runtime
from distgan.runtime.tuning import tune_device
from distgan.training.averaging.profiles import kept_averages
from distgan.training.averaging.statistics import Conditions, refit
from distgan.training.compilation import STEPS_BEFORE_CAPTURE, GraphedStep, buffers_saved_as_copies, compile_step
from distgan.training.fine_tuning import g_warmup_factor
from distgan.training.inputs import InputMaker, StepInputs, stream_seed
from distgan.training.networks import build_objective, share_buffers
from distgan.training.outputs.checkpoint import part_of
from distgan.training.planning.choices import choose
from distgan.training.planning.trials import takes_channels_last
from distgan.training.step import Step

KEPT_SMALL_IMAGES = 256


class Trainer:
    """`recorded` holds the `choices` of an earlier start; a resume passes them, and then calls `load_state`.

    `steered` says that callbacks may change Python values which the user's code reads.
    """

    def __init__(
        self,
        settings: Settings,
        spec: DataSpec,
        prior: ConditionPrior,
        runtime: Runtime,
        recorded: Mapping[str, Any] | None = None,
        steered: bool = False,
    ) -> None:
        self.settings, self.spec = settings, model_spec(settings, spec)
        kind = kind_of(self.spec.condition)
        self.prior = ConditionPrior() if kind.spatial else prior
        self.plan = plan_batches(settings.train, runtime.world_size)
        self.step = 0
        self.has_own_code = bool(plugin_names(settings))
        tune_device(runtime.device, settings.run.deterministic)
        self.objective = objective = build_objective(settings, self.spec, runtime, fresh=recorded is None)
        self.generator, self.discriminator = objective.generator, objective.discriminator
        if self.plan.group_ranks > 1:
            neighbours(self.plan.group_ranks)

        objective.channels_last = takes_channels_last(objective, runtime.device)
        self.choices = choose(objective, self.plan, runtime, recorded or {}, graphs=not (steered and self.has_own_code))
        self.runtime = runtime = runtime.with_precision(self.choices["precision"])
        self.plan = dataclasses.replace(self.plan, micro=self.choices["micro_batch"])
        self.core = Step(objective, self.plan, runtime)
        self._run: Callable[[StepInputs, int], None] = self.core
        if self.choices["execution"] != "eager":
            if runtime.is_main:
                notify("Compiling during the first step, which can take minutes. Later starts reuse the result.")
            compile_step(self.core, runtime)
        if self.choices["execution"] == "graph":
            self._run = GraphedStep(self.core, runtime)
        blank = kind.blank(self.spec, KEPT_SMALL_IMAGES).to(runtime.device)
        noise_shape = self.generator.noise_shape(blank)
        self.make_inputs = InputMaker(settings, self.spec, prior, noise_shape, objective.adversarial.paired, runtime)
        self._calls: Counter[frozenset[str]] = Counter()
        self._steps_summed = torch.zeros((), dtype=torch.int64)
        # Super-resolution has no prior to take standing statistics on, so it keeps its last real conditions.
        self._small_images = blank if kind.spatial else None

    @property
    def warming_up(self) -> bool:
        """The next step may compile, search for kernels or capture."""
        return self._calls[self.core.due_terms(self.step)] <= STEPS_BEFORE_CAPTURE

    def advance(self, images: Tensor, conditions: Tensor, pixels: Tensor | None = None) -> None:
        """One step on this rank's item of the stream: uint8 (D steps, samples, H, W, C) or latents, and conditions."""
        self._follow_schedules()
        if self.has_own_code:  # so that dropout and the like need no stored state
            seed_all(
                stream_seed(self.settings.run.seed, f"rank {self.runtime.rank} step {self.step}"), self.runtime.device
            )
        for term in self.objective.terms.values():
            term.begin_step(self.step)
        with nullcontext() if self.choices["execution"] == "eager" else buffers_saved_as_copies(self.objective):
            self._run(self.make_inputs(self.step, images, conditions, pixels), self.step)
        if self.has_own_code:
            share_buffers(self.objective, self.runtime)
        if self._small_images is not None:
            new = shrink(images.flatten(0, 1)[:KEPT_SMALL_IMAGES].permute(0, 3, 1, 2) / 127.5 - 1)
            older = self._small_images if self.step else new.repeat(KEPT_SMALL_IMAGES // len(new), 1, 1, 1)
            self._small_images.copy_(torch.cat([new, older])[:KEPT_SMALL_IMAGES])
        self._calls[self.core.due_terms(self.step)] += 1
        self._steps_summed += 1
        self.step += 1

    def take_metrics(self, reset: bool = True) -> dict[str, float]:
        """Means over all ranks and over the steps since the last reset. It waits for the device."""
        core, terms = self.core, self.objective.terms
        steps, metrics = range(self.step - int(self._steps_summed), self.step), {}
        for name, total in zip(core.metric_names, core.metric_sums.cpu(), strict=True):
            if count := sum(step % terms[name].every == 0 for step in steps) if name in terms else len(steps):
                metrics[name] = (total / count).item()
        for name, replica in (("g", core.g), ("d", core.d)):
            if replica.layers:
                metrics[f"{name}_sigma_max"] = replica.sigmas.max().item()
            metrics[f"{name}_lr"] = replica.optimisers.rate
            if replica.scaled:
                metrics[f"{name}_loss_scale"] = replica.loss_scale.item()
        metrics |= schedules.burn_in_values(self.settings, max(0, self.step - 1))
        if self.settings.augment.adaptive or (self.settings.augment.policy and self.settings.burn_in.images):
            metrics["augment_probability"] = self.objective.augment.probability.item()
        if reset:
            core.metric_sums.zero_()
            self._steps_summed.zero_()
        return metrics

    def state(self) -> dict[str, Tensor]:
        """All that a resume needs but the `frozen` weights. The main rank's serves them all."""
        optimisers = {"g_optimiser": self.core.g.optimisers.state(), "d_optimiser": self.core.d.optimisers.state()}
        return {name: value.detach() for name, value in self._live().items() if not _is_frozen(value)} | prefixed(
            optimisers
        )

    def frozen(self) -> dict[str, Tensor]:
        return {name: value.detach() for name, value in self._live().items() if _is_frozen(value)}

    @torch.no_grad()
    def load_state(self, tensors: Mapping[str, Tensor], step: int) -> None:
        """State that only new settings call for, such as a loss scale, starts afresh."""
        for prefix, module in self._modules().items():
            _take_stored_shapes(module, prefix, tensors, self.runtime.device)
        for name, live in self._live().items():
            fits = name in tensors and tensors[name].shape == live.shape
            if fits:
                live.copy_(tensors[name])
            elif name.startswith(("generator.", "discriminator.")):
                raise UserError(f"The checkpoint's {name} does not fit the networks. Has a plug-in been edited?")
        for label, weights in self.averages().items():
            for name, value in weights.items():
                if f"{label}.{name}" not in tensors:  # a new average, or a weight that was frozen so far
                    value.copy_(self.core.g.parameters[name])
        self.core.g.optimisers.load_state(part_of(tensors, "g_optimiser"))
        self.core.d.optimisers.load_state(part_of(tensors, "d_optimiser"))
        self.step = step

    def synchronise(self) -> None:
        """Make sure that the replicas are still equal to the bit."""
        if self.runtime.world_size == 1:
            return
        flats = (self.core.g.flat, self.core.d.flat)
        digests = self.runtime.gather([flat.nan_to_num().view(torch.int32).sum().item() for flat in flats])
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise UserError(
                f"The weights on ranks {others} differ from rank 0's. Unless a callback changed them, that points to "
                "faulty or unlike hardware. Run the same command on other nodes to go on from the last checkpoint."
            )

    @property
    def standing_conditions(self) -> Conditions:
        return self.prior if self._small_images is None else self._small_images

    def averages(self) -> dict[str, dict[str, Tensor]]:
        return dict(zip(kept_averages(self.settings), map(self.core.g.views, self.core.averages), strict=True))

    def averaged_generator(self) -> Generator:
        """A frozen copy with the averaged weights, and with spectral vectors and BN statistics that fit them."""
        generator, averaged = copy_of(self.generator), self.core.g.views(self.core.average)
        generator.bn_group = None
        with torch.no_grad():
            for name, value in bare(generator).named_parameters():
                value.copy_(averaged.get(name, value))
        stale = not torch.equal(self.core.average, self.core.g.flat)
        refit(generator, self.settings, self.standing_conditions, self.runtime, stale)
        return generator

    def _follow_schedules(self) -> None:
        settings, last_beta2 = self.settings, schedules.last_beta2(self.settings)
        for replica in (self.core.g, self.core.d):
            waiting = g_warmup_factor(settings, self.step) if replica is self.core.g else 1
            replica.optimisers.begin_step(self.step, waiting * schedules.rate_factor(settings, self.step))
            if last_beta2 != settings.optim.betas[1]:
                replica.optimisers.set_beta2(schedules.beta2(settings, self.step), last_beta2)
        if settings.burn_in.images and not settings.augment.adaptive:
            self.objective.augment.probability.fill_(settings.augment.probability * schedules.rise(settings, self.step))

    def _modules(self) -> dict[str, nn.Module]:
        terms = {f"terms.{name}": term for name, term in self.objective.terms.items()}
        return {"generator": bare(self.generator), "discriminator": self.discriminator, **terms}

    def _live(self) -> dict[str, Tensor]:
        core, objective = self.core, self.objective
        sums = {f"sum.{name}": total for name, total in zip(core.metric_names, core.metric_sums, strict=True)}
        return prefixed(
            {
                **{name: module.state_dict(keep_vars=True) for name, module in self._modules().items()},
                **self.averages(),
                "g_optimiser": core.g.state(),
                "d_optimiser": core.d.state(),
                "augment": objective.augment.state_dict(),
                "metrics": sums | {"steps": self._steps_summed},
                "standing": {} if self._small_images is None else {"conditions": self._small_images},
            }
        )


def prefixed(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def _take_stored_shapes(module: nn.Module, prefix: str, tensors: Mapping[str, Tensor], device: torch.device) -> None:
    """A user's buffer may start as None, or grow."""
    for path, layer in module.named_modules(prefix=prefix):
        for name, live in layer._buffers.items():
            stored = tensors.get(f"{path}.{name}")
            if stored is not None and (live is None or live.shape != stored.shape):
                setattr(layer, name, stored.to(device, copy=True))


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad
