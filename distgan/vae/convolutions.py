"""Cheaper forms of a frozen autoencoder's 3×3 convolutions, which are nearly all of its work."""

import functools
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Winograd's F(4×4, 3×3) takes 36 products for 16 outputs, in place of 144. These points round least.
_POINTS = (0, 1, -1, 0.5, -2)
_TILE, _PATCH = 4, 6
_NARROWEST = 64  # channels; with fewer, the transforms cost more than they save


def speed_up(model: nn.Module) -> None:
    """In place. The weights keep their names."""
    from diffusers.models.resnet import ResnetBlock2D
    from diffusers.models.upsampling import Upsample2D

    for parent in list(model.modules()):
        if type(parent) is ResnetBlock2D and type(parent.nonlinearity) is nn.SiLU:
            parent.nonlinearity = nn.SiLU(inplace=True)  # it always follows a norm
        for name, layer in parent.named_children():
            if type(layer) is Upsample2D and layer.interpolate and not layer.norm and _is_3x3(layer.conv):
                setattr(parent, name, _Upsampling(layer.conv))
            elif _is_3x3(layer) and min(layer.in_channels, layer.out_channels) >= _NARROWEST:
                layer.__class__ = _Conv


def _is_3x3(layer: object) -> TypeGuard[nn.Conv2d]:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
        and (layer.groups, layer.padding_mode) == (1, "zeros")
    )


def _suits_winograd(x: Tensor) -> bool:
    """Matrix units make the plain form as fast, and 16 bits are too few for the transforms."""
    plain = not (x.requires_grad or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    return plain and x.is_cpu and x.dtype == torch.float32 and not torch.jit.is_tracing()


class _Conv(nn.Conv2d):
    made_of: tuple[int, int] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.requires_grad or not _suits_winograd(x):
            return super().forward(x)
        if self.made_of != (weight := (self.weight.data_ptr(), self.weight._version)):
            taps = self.weight.permute(2, 3, 1, 0).reshape(9, -1)
            self.kernel = torch.mm(_transforms()[1], taps).view(-1, self.in_channels, self.out_channels)
            self.made_of = weight
        return _winograd(x, self.kernel, self.bias)


class _Upsampling(nn.Module):
    """A nearest upsample and a 3×3 are one transposed 4×4, at 4/9 of the cost. Winograd's form costs less still."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, *_: object) -> Tensor:
        if _suits_winograd(x):
            return self.conv(F.interpolate(x, scale_factor=2))
        kernel = 4 * F.avg_pool2d(self.conv.weight, 2, stride=1, padding=1).flip(2, 3).transpose(0, 1)
        x = F.conv_transpose2d(x, kernel.contiguous(memory_format=torch.channels_last), stride=2, padding=1)
        return x if self.conv.bias is None else x.add_(self.conv.bias[:, None, None])


@functools.cache
def _transforms() -> list[Tensor]:
    """Of a flattened patch, kernel and product: Toom-Cook's matrices, at the points and at infinity, for both axes."""

    def evaluation(terms: int) -> Tensor:
        powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([powers, torch.eye(terms)[-1:]])

    one_axis = (evaluation(_PATCH).inverse().T, evaluation(3), evaluation(_TILE).T)
    return [torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in one_axis]


def _winograd(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    (count, inputs, height, width), outputs = x.shape, kernel.shape[2]
    rows, columns = -(-height // _TILE), -(-width // _TILE)
    of_patch, _, of_product = _transforms()
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, columns * _TILE + 1 - width, 1, rows * _TILE + 1 - height))
    patches = padded.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE).permute(4, 5, 0, 1, 2, 3)
    result = x.new_empty(count, rows * _TILE, columns * _TILE, outputs)
    tiles = result.view(count, rows, _TILE, columns, _TILE, outputs).permute(2, 4, 0, 1, 3, 5)
    # Few enough tiles at once to stay in the cache, and enough to repay reading the kernel.
    strip = max(1, max(64 * torch.get_num_threads(), inputs // 2) // columns)
    images = max(1, strip // rows)
    for image in range(0, count, images):
        for row in range(0, rows, strip):
            part = (slice(None), slice(None), slice(image, image + images), slice(row, row + strip))
            spectra = torch.mm(of_patch, patches[part].reshape(_PATCH**2, -1))
            products = torch.bmm(spectra.view(_PATCH**2, -1, inputs), kernel)
            values = torch.mm(of_product, products.flatten(1)).view(tiles[part].shape)
            torch.add(values, 0 if bias is None else bias, out=tiles[part])
    return result[:, :height, :width].permute(0, 3, 1, 2)
