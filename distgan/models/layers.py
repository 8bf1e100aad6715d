"""Convolutions with their resampling folded in, linear maps and self-attention."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.config.model import NetworkSettings
from distgan.models.spectral import Weighted
from distgan.runtime.precision import full_precision

Resample = Literal["up", "down"] | None
WIDE = 128  # channels at the lower resolution, from which arithmetic costs more than memory traffic


def upsample(x: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():  # not for export, and torch 2.11's is_exporting() is true here too
        # A broadcast fuses into its neighbours, and its gradient is a sum where interpolation's is a scatter.
        pixels = x.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
        return pixels.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
    with full_precision(x):  # autocast would widen it
        return F.interpolate(x, scale_factor=2)


def area_resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """As two matrix products, since torch's own has no repeatable gradient on CUDA."""
    rows, columns = (
        F.adaptive_avg_pool1d(torch.eye(old, dtype=x.dtype, device=x.device), new)
        for old, new in zip(x.shape[2:], size, strict=True)
    )
    with full_precision(x):
        return rows.T @ x @ columns


class _Box(torch.autograd.Function):
    """The padded and the unpadded 2×2 mean are each other's gradient.

    torch's own gradient of a padded pool is silently wrong for channels-last tensors on CUDA, in some releases.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, padding: int) -> Tensor:
        context.padding = padding
        return F.avg_pool2d(x, 2, stride=1, padding=padding)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return box(gradient, 1 - context.padding), None


def box(x: Tensor, padding: int) -> Tensor:
    if torch.compiler.is_compiling():  # it writes a right gradient of its own, and faster code than from `_Box`
        return F.avg_pool2d(x, 2, stride=1, padding=padding)
    return _Box.apply(x, padding)


class Conv2d(Weighted):
    """torch's `Conv2d` with spectral norm."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        spectral: bool = True,
        settings: NetworkSettings | None = None,
    ) -> None:
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide both {in_channels} and {out_channels} channels.")
        sides = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
        super().__init__((out_channels, in_channels // groups, *sides), settings, bias, spectral)
        self.geometry: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.kernel(), self.bias, **self.geometry)


class Conv(Conv2d):
    """A 1×1 or 3×3 convolution, after a nearest upsample (`up`) or before a 2×2 average pool (`down`).

    Resampling is a stride of 2 and a 2×2 box filter. A narrow 3×3 takes the box into its kernel, which makes a 4×4 at
    4/9 of the plain cost. A wide one leaves it on the feature map: one more pass over memory, but 1/4 of the cost.
    A 1×1 runs at the lower resolution.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        settings: NetworkSettings | None = None,
        resample: Resample = None,
        bias: bool = True,
        residual: bool = False,
    ) -> None:
        if resample and size not in (1, 3):
            raise ValueError(f"Resampling folds into a convolution of size 1 or 3, not {size}.")
        super().__init__(inputs, outputs, size, padding=size // 2, bias=bias, settings=settings)
        self.size = size
        self.resample = resample
        self.boxes_map = (inputs if resample == "up" else outputs) >= WIDE
        self.glorot_gain = 2**0.5 if residual else 1.0

    def arrange(self, weight: Tensor, half: torch.dtype | None) -> Tensor:
        if self.size == 3 and self.resample and not self.boxes_map:
            weight = box(weight, padding=1)
        weight = weight.to(half or weight.dtype)
        if self.size == 3 and self.resample == "up":
            weight = 4 * weight.flip(2, 3).transpose(0, 1)  # upsampling sums where the box averages
        return weight.contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        if self.resample is None:
            return super().forward(x)
        kernel, bias = self.kernel(), self.bias
        if self.resample == "up":
            if self.size == 1:
                return upsample(F.conv2d(x, kernel, bias))
            if self.boxes_map:
                x = box(F.conv_transpose2d(x, kernel, stride=2), padding=0)  # given a bias, oneDNN is 7 times slower
                return x if bias is None else x.add_(bias[:, None, None])
            return F.conv_transpose2d(x, kernel, bias, stride=2, padding=1)
        if self.size == 1:
            return F.conv2d(F.avg_pool2d(x, 2), kernel, bias)
        if self.boxes_map:
            return F.conv2d(box(x, padding=1), kernel, bias, stride=2)
        return F.conv2d(x, kernel, bias, stride=2, padding=1)


class Linear(Weighted):
    """Always in full precision: these are cheap, and they make the logits and the BN gains."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        settings: NetworkSettings | None = None,
        bias: bool = True,
        spectral: bool = True,
    ) -> None:
        super().__init__((out_features, in_features), settings, bias, spectral)

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            return F.linear(x.to(self.weight.dtype), self.kernel(), self.bias)


class Embedding(Weighted):
    """Integer labels pick rows. Floats, such as an encoded condition, weigh them."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, settings: NetworkSettings | None = None, spectral: bool = True
    ) -> None:
        super().__init__((num_embeddings, embedding_dim), settings, bias=False, spectral=spectral)

    def forward(self, y: Tensor) -> Tensor:
        if not y.is_floating_point():
            return F.embedding(y, self.kernel())
        with full_precision(y):
            return y.to(self.weight.dtype) @ self.kernel()


def project_together(layers: Sequence[Weighted], x: Tensor) -> Sequence[Tensor]:
    """What each `Embedding`, or `Linear` without a bias, gives for x, from one matrix product."""
    kernels = [layer.kernel().T if isinstance(layer, Embedding) else layer.kernel() for layer in layers]
    with full_precision(x):
        return F.linear(x.to(kernels[0].dtype), torch.cat(kernels)).split([len(kernel) for kernel in kernels], 1)


class Attention(nn.Module):
    """SAGAN's self-attention, without ever storing the map."""

    def __init__(self, channels: int, settings: NetworkSettings | None = None) -> None:
        super().__init__()
        self.key_width, self.value_width = max(channels // 8, 1), max(channels // 2, 1)
        self.query = Conv(channels, self.key_width, 1, settings, bias=False)
        self.key = Conv(channels, self.key_width, 1, settings, bias=False)
        self.value = Conv(channels, self.value_width, 1, settings, bias=False)
        self.output = Conv(self.value_width, channels, 1, settings, bias=False)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, *_: object) -> Tensor:
        projected = F.conv2d(x, torch.cat([self.query.kernel(), self.key.kernel(), self.value.kernel()]))
        query, pooled = projected[:, : self.key_width], F.max_pool2d(projected[:, self.key_width :], 2)
        query, key, value = map(self._tokens, (query, pooled[:, : self.key_width], pooled[:, self.key_width :]))
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)[:, 0, :, : self.value_width]
        attended = attended.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        return x + self.gate * self.output(attended)

    def _tokens(self, x: Tensor) -> Tensor:
        """(N, 1, positions, width). Fused kernels need a multiple of 8, and padding with zeros is exact.

        NVIDIA's take queries and keys narrower than the values. The others need one width for all three.
        """
        width = -(-(x.shape[1] if x.is_cuda and not torch.version.hip else self.value_width) // 8) * 8
        return F.pad(x.permute(0, 2, 3, 1).flatten(1, 2), (0, width - x.shape[1])).contiguous()[:, None]
