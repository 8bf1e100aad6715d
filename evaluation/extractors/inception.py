"""The Inception network of December 2015, rearranged for inference.

It differs from torchvision's Inception v3 in its weights, in average pools that leave the padding out, and in a
maximum pool in the last block.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 299
BN_EPS = 1e-3
SPATIAL_BLOCK, SPATIAL_CHANNELS = "Mixed_6d", 7  # `mixed_6/conv` in the TensorFlow graph

Layer = Callable[[Tensor], Tensor]

_halve = partial(F.max_pool2d, kernel_size=3, stride=2)


class Convolution:
    """A convolution with its batch normalisation folded in, and the ReLU fused where the device's library can."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int, padded: bool, relu: bool) -> None:
        self.bias, self.relu = bias, relu
        padding = [side // 2 * padded for side in weight.shape[2:]]
        self.stride_padding, self.padding_stride = ([stride] * 2, padding), (padding, [stride] * 2)
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.onednn = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        self.cudnn = weight.is_cuda and relu and torch.version.hip is None

    def __call__(self, x: Tensor) -> Tensor:
        if self.onednn:
            geometry = (*self.padding_stride, [1, 1], 1)
            if not self.weight.is_mkldnn:  # packed once, for the first input's shape
                self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, list(x.shape))
            activation = "relu" if self.relu else "none"
            return torch.ops.mkldnn._convolution_pointwise(x, self.weight, self.bias, *geometry, activation, [], "")
        if self.cudnn:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.stride_padding, [1, 1], 1)
        x = F.conv2d(x, self.weight, self.bias, *self.stride_padding)
        return x.relu_() if self.relu else x


class Inception:
    def __init__(self, state: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        def convolution(name: str, stride: int = 1, padded: bool = True, relu: bool = True) -> Layer:
            gain = state[f"{name}.bn.weight"].float() * (state[f"{name}.bn.running_var"].float() + BN_EPS).rsqrt()
            weight = state[f"{name}.conv.weight"] * gain[:, None, None, None]
            bias = state[f"{name}.bn.bias"] - state[f"{name}.bn.running_mean"] * gain
            return Convolution(weight.to(device, dtype), bias.to(device, dtype), stride, padded and stride == 1, relu)

        self.dtype = dtype
        self.stem: list[Layer] = [
            convolution("Conv2d_1a_3x3", stride=2),
            convolution("Conv2d_2a_3x3", padded=False),
            convolution("Conv2d_2b_3x3"),
            _halve,
            convolution("Conv2d_3b_1x1"),
            convolution("Conv2d_4a_3x3", padded=False),
            _halve,
        ]
        names = ("5b", "5c", "5d", "6a", "6b", "6c", "6d", "6e", "7a", "7b", "7c")
        self.blocks = {f"Mixed_{name}": _branches(f"Mixed_{name}", convolution) for name in names}

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From normalised (N, 3, 299, 299) to the 2048 pooled features and sFID's 17 × 17 × 7."""
        x = images.to(self.dtype).contiguous(memory_format=torch.channels_last)
        # The stem's maps are the largest: on the CPU they stay in the cache only one image at a time.
        x = torch.cat([_chain(self.stem, part) for part in x.split(1)]) if x.is_cpu else _chain(self.stem, x)
        for name, branches in self.blocks.items():
            x = torch.cat([_chain(branch, x) for branch in branches], dim=1)
            if name == SPATIAL_BLOCK:
                spatial = x[:, :SPATIAL_CHANNELS].permute(0, 2, 3, 1).flatten(1)
        return x.float().mean((2, 3)), spatial.float()


def _chain(layers: Sequence[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _branches(block: str, convolution: Callable[..., Layer]) -> list[list[Layer]]:
    def one(name: str, **options: int) -> Layer:
        return convolution(f"{block}.branch{name}", **options)

    def series(name: str, length: int, stride: int = 1) -> list[Layer]:
        return [*(one(f"{name}_{index}") for index in range(1, length)), one(f"{name}_{length}", stride=stride)]

    def fork(name: str) -> Layer:
        across, down = one(f"{name}a"), one(f"{name}b")
        return lambda x: torch.cat([across(x), down(x)], dim=1)

    if block == "Mixed_6a":
        return [[one("3x3", stride=2)], series("3x3dbl", 3, stride=2), [_halve]]
    if block == "Mixed_7a":
        return [series("3x3", 2, stride=2), series("7x7x3", 4, stride=2), [_halve]]
    pooled: list[Layer]
    if block == "Mixed_7c":
        pooled = [partial(F.max_pool2d, kernel_size=3, stride=1, padding=1), one("_pool")]
    else:
        # An average commutes with a 1×1 convolution, which leaves a fraction of the channels to pool.
        average = partial(F.avg_pool2d, kernel_size=3, stride=1, padding=1, count_include_pad=False)
        pooled = [one("_pool", relu=False), average, torch.relu_]
    if block.startswith("Mixed_5"):
        return [[one("1x1")], series("5x5", 2), series("3x3dbl", 3), pooled]
    if block.startswith("Mixed_6"):
        return [[one("1x1")], series("7x7", 3), series("7x7dbl", 5), pooled]
    return [[one("1x1")], [one("3x3_1"), fork("3x3_2")], [*series("3x3dbl", 2), fork("3x3dbl_3")], pooled]
