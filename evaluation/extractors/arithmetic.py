"""How the device multiplies while scoring."""

import torch
from torch import Tensor


def inner_products(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ. On AMD processors oneDNN is twice as fast as the BLAS behind `@`."""
    if a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return a @ b.T


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device
