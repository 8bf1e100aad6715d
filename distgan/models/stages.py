"""How many stages an image size takes, how wide they are, and where attention goes."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from distgan.config.model import NetworkSettings
from distgan.models.layers import Attention


def doublings(size: int) -> int:
    """From the first map: 4×4 for a power of two and up to 8×8 otherwise. Latents below 8×8 double once."""
    return max(size.bit_length() - 3, 1)


def stretch(from_small_end: Sequence[int], length: int) -> list[int]:
    """Fit multipliers to another image size by repeating or dropping the one at the 4×4 end."""
    return ([from_small_end[0]] * length + list(from_small_end))[-length:]


def first_side(size: int, count: int) -> int:
    """Of the smallest map that so many doublings take to the size or beyond."""
    return -(-size // 2**count)


def centre(images: Tensor, size: int) -> Tensor:
    """A size that no doubling reaches, such as 50, is cut from the next."""
    margin = (images.shape[-1] - size) // 2
    return images if images.shape[-1] == size else images[..., margin : margin + size, margin : margin + size]


class Stage(nn.ModuleList):
    """Blocks that run in turn. With `recompute`, the backward pass makes their activations again."""

    recompute = False

    def forward(self, x: Tensor, *context: object) -> Tensor:
        for block in self:
            if not (self.recompute and self.training):
                x = block(x, *context)
            elif torch.compiler.is_compiling() or torch.backends.cuda.flash_sdp_enabled():
                x = checkpoint(block, x, *context, use_reentrant=False, preserve_rng_state=False)
            else:  # as under a term that differentiates: the second time needs the attention kernel of the first
                x = checkpoint(
                    sdpa_kernel(SDPBackend.MATH)(block), x, *context, use_reentrant=False, preserve_rng_state=False
                )
        return x


def attended_stages(
    settings: NetworkSettings, blocks: Iterable[Sequence[nn.Module]], widths: Sequence[int], resolutions: Sequence[int]
) -> nn.ModuleList:
    """A stage for each list of blocks, which ends in self-attention where the settings say.

    `widths` and `resolutions` are of the stages' outputs, the latter as at the power of two below the image size.
    """
    attending = {*settings.attention_stages, *(resolutions.index(n) for n in settings.attention if n in resolutions)}
    return nn.ModuleList(
        Stage([*stage, Attention(widths[index], settings)] if index in attending else stage)
        for index, stage in enumerate(blocks)
    )


def set_recompute(network: nn.Module, recompute: bool) -> None:
    for module in network.modules():
        if isinstance(module, Stage):
            module.recompute = recompute
