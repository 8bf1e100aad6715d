"""Differentiable augmentation (Zhao et al., 2020). Chance comes in as uniform draws, one row for each image."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.training import AugmentSettings
from distgan.core.errors import UserError
from distgan.models.layers import upsample

DRAWS_PER_PART = 4  # whether it applies, and up to three amounts
# Mirrorings and turns that are applied much more often than this show up in the samples (Karras et al., 2020).
MAX_GEOMETRY_PROBABILITY = 0.8


def color(images: Tensor, draws: Tensor) -> Tensor:
    brightness, saturation, contrast = draws.T[..., None, None, None]
    images = images + (brightness - 0.5)
    grey = images.mean(1, keepdim=True)
    images = grey + (images - grey) * (2 * saturation)
    mean = grey.mean((2, 3), keepdim=True)
    return mean + (images - mean) * (contrast + 0.5)


def translation(images: Tensor, draws: Tensor) -> Tensor:
    """By whole pixels, up to an eighth of the side, with zeros moving in."""
    side = images.shape[-1]
    reach = int(side / 8 + 0.5)
    starts = (draws[:, :2] * (2 * reach + 1)).long().clamp_max(2 * reach)
    rows, columns = (starts[..., None] + torch.arange(side, device=images.device)).unbind(1)
    samples = torch.arange(len(images), device=images.device)
    padded = F.pad(images, (reach,) * 4).permute(0, 2, 3, 1)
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


PARTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "color": color,
    "translation": translation,
    "cutout": cutout,
    "geometry": geometry,
}


def augment(images: Tensor, policy: Sequence[str], draws: Tensor, probability: Tensor) -> Tensor:
    """`draws` is (N, len(policy), DRAWS_PER_PART)."""
    for index, name in enumerate(policy):
        applies = draws[:, index, 0, None, None, None] < probability
        images = torch.where(applies, PARTS[name](images, draws[:, index, 1:]), images)
    return images


class Augmentation(nn.Module):
    """The policy, applied always or with a probability that follows D's overfitting (Karras et al., 2020)."""

    probability: Tensor

    def __init__(self, settings: AugmentSettings, batch_size: int) -> None:
        super().__init__()
        if "geometry" in settings.policy and not settings.adaptive and settings.probability > MAX_GEOMETRY_PROBABILITY:
            raise UserError(
                "Applied so often, `geometry` hides from D which way is up. "
                f"Set augment.adaptive=true, or an augment.probability of at most {MAX_GEOMETRY_PROBABILITY}."
            )
        if settings.adaptive and not settings.policy:
            raise UserError("augment.adaptive has nothing to apply. Set augment.policy=color,translation,cutout.")
        self.settings, self.pace = settings, batch_size / settings.ramp_images
        first = 0.0 if settings.adaptive else float(settings.probability)
        self.register_buffer("probability", torch.tensor(first), persistent=settings.adaptive)

    def forward(self, images: Tensor, labels: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        policy = self.settings.policy
        if policy and labels.ndim == 4:  # a small image has to move with the large one
            labels = F.avg_pool2d(augment(upsample(upsample(labels)), policy, draws, self.probability), 4)
        return augment(images, policy, draws, self.probability), labels

    def observe(self, real_signs: Tensor) -> None:
        if self.settings.adaptive:
            ceiling = MAX_GEOMETRY_PROBABILITY if "geometry" in self.settings.policy else 1
            self.probability.add_((real_signs.mean() - self.settings.target).sign(), alpha=self.pace).clamp_(0, ceiling)
