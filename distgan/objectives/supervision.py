"""Terms with a target: an enlargement's original, CAT's finished image for its drafts, and GAT's frozen DINOv2."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.training import LossSettings
from distgan.core.pretrained import alignment_folder
from distgan.models.dinov2 import Dinov2
from distgan.models.families.transformer.discriminator import TransformerTrunk
from distgan.models.families.transformer.layers import hidden_width
from distgan.models.layers import area_resize
from distgan.objectives.terms import Pass, Term
from distgan.runtime.precision import widen


class Reconstruction(Term):
    reads_reals = True

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, p: Pass) -> Tensor:
        return self.weight * F.mse_loss(p.fake, p.real)


class Consistency(Term):
    """Each draft's mean squared distance from the finished image, weighted …, 1/3, 1/2, 1.

    The finished image takes a gradient too. As a fixed target it would move with the drafts, and all would drift.
    """

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, p: Pass) -> Tensor:
        distances = (p.drafts[:, :-1] - p.drafts[:, -1:]).square().mean((0, 2, 3, 4))
        return self.weight * (distances / torch.arange(len(distances), 0, -1, device=distances.device)).mean()


class Alignment(Term):
    """1 − cosine between an MLP of D's last tokens on real images and a teacher's: the class token, and the patches."""

    def __init__(self, settings: LossSettings, trunk: TransformerTrunk) -> None:
        super().__init__()
        self.weight = settings.alignment
        if trunk.gain.is_meta:  # a dry run downloads nothing
            return
        self.teacher = Dinov2(alignment_folder(settings.alignment_network))
        hidden = hidden_width(trunk.width)
        layers = nn.Linear(trunk.width, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, self.teacher.width)
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.SiLU(), layers[1], nn.SiLU(), layers[2])
        self.register_state_dict_post_hook(_without_teacher)

    def forward(self, p: Pass) -> Tensor:
        tokens = p.on_real[0].tokens
        assert tokens is not None
        with torch.no_grad():
            targets = self.targets(p.seen_pixels(), math.isqrt(tokens.shape[1] - 1))
        distances = 1 - F.cosine_similarity(widen(self.mlp(tokens)), targets, 2)
        return self.weight * (distances[:, 0].mean() + distances[:, 1:].mean())

    def targets(self, pixels: Tensor, across: int) -> Tensor:
        """The teacher's tokens for NCHW in [-1, 1], with its patches averaged onto a grid of `across` squared."""
        resized = F.interpolate(127.5 * (pixels + 1), Dinov2.SIDE, mode="bicubic", antialias=True)
        tokens = widen(self.teacher(resized))
        side = math.isqrt(tokens.shape[1] - 1)
        if side == across:
            return tokens
        patches = area_resize(tokens[:, 1:].mT.unflatten(2, (side, side)), (across, across))
        return torch.cat([tokens[:, :1], patches.flatten(2).mT], 1)


def _without_teacher(term: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Every start loads it anew."""
    for name in [name for name in state if name.startswith(f"{prefix}teacher.")]:
        del state[name]
