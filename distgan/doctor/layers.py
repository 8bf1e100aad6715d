"""Each kind of layer on a device, against float64 on the CPU. A wrong gradient kernel raises no error."""

import copy

import torch
from torch import Tensor, nn

from distgan.config.model import NetworkSettings
from distgan.models.layers import WIDE, Attention, Conv
from distgan.models.normalisation import PlainBatchNorm
from distgan.runtime.precision import HALF_DTYPES, autocast


def tolerance(layer: str) -> float:
    """Rounding moves attention's gradient most, since it can change which value is pooled."""
    return 0.25 if layer == "attention" else 0.02


def layer_errors(device: torch.device, precision: str) -> dict[str, float]:
    """For each layer, the largest relative error of its output and its gradients."""
    errors = {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for name, (layer, channels) in _layers().items():
            for value in layer.parameters():
                nn.init.normal_(value, std=0.1)
            x = torch.randn(4, channels, 8, 8)
            exact = _output_and_gradients(copy.deepcopy(layer).double(), x.double(), "fp32")
            found = _output_and_gradients(layer.to(device), x.to(device), precision)
            each = torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)])
            errors[name] = each.nan_to_num(torch.inf, torch.inf).max().item()
    return errors


def _layers() -> dict[str, tuple[nn.Module, int]]:
    settings = NetworkSettings()
    layers: dict[str, tuple[nn.Module, int]] = {
        "attention": (Attention(32, settings), 32),
        "batch normalisation": (PlainBatchNorm(16, 1e-5), 16),
    }
    for size, width in ((1, 16), (3, 16), (3, WIDE)):
        for resample in (None, "up", "down"):
            name = f"{size}×{size} convolution of {width} channels with {resample or 'no re'}sampling"
            layers[name] = Conv(width, width, size, settings, resample), width
    return layers


def _output_and_gradients(layer: nn.Module, x: Tensor, precision: str) -> list[Tensor]:
    for value in layer.parameters():
        if value.ndim == 4:  # the layout picks the kernel, and this is training's
            value.data = value.data.contiguous(memory_format=torch.channels_last)
    x = x.to(HALF_DTYPES.get(precision, x.dtype), memory_format=torch.channels_last).requires_grad_()
    with autocast(x.device, precision):
        output = layer(x)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    gradients = torch.autograd.grad(output, [x, *layer.parameters()], direction)
    return [each.detach().cpu().double() for each in (output, *gradients)]
