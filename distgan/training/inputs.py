"""All that differs from step to step, as tensors: the real batch, the noise and the averages' weights."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.config.settings import Settings
from distgan.data.loading.prior import ConditionPrior
from distgan.objectives.augmentation import DRAWS_PER_PART, rows_of_draws
from distgan.runtime.ranks import Runtime
from distgan.training.averaging.profiles import newest_shares


class Reals(NamedTuple):
    """Each tensor starts with (real batches, samples on this rank)."""

    images: Tensor
    """uint8 NHWC, or latents that are drawn and mirrored already."""
    conditions: Tensor
    flips: Tensor | None
    dither: Tensor | None
    pixels: Tensor | None = None
    """The latents' images, mirrored alike, if the stream was asked for them."""


class Fakes(NamedTuple):
    """Each tensor starts with (updates, samples on this rank)."""

    z: Tensor
    conditions: Tensor | None
    """None where they are copied from the real images."""
    augmentation: Tensor
    """Draws for each fake and for its real partner."""


class StepInputs(NamedTuple):
    reals: Reals
    for_d: Fakes
    for_g: Fakes
    average_weights: Tensor
    """(averages, 1): the share of the new weights in each."""
    penalty_noise: Tensor | None
    """For finite differences, (D steps, samples on this rank, C, H, W)."""


def needs_pixels(settings: Settings) -> bool:
    """Beside real latents."""
    return settings.loss.alignment > 0


def blank_pixels(settings: Settings, spec: DataSpec, device: torch.device, *leading: int) -> Tensor | None:
    """Shaped as `Reals.pixels`."""
    if not (spec.latents and needs_pixels(settings)):
        return None
    side, channels = spec.latents.image_size, spec.latents.image_channels
    return torch.zeros(*leading, side, side, channels, dtype=torch.uint8, device=device)


def stream_seed(seed: int, purpose: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{purpose} {seed}".encode()).digest()[:7])


class InputMaker:
    """Every rank draws the whole batch's noise from (seed, step) and keeps its share.

    So there is no random state to save, and the number of ranks changes nothing.
    """

    def __init__(
        self,
        settings: Settings,
        spec: DataSpec,
        prior: ConditionPrior,
        noise_shape: tuple[int, ...],
        paired: bool,
        runtime: Runtime,
    ) -> None:
        self.settings, self.spec, self.noise_shape, self.runtime = settings, spec, noise_shape, runtime
        self.random = torch.Generator(runtime.device)
        drawn = kind_of(spec.condition).has_classes and settings.train.fake_conditions == "drawn" and not paired
        self.class_weights = (
            prior.class_weights.to(runtime.device) if drawn and prior.class_weights is not None else None
        )

    def __call__(self, step: int, images: Tensor, conditions: Tensor, pixels: Tensor | None = None) -> StepInputs:
        settings, train, device = self.settings, self.settings.train, self.runtime.device
        self.random.manual_seed(stream_seed(settings.run.seed, "noise") + step)
        for_d = self._fakes(train.d_steps, train.batch_size)
        if train.reuse_fakes:
            for_g = tree_map_only(Tensor, lambda each: each[-1:], for_d)
        else:
            for_g = self._fakes(1, train.batch_size * train.g_batch_multiple)
        batch = (train.real_batches, train.batch_size)
        flips = self._uniform(*batch) < 0.5 if settings.augment.flip else None
        dither = self._uniform(*batch, *images.shape[2:]) if settings.augment.dequantise else None
        shares = newest_shares(settings, step)
        average_weights = torch.empty(len(shares), 1, device=device)
        for row, share in zip(average_weights, shares, strict=True):
            row.fill_(share)  # a copy from the host would wait for the device
        reals = Reals(images, conditions, flips, dither, pixels)
        reals = self._drawn(reals) if self.spec.latents else reals
        return StepInputs(reals, for_d, for_g, average_weights, self._penalty_noise())

    def _drawn(self, reals: Reals) -> Reals:
        """A fresh latent of each image, or of its mirror image: that is another than the mirrored latent."""
        moments, pixels = reals.images[:, :, 0], reals.pixels
        if reals.flips is not None:
            flips = reals.flips[..., None, None, None]
            moments = torch.where(flips, reals.images[:, :, 1], moments)
            pixels = None if pixels is None else torch.where(flips, pixels.flip(3), pixels)
        mean, std = moments.chunk(2, -1)
        shape = (len(mean), self.settings.train.batch_size, *mean.shape[2:])
        noise = self._share(torch.randn(shape, generator=self.random, device=self.runtime.device))
        return Reals(torch.addcmul(mean, std, noise), reals.conditions, None, None, pixels)

    def _fakes(self, updates: int, batch: int) -> Fakes:
        z = torch.randn(updates, batch, *self.noise_shape, generator=self.random, device=self.runtime.device)
        conditions = None
        if self.class_weights is not None:
            classes = torch.multinomial(self.class_weights, updates * batch, replacement=True, generator=self.random)
            conditions = self._share(classes.view(updates, batch))
        augmentation = self._uniform(
            updates, batch, 2, sum(rows_of_draws(self.settings.augment.policy)), DRAWS_PER_PART
        )
        if self.settings.augment.paired:
            augmentation[:, :, 1] = augmentation[:, :, 0]
        return Fakes(self._share(z), conditions, augmentation)

    def _penalty_noise(self) -> Tensor | None:
        loss, train, side = self.settings.loss, self.settings.train, self.spec.size
        if loss.penalty == "exact" or not (loss.r1 or loss.r2):
            return None
        shape = (train.d_steps, train.batch_size, side, side, self.spec.channels)
        return self._share(torch.randn(shape, generator=self.random, device=self.runtime.device)).movedim(-1, 2)

    def _uniform(self, *shape: int) -> Tensor:
        return self._share(torch.rand(shape, generator=self.random, device=self.runtime.device))

    def _share(self, batches: Tensor) -> Tensor:
        return batches.chunk(self.runtime.world_size, 1)[self.runtime.rank]
