"""From a seed to pixels, the same however many images are asked for."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distgan.core.errors import UserError
from distgan.models.decoded import DecodedGenerator
from distgan.models.generator import Generator
from distgan.runtime import compiler
from distgan.runtime.precision import autocast, choose_precision, plain_float32
from distgan.snapshots.truncation import THRESHOLD, picked_truncation

_PHILOX_BLOCK = 4  # numbers for each value of the counter


def noise(seed: int, indices: Iterable[int] | Tensor, shape: Sequence[int]) -> Tensor:
    """Standard normal float32 noise on the CPU. Each row depends on the seed and its own index alone."""
    wanted = indices.tolist() if isinstance(indices, Tensor) else [int(index) for index in indices]
    blocks = -(-math.prod(shape) // _PHILOX_BLOCK)
    bits = np.empty((len(wanted), blocks * _PHILOX_BLOCK), np.uint64)
    stream, position = np.random.Philox(seed), 0
    for row, index in enumerate(wanted):
        if index != position:
            stream.advance((index - position) * blocks)
        bits[row] = stream.random_raw(bits.shape[1])
        position = index + 1
    # NumPy promises the same raw bits in every release, but not the same normal numbers.
    uniform = ((bits[:, : math.prod(shape)] >> np.uint64(12)) + 0.5) / 2**52
    return torch.special.ndtri(torch.from_numpy(uniform)).float().reshape(len(wanted), *shape)


def noise_indices(streams: Tensor, numbers: Tensor) -> Tensor:
    """The noise index of image `number` of a subset: each has a sequence of its own."""
    return (streams << 32) + numbers


def truncate(z: Tensor, threshold: float | None) -> Tensor:
    """Make normal noise a normal cut off at ±threshold. Quantiles are kept, so an image changes smoothly with it."""
    if threshold is None:
        return z
    kept = math.erf(threshold / math.sqrt(2))
    return (math.sqrt(2) * torch.erfinv(kept * torch.erf(z.double() / math.sqrt(2)))).float()


def threshold_for(generator: object, truncation: float | None) -> float | None:
    """What `--truncation` cuts z off at. If it has picked the generator's statistics, `fitting_noise` does the rest."""
    return truncation if picked_truncation(generator) is None else None


def fitting_noise(generator: object, z: Tensor) -> Tensor:
    """From normal noise to that on which the generator's statistics were taken."""
    truncation = picked_truncation(generator)
    return z if truncation is None else truncation * truncate(z, THRESHOLD)


def to_uint8(images: Tensor) -> Tensor:
    """Images in [-1, 1] as a saved file has them."""
    return (images.float() * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8)


def sampling_precision(asked: str, device: torch.device) -> str:
    """Away from CUDA the default is float32, as `load_generator` computes."""
    return choose_precision("fp32" if asked == "auto" and device.type != "cuda" else asked, device)


class _SteadyRounding(TorchFunctionMode):
    """Keeps a CPU's rounding from depending on an image's place in the pass, or on the number of threads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, Tensor.matmul, Tensor.__matmul__) and not kwargs and args[0].dtype == torch.float32:
            return func(*(None if part is None else part.double() for part in args)).float()
        if func is F.conv2d and len(args) in (2, 3) and args[1].shape[2:] == (1, 1):
            # With one thread torch would pick another kernel for a 1×1, unless it is dilated, which changes nothing.
            kwargs = (kwargs or {}) | {"dilation": 2}
        return func(*args, **kwargs or {})


class Renderer:
    """Runs a generator on passes of one fixed shape.

    Kernels, and so the rounding, vary with the shape. With one shape an image's bits do not depend on its company.
    """

    def __init__(self, generator: Generator, size: int, precision: str = "fp32", compiled: bool = False) -> None:
        self.device = next(generator.parameters()).device
        self.generator, self.precision = generator, precision
        self.noise_shape = (generator.z_dim,)
        most, pixels = (256, 2**21) if self.device.type == "cuda" else (16, 2**17)
        if isinstance(generator, DecodedGenerator) and self.device.type == "cpu":
            most = 1  # no time goes into decoding the padding
        self.pass_size = max(1, min(most, pixels // size**2))
        self._rounding = _SteadyRounding if self.device.type == "cpu" and not compiled else nullcontext
        self._arithmetic = partial(plain_float32, self.device, tf32=precision == "tf32")
        self._forward = compiler.compiled(generator, self.device) if compiled else generator

    @torch.no_grad()
    def __call__(self, z: Tensor, conditions: Tensor) -> np.ndarray:
        """uint8 NHWC."""
        z = fitting_noise(self.generator, z)
        padded = torch.arange(len(z) + -len(z) % self.pass_size).clamp(max=len(z) - 1)
        passes = zip(*(part[padded].to(self.device).split(self.pass_size) for part in (z, conditions)), strict=True)
        pixels, total = [], torch.zeros((), device=self.device)
        for inputs in passes:
            with self._arithmetic(), autocast(self.device, self.precision), self._rounding():
                images = self._forward(*inputs)
            total += images.sum(dtype=torch.float32)
            pixels.append(to_uint8(images).permute(0, 2, 3, 1))
        if not total.isfinite():
            raise NotFinite(
                f"The generator's output is not finite in {self.precision}. Name an earlier snapshot"
                + ("." if self.precision == "fp32" else ", or try --precision fp32.")
            )
        return torch.cat(pixels)[: len(z)].contiguous().cpu().numpy()


class NotFinite(UserError):
    """NaN would be saved as black."""
