"""How many stages an image size takes, how wide they are, and where attention goes."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from distgan.config.model import NetworkSettings


def doublings(size: int) -> int:
    """From the first feature map, which is 4×4 for a power of two and up to 8×8 otherwise."""
    return size.bit_length() - 3


def stretch(from_small_end: Sequence[int], length: int) -> list[int]:
    """Fit multipliers to another image size by repeating or dropping the one at the 4×4 end."""
    return ([from_small_end[0]] * length + list(from_small_end))[-length:]


def attending_stages(settings: NetworkSettings, resolutions: Sequence[int]) -> set[int]:
    """`resolutions` are the stages' outputs, as they would be at the power of two below the image size."""
    reached = {resolutions.index(side) for side in settings.attention if side in resolutions}
    return reached | set(settings.attention_stages)


class Stage(nn.ModuleList):
    """Blocks that run in turn. With `recompute`, the backward pass makes their activations again."""

    recompute = False

    def forward(self, x: Tensor, *context: object) -> Tensor:
        for block in self:
            if self.recompute and self.training:
                x = checkpoint(block, x, *context, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x, *context)
        return x


def set_recompute(network: nn.Module, recompute: bool) -> None:
    for module in network.modules():
        if isinstance(module, Stage):
            module.recompute = recompute
