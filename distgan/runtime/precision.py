"""Which number format the convolutions run in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from distgan.core.errors import UserError

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: str, device: torch.device) -> str:
    if asked == "fp16" and device.type == "mps":
        raise UserError("Loss scaling for fp16 is not available on MPS. Use run.precision=fp32 or bf16.")
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without instructions of its own, bf16 on a CPU is slower than fp32.
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    if precision not in HALF_DTYPES:
        return nullcontext()
    # Cached casts would go stale inside a CUDA graph.
    return torch.autocast(device.type, HALF_DTYPES[precision], cache_enabled=False)


def full_precision(like: Tensor) -> AbstractContextManager[object]:
    """Suspend autocast on a tensor's device."""
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if _casts(kind) else nullcontext()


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


def narrow(tensor: Tensor) -> Tensor:
    """In autocast's format, if that is on."""
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if _casts(kind) else tensor


def _casts(kind: str) -> bool:
    return kind != "meta" and torch.is_autocast_enabled(kind)


def widen(tensor: Tensor) -> Tensor:
    """At least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
