"""The training step. Shapes are fixed, chance is passed in and nothing is read back, so a CUDA graph can replay it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from distgan.conditions.image import shrink
from distgan.config.batches import BatchPlan
from distgan.config.settings import Settings
from distgan.models.spectral import as_matrix
from distgan.objectives.regularisers import orthogonal_gradient
from distgan.runtime.groups import Group
from distgan.runtime.precision import autocast
from distgan.runtime.ranks import Runtime
from distgan.training.game import Game, Labelled
from distgan.training.inputs import Reals, StepInputs
from distgan.training.learner import Learner

D_METRICS = ("d_loss", "real_logit", "fake_logit", "real_sign", "d_grad_norm")
G_METRICS = ("g_loss", "g_grad_norm")


class Step:
    def __init__(self, game: Game, settings: Settings, plan: BatchPlan, precision: str, runtime: Runtime) -> None:
        self.game, self.settings, self.plan = game, settings, plan
        self.autocast = lambda: autocast(runtime.device, precision)
        self.g = Learner(game.generator, settings.optim, precision, plan.passes, runtime)
        self.d = Learner(game.discriminator, settings.optim, precision, plan.passes, runtime)
        self.average = self.g.flat.clone()
        self.metric_sums = self.g.flat.new_zeros(len(D_METRICS + G_METRICS))
        self.parts = [slice(start, start + plan.micro) for start in range(0, plan.local, plan.micro)]
        self.group = Group(plan.group_share, plan.group_ranks)
        self.multiple = settings.train.g_batch_multiple
        self.g_group = Group(plan.group_share * self.multiple, plan.group_ranks)
        self.spatial = game.generator.spec.condition.kind == "image"

    def __call__(self, inputs: StepInputs, penalise: bool) -> None:
        """`train.d_steps` updates of D, then one of G."""
        self.g.prepare()
        d_steps = self.settings.train.d_steps
        # G does not change between D's updates, so one forward pass makes all their fakes.
        fakes = self._fakes_for_d(inputs, range(d_steps), self.parts[0]) if self.plan.passes == 1 else []
        for update in range(d_steps):
            self.d.prepare()
            for part in self.parts:
                fake = fakes[update] if fakes else self._fakes_for_d(inputs, range(update, update + 1), part)[0]
                real = self._real(inputs.reals, update, part)
                self._d_pass(real, fake, inputs.for_d.augmentation[update, part], inputs.lecam_weight, penalise)
            reduced = self.d.reduce()
            if update < d_steps - 1:
                self._update_d(reduced, inputs)

        # G's forward pass does not need D, so it runs while D's last gradient is on its way.
        if self.group.ranks > 1:  # but collectives of two process groups at once can deadlock NCCL
            reduced()
        first = self._fakes_for_g(inputs, self.parts[0])
        self._update_d(reduced, inputs)
        with self.d.held():
            self._g_pass(inputs, self.parts[0], first)
            for part in self.parts[1:]:
                self._g_pass(inputs, part, self._fakes_for_g(inputs, part))
        self._update_g(inputs)

    def _d_pass(self, real: Labelled, fake: Labelled, draws: Tensor, lecam_weight: Tensor, penalise: bool) -> None:
        with self.autocast():
            loss, report = self.game.d_loss(real, fake, draws.contiguous(), lecam_weight, self.group)
        self.d.accumulate(loss, report)
        if penalise:
            self._penalty_pass(real, fake, draws)

    def _penalty_pass(self, real: Labelled, fake: Labelled, draws: Tensor) -> None:
        settings = self.settings.loss
        for gamma, batch, side in ((settings.r2, fake, 0), (settings.r1, real, 1)):
            if gamma:
                with sdpa_kernel(SDPBackend.MATH):  # flash attention has no second derivative
                    with self.autocast():
                        penalty = self.game.penalty(batch, draws[:, side])
                    self.d.accumulate(gamma * settings.penalty_every * penalty)

    def _g_pass(self, inputs: StepInputs, part: slice, fake: Labelled) -> None:
        real = None
        if self.game.adversarial.paired:
            images, _ = self._real(inputs.reals, -1, part)
            real = self._repeated(images), fake[1]
        with self.autocast():
            loss, report = self.game.g_loss(real, fake, inputs.for_g.augmentation[0, self._wide(part)], self.g_group)
        self.g.accumulate(loss, report)

    def _update_d(self, reduced: Callable[[], object], inputs: StepInputs) -> None:
        reduced()
        norm = self.d.update(inputs.d_rate)
        self.game.observe(self.d.report)
        values = torch.cat([self.d.report[: len(D_METRICS) - 1], norm[None]])
        self.metric_sums[: len(D_METRICS)].add_(values, alpha=1 / self.settings.train.d_steps)

    @torch.no_grad()
    def _regularise_g(self) -> None:
        for layer in self.g.layers:
            if layer is not getattr(self.game.generator, "embedding", None):
                term = orthogonal_gradient(as_matrix(layer.weight)) * self.g.loss_scale
                as_matrix(self.g.gradient_of[layer.weight]).add_(term, alpha=self.settings.loss.orthogonal)

    def _update_g(self, inputs: StepInputs) -> None:
        self.g.reduce()()
        if self.settings.loss.orthogonal:
            self._regularise_g()
        norm = self.g.update(inputs.g_rate)
        self.average.lerp_(self.g.flat, inputs.average_weight)
        self.metric_sums[len(D_METRICS) :].add_(torch.stack([self.g.report[0], norm]))

    @torch.no_grad()
    def _fakes_for_d(self, inputs: StepInputs, updates: range, part: slice) -> list[Labelled]:
        fakes = inputs.for_d
        if fakes.conditions is None:
            conditions = [self._real_conditions(inputs.reals, update, part) for update in updates]
        else:
            conditions = [fakes.conditions[update, part] for update in updates]
        z = fakes.z[updates.start : updates.stop, part].flatten(0, 1)
        with self.autocast():
            images = self.game.generate(z, torch.cat(conditions), self.group)
        return list(zip(images.chunk(len(updates)), conditions, strict=True))

    def _fakes_for_g(self, inputs: StepInputs, part: slice) -> Labelled:
        if inputs.for_g.conditions is None:
            conditions = self._repeated(self._real_conditions(inputs.reals, -1, part))
        else:
            conditions = inputs.for_g.conditions[0, self._wide(part)]
        with self.autocast():
            return self.game.generate(inputs.for_g.z[0, self._wide(part)], conditions, self.g_group), conditions

    def _real(self, reals: Reals, update: int, part: slice) -> Labelled:
        pixels = reals.images[update, part]
        if reals.flips is not None:
            pixels = torch.where(reals.flips[update, part, None, None, None], pixels.flip(2), pixels)
        images = pixels / 127.5 - 1 if reals.dither is None else (pixels + reals.dither[update, part]) / 128 - 1
        images = images.permute(0, 3, 1, 2)
        return images, shrink(images) if self.spatial else reals.conditions[update, part]

    def _real_conditions(self, reals: Reals, update: int, part: slice) -> Tensor:
        return self._real(reals, update, part)[1] if self.spatial else reals.conditions[update, part]

    def _wide(self, part: slice) -> slice:
        """The part of G's batch that goes with a part of D's."""
        return slice(part.start * self.multiple, part.stop * self.multiple)

    def _repeated(self, batch: Tensor) -> Tensor:
        return batch[:, None].expand(-1, self.multiple, *batch.shape[1:]).flatten(0, 1)
