"""One transformer judges an image, or each of a generator's drafts, at up to four scales, each on its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings
from distgan.core.errors import UserError
from distgan.models.discriminator import Head, Trunk, Verdict
from distgan.models.families.transformer import layers
from distgan.models.families.transformer.layers import TABLE_STD, Grids, SelfAttention, SwiGLU, Table, unit_rms
from distgan.models.layers import Linear, area_resize
from distgan.models.stages import Stage

LAYER_SCALE = 0.1


class Block(nn.Module):
    def __init__(self, settings: DiscriminatorSettings, grids: Grids) -> None:
        super().__init__()
        self.attention, self.mlp = SelfAttention(settings, grids), SwiGLU(settings)
        self.attention_gain, self.mlp_gain = (nn.Parameter(torch.ones(settings.width)) for _ in range(2))
        self.attention_gate, self.mlp_gate = (nn.Parameter(torch.full([settings.width], LAYER_SCALE)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention_gate * self.attention(unit_rms(x) * self.attention_gain)
        return x + self.mlp_gate * self.mlp(unit_rms(x) * self.mlp_gain)


class Pyramid(nn.Module):
    """From images to one sequence: for each scale, from the coarsest, its own token and then its patches."""

    positions: Tensor

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec) -> None:
        super().__init__()
        self.patch = layers.patch_side(settings, spec)
        self.across = sorted({layers.ceil_div(spec.size, self.patch << halvings) for halvings in range(layers.PARTS)})
        # In float32, or rounding would drown the noise of a finite-difference penalty.
        self.linear = Linear(self.patch**2 * spec.channels, settings.width, settings)
        self.tokens, self.scales = (
            nn.Parameter(TABLE_STD * torch.randn(len(self.across), settings.width)) for _ in range(2)
        )
        positions = torch.cat([layers.sine_positions(across, settings.width) for across in self.across])
        self.register_buffer("positions", positions, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        drafts = images.unbind(1) if images.ndim == 5 else (images,)
        drafts = (drafts[:1] * len(self.across) + drafts)[-len(self.across) :]
        patches = torch.cat([self._patches(*pair) for pair in zip(drafts, self.across, strict=True)], 1)
        grids = (self.linear(patches) + self.positions).split([across**2 for across in self.across], 1)
        sequence = []
        for grid, token, scale in zip(grids, self.tokens, self.scales, strict=True):
            sequence += [(token + scale).expand(images.shape[0], 1, -1), grid + scale]
        return torch.cat(sequence, 1)

    def _patches(self, images: Tensor, across: int) -> Tensor:
        side = across * self.patch
        if across < self.across[-1]:
            images = area_resize(images, (side, side))
        elif missing := side - images.shape[-1]:
            images = F.pad(images, (0, missing, 0, missing))
        pieces = images.unflatten(3, (across, -1)).unflatten(2, (across, -1))
        return pieces.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


class MappedProjection(Head):
    """GAT's: the inner product of a linear map of the features with an MLP of the embedded condition."""

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__(settings, spec, trunk)
        width = layers.hidden_width(trunk.width)
        self.linear = Linear(trunk.width, width, settings, settings.head_bias)
        self.embedding = Table(spec, width, settings)
        # Without it, a row of zeros would leave the logit blind to the image.
        self.offset = nn.Parameter(TABLE_STD * torch.randn(width)) if kind_of(spec.condition).has_rows else 0.0
        self.mapping = layers.mapping(width, width)

    def forward(self, features: Tensor, y: Tensor) -> Verdict:
        return Verdict((self.linear(features) * self.mapping(self.embedding(y) + self.offset)).sum(1))


class TransformerTrunk(Trunk):
    projection = MappedProjection
    takes_drafts = True

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, at_input: int, at_middle: int) -> None:
        super().__init__(settings, spec, at_input, at_middle)
        if at_input or at_middle or kind_of(spec.condition).spatial:
            raise UserError(
                "discriminator.architecture=transformer has no feature maps, which super-resolution and the heads "
                "`concat-input` and `concat-hidden` need. Use another architecture, or the head `projection`."
            )
        self.width = self.middle_width = settings.width
        pyramid = Pyramid(settings, spec)
        self.grids = Grids(pyramid.across, settings.width, leading=1)
        parts = [[Block(settings, self.grids) for _ in range(depth)] for depth in layers.part_depths(settings.depth)]
        self.stages = nn.ModuleList([Stage([pyramid, *parts[0]]), *map(Stage, parts[1:])])
        self.gain = nn.Parameter(torch.ones(settings.width))

    def pool(self, x: Tensor) -> Tensor:
        return unit_rms(torch.stack([grid[:, 0] for grid in x.split(self.grids.lengths, 1)], 1)) * self.gain

    def tokens(self, x: Tensor) -> Tensor:
        return x[:, -self.grids.lengths[-1] :]
