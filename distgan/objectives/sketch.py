"""A term that gives G the data's variety from the first step on.

Thumbnails of real images are taken as Gaussian around a mean for each condition. The first numbers of z pick one such
thumbnail along the principal axes, and G pays for its distance from that. So z decides layout and colours, which an
early G otherwise learns to ignore. The term fades, and leaves the last word to D.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from distgan.config.data import DataSpec
from distgan.config.settings import Settings
from distgan.models.conditioning import ConditionEncoder
from distgan.models.layers import area_resize
from distgan.objectives.schedules import images_per_step
from distgan.objectives.terms import Pass, Term

SIDE, AXES = 8, 32
FITTED_IMAGES = 2048
SPREAD = 0.9  # of the real deviation, since a Gaussian's tails reach beyond black and white
HALF_LIFE_IMAGES = 30_000


class Sketch(Term):
    weight: Tensor
    mean: Tensor
    offsets: Tensor
    axes: Tensor

    def __init__(self, settings: Settings, spec: DataSpec, z_dim: int) -> None:
        super().__init__()
        self.settings, self.encode, width = settings, ConditionEncoder(spec.condition), spec.channels * SIDE**2
        self.register_buffer("weight", torch.zeros(()), persistent=False)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("offsets", torch.zeros(self.encode.width, width))
        self.register_buffer("axes", torch.zeros(min(AXES, z_dim), width))

    def fit(self, thumbnails: Tensor, conditions: Tensor) -> None:
        """From real ones. A class with few images keeps near the mean of all."""
        real, y = thumbnails.cpu().double(), self.encode(conditions).cpu().double()
        mean = real.mean(0)
        offsets = y.T @ torch.linalg.solve(y @ y.T + torch.eye(len(y)), real - mean)
        _, lengths, axes = torch.linalg.svd(real - mean - y @ offsets, full_matrices=False)
        axes = (SPREAD * lengths[:, None] * axes / len(real) ** 0.5)[: len(self.axes)]
        self.mean[:], self.offsets[:], self.axes[: len(axes)] = mean, offsets, axes

    def begin_step(self, step: int) -> None:
        self.weight.fill_(self.settings.loss.sketch * 0.5 ** (step * images_per_step(self.settings) / HALF_LIFE_IMAGES))

    def forward(self, p: Pass) -> Tensor:
        wanted = self.mean + self.encode(p.fake_labels) @ self.offsets + p.z[:, : len(self.axes)] @ self.axes
        return self.weight * F.mse_loss(thumbnails(p.fake), wanted)


def thumbnails(images: Tensor) -> Tensor:
    return area_resize(images, (SIDE, SIDE)).flatten(1)
