"""The training step. Shapes are fixed, chance is passed in and nothing is read back, so a CUDA graph can replay it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from distgan.conditions import kind_of
from distgan.config.batches import BatchPlan
from distgan.models.plain import PlainGenerator, each_of
from distgan.objectives.objective import Judged, Objective
from distgan.objectives.regularisers import GradientPenalty
from distgan.objectives.terms import Labelled, Pass, Statistics
from distgan.runtime.groups import BatchGroup
from distgan.runtime.ranks import Runtime
from distgan.training.averaging.profiles import kept_averages
from distgan.training.inputs import Reals, StepInputs
from distgan.training.replica import Replica


class Generated(NamedTuple):
    batch: Labelled
    z: Tensor


class Step:
    """`metric_sums` adds up the values that `metric_names` lists."""

    def __init__(self, objective: Objective, plan: BatchPlan, runtime: Runtime) -> None:
        self.objective, self.train, self.plan = objective, objective.settings.train, plan
        self.autocast = runtime.autocast
        self.statistics = len(Statistics._fields) * len(each_of(objective.discriminator))
        self.g = Replica("g", objective, plan.passes, 1 + len(objective.g_terms), runtime)
        self.d = Replica("d", objective, plan.passes, self.statistics + len(objective.d_terms), runtime)
        self.averages = self.g.flat.repeat(len(kept_averages(objective.settings)), 1)
        self.average = self.averages[0]
        d_names, g_names = [*Statistics._fields, *self.d.terms, "d_grad_norm"], ["g_loss", *self.g.terms, "g_grad_norm"]
        self.metric_names, self.metric_sums = d_names + g_names, self.g.flat.new_zeros(len(d_names + g_names))
        self._d_sums, self._g_sums = self.metric_sums.split([len(d_names), len(g_names)])
        self._zero = self.g.flat.new_zeros(())

        self.parts = [slice(start, start + plan.micro) for start in range(0, plan.local, plan.micro)]
        self.multiple = self.train.g_batch_multiple
        self.group = BatchGroup(plan.group_share, plan.group_ranks)
        self.g_group = BatchGroup(plan.group_share * self.multiple, plan.group_ranks)
        self.kind = kind_of(objective.generator.spec.condition)

    def due_terms(self, step: int) -> frozenset[str]:
        return frozenset(name for name, term in self.objective.terms.items() if step % term.every == 0)

    def __call__(self, inputs: StepInputs, step: int) -> None:
        """`train.d_steps` updates of D, then one of G. `step` steps are finished."""
        self.step, self.due = step, self.due_terms(step)
        self.g.prepare()
        d_steps = self.train.d_steps
        if self.train.reuse_fakes and d_steps == self.plan.passes == 1:  # otherwise the same fakes are made twice
            return self._on_one_batch_of_fakes(inputs)
        # G does not change between D's updates, so one forward pass makes all their fakes, if it keeps to BN groups.
        at_once = self.plan.passes == 1 and not isinstance(self.objective.generator, PlainGenerator)
        fakes = self._fakes_for_d(inputs, range(d_steps), self.parts[0]) if at_once else []
        for update in range(d_steps):
            self.d.prepare()
            for part in self.parts:
                fake = fakes[update] if fakes else self._fakes_for_d(inputs, range(update, update + 1), part)[0]
                real, draws = self._real(inputs.reals, update, part), inputs.for_d.augmentation[update, part]
                pixels = None if inputs.reals.pixels is None else inputs.reals.pixels[update, part]
                self._pass(self.d, self._d_loss(inputs, update, part), real, fake, draws.contiguous(), part, pixels)
            reduced = self.d.reduce()
            if update < d_steps - 1:
                self._update_d(reduced)

        # G's forward pass does not need D, so it runs while D's last gradient is on its way.
        if self.group.ranks > 1:  # but collectives of two process groups at once can deadlock NCCL
            reduced()
        first = self._fakes_for_g(inputs, self.parts[0])
        self._update_d(reduced)
        with self.d.held():
            for part in self.parts:
                fake = self._fakes_for_g(inputs, part) if part.start else first
                real, draws = self._real_for_g(inputs.reals, part), inputs.for_g.augmentation[0, self._wide(part)]
                self._pass(self.g, self.objective.g_loss, real, fake, draws, part)
        self._update_g(inputs.average_weights)

    def _on_one_batch_of_fakes(self, inputs: StepInputs) -> None:
        part, draws = self.parts[0], inputs.for_g.augmentation[0].contiguous()
        fake, real = self._fakes_for_g(inputs, part), self._real(inputs.reals, 0, part)
        with self.autocast():
            frozen = self.objective.frozen_features(fake.batch, draws[:, 0])
        cut_off, frozen_cut_off = tree_map_only(Tensor, Tensor.detach, (fake, frozen))
        pixels = None if inputs.reals.pixels is None else inputs.reals.pixels[0]
        self.d.prepare()
        self._pass(self.d, self._d_loss(inputs, 0, part, frozen_cut_off), real, cut_off, draws, part, pixels)
        self._update_d(self.d.reduce())
        with self.d.held():
            g_loss = functools.partial(self.objective.g_loss, frozen=frozen)
            self._pass(self.g, g_loss, self._real_for_g(inputs.reals, part), fake, draws, part)
        self._update_g(inputs.average_weights)

    def _d_loss(
        self, inputs: StepInputs, update: int, part: slice, frozen: Tensor | None = None
    ) -> Callable[..., Judged]:
        terms = (term for name, term in self.d.terms.items() if name in self.due)
        if not (sides := {term.on_real for term in terms if isinstance(term, GradientPenalty)}):
            return self.objective.d_loss if frozen is None else functools.partial(self.objective.d_loss, frozen=frozen)
        noise = None if inputs.penalty_noise is None else inputs.penalty_noise[update, part]
        return functools.partial(self.objective.penalised_d_loss, sides, noise)

    def _pass(
        self,
        replica: Replica,
        loss_of: Callable[..., Judged],
        real: Labelled,
        fake: Generated,
        draws: Tensor,
        part: slice,
        pixels: Tensor | None = None,
    ) -> None:
        """The adversarial loss and the terms that are due, on one micro-batch."""
        terms = replica.terms
        due = [name for name, term in terms.items() if name in self.due and not (term.of_weights and part.start)]
        group = self.objective.generator.bn_group = self.g_group if replica is self.g else self.group
        with self.autocast():
            judged = loss_of(real, fake.batch, draws)
        p = self.objective.make_pass(real, *fake, judged, draws, group, self.step, pixels)
        loss, means, *_ = judged
        values = {name: self._term(name, p) for name in due if not terms[name].differentiates}
        replica.accumulate(sum((terms[name].every * value for name, value in values.items()), loss))
        for name in (name for name in due if terms[name].differentiates):
            values[name] = self._term_alone(replica, name, p)
        replica.note(torch.cat([means, *(values.get(name, self._zero).detach()[None] for name in terms)]))

    def _term(self, name: str, p: Pass) -> Tensor:
        with self.autocast():
            value = self.objective.term(name, p)
        return value * self.plan.passes if self.objective.terms[name].of_weights else value

    def _term_alone(self, replica: Replica, name: str, p: Pass) -> Tensor:
        value = self._term(name, p)
        replica.accumulate(replica.terms[name].every * value)
        return value.detach()

    def _update_d(self, reduced: Callable[[], object]) -> None:
        reduced()
        norm = self.d.update()
        statistics, terms = self.d.report[: self.statistics], self.d.report[self.statistics :]
        self.objective.observe(statistics)
        values = torch.cat([statistics.view(len(Statistics._fields), -1).mean(1), terms, norm[None]])
        self._d_sums.add_(values, alpha=1 / self.train.d_steps)

    def _update_g(self, average_weights: Tensor) -> None:
        self.g.reduce()()
        norm = self.g.update()
        self.averages.lerp_(self.g.flat, average_weights)
        self._g_sums.add_(torch.cat([self.g.report, norm[None]]))

    @torch.no_grad()
    def _fakes_for_d(self, inputs: StepInputs, updates: range, part: slice) -> list[Generated]:
        fakes = inputs.for_d
        if fakes.conditions is None:
            conditions = [self._real_conditions(inputs.reals, update, part) for update in updates]
        else:
            conditions = [fakes.conditions[update, part] for update in updates]
        z = fakes.z[updates.start : updates.stop, part]
        with self.autocast():
            images = self.objective.generate(z.flatten(0, 1), torch.cat(conditions), self.group)
        return list(map(Generated, map(Labelled, images.chunk(len(updates)), conditions), z))

    def _fakes_for_g(self, inputs: StepInputs, part: slice) -> Generated:
        if inputs.for_g.conditions is None:
            conditions = self._repeated(self._real_conditions(inputs.reals, -1, part))
        else:
            conditions = inputs.for_g.conditions[0, self._wide(part)]
        z = inputs.for_g.z[0, self._wide(part)]
        with self.autocast():
            return Generated(Labelled(self.objective.generate(z, conditions, self.g_group), conditions), z)

    def _real(self, reals: Reals, update: int, part: slice) -> Labelled:
        pixels = reals.images[update, part]
        if pixels.is_floating_point():  # latents
            return Labelled(pixels.permute(0, 3, 1, 2), reals.conditions[update, part])
        if reals.flips is not None:
            pixels = torch.where(reals.flips[update, part, None, None, None], pixels.flip(2), pixels)
        images = pixels / 127.5 - 1 if reals.dither is None else (pixels + reals.dither[update, part]) / 128 - 1
        images = images.permute(0, 3, 1, 2)
        return Labelled(images, self.kind.of_images(images, reals.conditions[update, part]))

    def _real_for_g(self, reals: Reals, part: slice) -> Labelled:
        """The step's last batch; an empty batch where nothing would read them."""
        if self.objective.g_reads_reals:
            return Labelled(*map(self._repeated, self._real(reals, -1, part)))
        return Labelled(reals.images[-1, :0], reals.conditions[-1, :0])

    def _real_conditions(self, reals: Reals, update: int, part: slice) -> Tensor:
        return self._real(reals, update, part).labels if self.kind.spatial else reals.conditions[update, part]

    def _wide(self, part: slice) -> slice:
        """The part of G's batch that goes with a part of D's."""
        return slice(part.start * self.multiple, part.stop * self.multiple)

    def _repeated(self, batch: Tensor) -> Tensor:
        return batch[:, None].expand(-1, self.multiple, *batch.shape[1:]).flatten(0, 1)
