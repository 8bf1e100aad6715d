"""How much memory a step needs, estimated from a small forward pass and not by running out of it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from distgan.config.settings import Settings
from distgan.models.discriminator import Discriminator
from distgan.models.generator import Generator
from distgan.runtime.precision import autocast

PROBE_BATCH = 7  # an unusual width, so a tensor's first dimension tells activations from weights
MAX_ELEMENTS = 2**31 - 1  # cuDNN's fast kernels index with 32 bits
LIVE_MAPS = 6  # of the largest feature map, beyond those saved, while a block runs forwards or backwards
PENALTY_FACTOR = 4  # a second derivative keeps both passes, and the whole attention map
STATE_COPIES = 8  # of the parameters: gradient, moments, average, prepared kernels with their gradients, a snapshot


@dataclass(frozen=True)
class Activations:
    """Of one sample in one network."""

    saved: int
    """Bytes kept for the backward pass."""
    largest: int
    """Bytes of the largest map."""
    elements: int
    """Elements of the largest map."""


@dataclass(frozen=True)
class Footprint:
    settings: Settings
    g: Activations
    d: Activations
    state: int

    def peak(self, micro: int) -> int:
        train, loss = self.settings.train, self.settings.loss
        largest = LIVE_MAPS * max(self.g.largest, self.d.largest)
        d_pass = (self.d.saved + LIVE_MAPS * self.d.largest) * (PENALTY_FACTOR if loss.r1 or loss.r2 else 2)
        g_pass = (self.g.saved + self.d.saved + largest) * train.g_batch_multiple
        return self.state + micro * max(d_pass, g_pass, LIVE_MAPS * self.g.largest * train.d_steps)

    def fits(self, micro: int, memory: int) -> bool:
        train = self.settings.train
        elements = max(self.g.elements, self.d.elements) * max(2, train.d_steps, train.g_batch_multiple)
        return self.peak(micro) <= memory and micro * elements <= MAX_ELEMENTS


def measure_footprint(
    generator: Generator, discriminator: Discriminator, conditions: Tensor, settings: Settings, precision: str
) -> Footprint:
    """From a forward pass on a few samples, which leaves the networks as they were."""
    networks = nn.ModuleList([generator, discriminator])
    buffers = [buffer.clone() for buffer in networks.buffers()]
    z = torch.zeros(len(conditions), *generator.noise_shape(conditions), device=conditions.device)
    with autocast(conditions.device, precision), torch.backends.cudnn.flags(enabled=True, benchmark=False):
        images, g = _activations(generator, z, conditions)
        _, d = _activations(discriminator, images, conditions)
    for buffer, before in zip(networks.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return Footprint(settings, g, d, STATE_COPIES * sum(value.nbytes for value in networks.parameters()))


def _activations(network: nn.Module, *inputs: Tensor) -> tuple[Tensor, Activations]:
    saved: dict[int, Tensor] = {}
    maps: list[tuple[int, int]] = []

    def keep(tensor: Tensor) -> None:
        if tensor.ndim == 4 and len(tensor) == PROBE_BATCH:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    def note(module: nn.Module, arguments: object, output: object) -> None:
        if isinstance(output, Tensor):
            maps.append((output.nbytes // PROBE_BATCH, output.numel() // PROBE_BATCH))

    hooks = [module.register_forward_hook(note) for module in network.modules()]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        output = network(*inputs)
    for hook in hooks:
        hook.remove()
    return output, Activations(sum(tensor.nbytes for tensor in saved.values()) // PROBE_BATCH, *max(maps))
