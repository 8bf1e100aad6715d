"""How the device multiplies while scoring."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def plain_float32(device: torch.device, tf32: bool = False) -> Iterator[None]:
    """Make float32 mean float32: cuDNN rounds to TF32 unless told otherwise, and the caller may be under autocast."""
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul) if device.type == "cuda" else ()  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "tf32" if tf32 else "ieee"
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def inner_products(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ. On AMD processors oneDNN is twice as fast as the BLAS behind `@`."""
    if a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return a @ b.T


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device
