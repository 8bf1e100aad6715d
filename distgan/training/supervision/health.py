"""Noticing that a run has diverged, or that classes have collapsed."""

import math
import time
from collections import deque

import torch
import torch.nn.functional as F
from torch import Tensor

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.core.errors import UserError
from distgan.data.loading.prior import ConditionPrior
from distgan.data.loading.stream import pictures_of
from distgan.models.generator import Generator
from distgan.sampling.generation import noise


class Diverged(UserError):
    """The run must not go on, nor be saved."""


def check_metrics(metrics: dict[str, float], max_loss: float) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise Diverged(f"{name} is {value}")
        if name.endswith("_loss") and abs(value) > max_loss:
            raise Diverged(f"{name} is {value:.3g}, beyond train.max_loss={max_loss:g}")


def check_tensors(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        # The extremes show any NaN or infinity, in one pass and without a mask as large as the tensor.
        if tensor.is_floating_point() and tensor.numel() and not all(map(math.isfinite, tensor.aminmax())):
            raise Diverged(f"{name} is not finite")


class CollapseAlarm:
    """Compares how much each class's samples vary with how much its real images do."""

    SIDE = 8
    SAMPLES = 6
    BATCH = 48
    OBSERVED = 256
    SECONDS = 20
    """For one look. Classes that it does not reach keep their last verdict, and come first the next time."""
    SHARE = 0.15
    """A class has collapsed when its samples' standard deviation is below this share of the real one."""
    GREY_LEVEL = 2 / 255
    """A class whose real images vary by less has no variety to lose."""

    def __init__(self, spec: DataSpec, prior: ConditionPrior, device: torch.device) -> None:
        self._kind, self._device = kind_of(spec.condition), device
        self._names = spec.condition.names if self._kind.has_classes else ("all samples",)
        self._counts = torch.zeros(len(self._names), dtype=torch.float64)
        self._sums = torch.zeros(len(self._names), spec.channels * self.SIDE**2, dtype=torch.float64)
        self._squares = torch.zeros_like(self._counts)
        self._low = torch.zeros(len(self._names), dtype=torch.bool)
        self._batches = deque(self._plan(prior))

    def observe(self, images: Tensor, conditions: Tensor) -> None:
        """Take in one item of the stream."""
        images, conditions = images.flatten(0, 1)[: self.OBSERVED], conditions.flatten(0, 1)[: self.OBSERVED]
        real = self._thumbnails(pictures_of(images))  # latents are compared as they are, since decoding is slow
        groups = conditions.cpu() if self._kind.has_classes else torch.zeros(len(real), dtype=torch.int64)
        self._counts.index_add_(0, groups, real.new_ones(len(real)))
        self._sums.index_add_(0, groups, real)
        self._squares.index_add_(0, groups, real.square().mean(1))

    @torch.no_grad()
    def collapsed(self, generator: Generator) -> list[str]:
        if self._kind.spatial or self._counts.sum() < 2:
            return []
        limits, deadline = self.SHARE**2 * self._real_variances(), time.monotonic() + self.SECONDS
        for _ in range(len(self._batches)):
            groups, conditions = self._batches[0]
            self._batches.rotate(-1)
            z = noise(0, range(len(conditions)), generator.noise_shape(conditions))
            samples = self._thumbnails(generator(z.to(self._device), conditions.to(self._device)))
            self._low[groups] = samples.unflatten(0, (len(groups), -1)).var(1).mean(1) < limits[groups]
            if time.monotonic() > deadline:
                break
        return [self._names[group] for group in self._low.nonzero().flatten().tolist()]

    def _plan(self, prior: ConditionPrior) -> list[tuple[Tensor, Tensor]]:
        """For each batch, its groups and the conditions of their samples."""
        if prior.class_weights is None or not self._kind.has_classes:
            return [(torch.zeros(1, dtype=torch.int64), prior.draw(self.BATCH, torch.Generator().manual_seed(0)))]
        parts = prior.class_weights.nonzero().flatten().split(self.BATCH // self.SAMPLES)
        return [(classes, classes.repeat_interleave(self.SAMPLES)) for classes in parts]

    def _real_variances(self) -> Tensor:
        """A class of which few images have been seen gets the mean over all classes, unless those few are alike."""
        scatter = self._squares - self._sums.square().mean(1) / self._counts.clamp(min=1)
        freedom = (self._counts - 1).clamp(min=0)
        own, pooled = scatter / freedom.clamp(min=1), scatter.sum() / freedom.sum().clamp(min=1)
        within = torch.where(self._counts >= self.SAMPLES, own, pooled)
        return within.masked_fill((self._counts >= 2) & (own < self.GREY_LEVEL**2), 0)

    def _thumbnails(self, images: Tensor) -> Tensor:
        return F.interpolate(images.float(), self.SIDE, mode="bilinear").flatten(1).cpu().double()
