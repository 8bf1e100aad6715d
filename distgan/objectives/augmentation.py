"""Differentiable augmentation (Zhao et al., 2020). Chance comes in as uniform draws, one row for each image."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.training import AugmentSettings
from distgan.core.errors import UserError
from distgan.models.layers import upsample
from distgan.objectives import ada

DRAWS_PER_PART = 4  # whether it applies, and up to three amounts
# Mirrorings and turns that are applied much more often than this show up in the samples (Karras et al., 2020).
MAX_GEOMETRY_PROBABILITY = 0.8
PIPELINES = {"ada": False, "ada-latent": True}  # whether each is for latents
TURNING = ("geometry", *PIPELINES)


def color(images: Tensor, draws: Tensor) -> Tensor:
    brightness, saturation, contrast = draws.T[..., None, None, None]
    images = images + (brightness - 0.5)
    grey = images.mean(1, keepdim=True)
    images = grey + (images - grey) * (2 * saturation)
    mean = grey.mean((2, 3), keepdim=True)
    return mean + (images - mean) * (contrast + 0.5)


def translation(images: Tensor, draws: Tensor, cell: int = 1) -> Tensor:
    """By whole squares of `cell` pixels, up to an eighth of the side, with zeros moving in."""
    side = images.shape[-1]
    reach = int(side / cell / 8 + 0.5)
    starts = cell * (draws[:, :2] * (2 * reach + 1)).long().clamp_max(2 * reach)
    rows, columns = (starts[..., None] + torch.arange(side, device=images.device)).unbind(1)
    samples = torch.arange(len(images), device=images.device)
    padded = F.pad(images, (cell * reach,) * 4).permute(0, 2, 3, 1)
    return padded[samples[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def cutout(images: Tensor, draws: Tensor) -> Tensor:
    """Zero a square of half the side, centred anywhere in the image."""
    side = images.shape[-1]
    hole = (side + 1) // 2
    starts = (draws[:, :2] * (side + 1 - hole % 2)).long() - hole // 2
    offsets = torch.arange(side, device=images.device) - starts[..., None]
    rows, columns = ((offsets >= 0) & (offsets < hole)).unbind(1)
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def geometry(images: Tensor, draws: Tensor) -> Tensor:
    """One of the eight mirrorings and quarter turns."""
    across, down, diagonal = (draws < 0.5).T[..., None, None, None]
    images = torch.where(across, images.flip(3), images)
    images = torch.where(down, images.flip(2), images)
    return torch.where(diagonal, images.mT, images)


def mirror(images: Tensor, draws: Tensor) -> Tensor:
    return images.flip(3)


PARTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "color": color,
    "translation": translation,
    "cutout": cutout,
    "geometry": geometry,
    "mirror": mirror,
}


def rows_of_draws(policy: Sequence[str]) -> list[int]:
    return [len(ada.CHANGES) if name in PIPELINES else 1 for name in policy]


def augment(
    images: Tensor,
    policy: Sequence[str],
    draws: Tensor,
    probability: Tensor,
    shares: Mapping[Any, float] | None = None,
    cell: int | None = None,
) -> Tensor:
    """`draws` is (N, rows, DRAWS_PER_PART). With a `cell`, images only move, as those `cell` times smaller do."""
    for name, rows in zip(policy, draws.split(rows_of_draws(policy), 1) if policy else (), strict=True):
        chance = probability * shares[name] if shares and name in shares else probability
        if name in PIPELINES:
            latent = PIPELINES[name]
            images = ada.move(images, rows, chance, latent, cell) if cell else ada.ada(images, rows, chance, latent)
        elif not (cell and name in ("color", "cutout")):
            amounts = rows[:, 0, 1:]
            changed = translation(images, amounts, cell or 1) if name == "translation" else PARTS[name](images, amounts)
            images = torch.where(rows[:, 0, 0, None, None, None] < chance, changed, images)
    return images


class Augmentation(nn.Module):
    """The policy, applied with a set probability or with one that follows D's overfitting (Karras et al., 2020)."""

    probability: Tensor

    def __init__(self, settings: AugmentSettings, batch_size: int) -> None:
        super().__init__()
        self.ceiling = MAX_GEOMETRY_PROBABILITY if set(settings.policy) & set(TURNING) else 1
        for name in settings.policy if not settings.adaptive else ():
            if name in TURNING and settings.probability * settings.part_probability.get(name, 1) > self.ceiling:
                raise UserError(
                    f"Applied so often, `{name}` hides from D which way is up. "
                    f"Set augment.adaptive=true, or an augment.probability of at most {self.ceiling}."
                )
        if settings.adaptive and not settings.policy:
            raise UserError("augment.adaptive has nothing to apply. Set augment.policy=color,translation,cutout.")
        self.settings, self.pace = settings, batch_size / settings.ramp_images
        first = 0.0 if settings.adaptive else float(settings.probability)
        self.register_buffer("probability", torch.tensor(first), persistent=settings.adaptive)

    def forward(self, images: Tensor, labels: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        if images.ndim == 5:  # a generator's drafts, which change alike
            count = images.shape[1]
            changed = self._applied(images.flatten(0, 1), draws.repeat_interleave(count, 0))
            return changed.unflatten(0, (-1, count)), labels
        if self.settings.policy and labels.ndim == 4:  # a small image has to move with the large one
            labels = F.avg_pool2d(self._applied(upsample(upsample(labels)), draws), 4)
        return self._applied(images, draws), labels

    def moved(self, pictures: Tensor, draws: Tensor, side: int) -> Tensor:
        """Larger pictures of the same samples, put where D's images of this `side` go. Nothing else changes."""
        return self._applied(pictures, draws, pictures.shape[-1] // side)

    def observe(self, real_signs: Tensor) -> None:
        if self.settings.adaptive:
            rises = (real_signs.mean() - self.settings.target).sign()
            self.probability.add_(rises, alpha=self.pace).clamp_(0, self.ceiling)

    def _applied(self, images: Tensor, draws: Tensor, cell: int | None = None) -> Tensor:
        return augment(images, self.settings.policy, draws, self.probability, self.settings.part_probability, cell)
