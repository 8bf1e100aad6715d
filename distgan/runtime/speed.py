"""How fast this device computes."""

import timeit

import torch

from distgan.runtime.precision import HALF_DTYPES, choose_precision
from distgan.runtime.tuning import wait_for_device


def planning_rate(device: torch.device, asked: str) -> float:
    """A CPU's is that of float32: bf16 multiplies its rate on large products, but gains far less in a step."""
    return matrix_rate(device, choose_precision(asked, device) if device.type == "cuda" else "fp32")


def matrix_rate(device: torch.device, precision: str, tries: int = 3) -> float:
    """FLOP/s of the fastest of several large square products."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.arange(side**2, device=device).sin().view(side, side).to(HALF_DTYPES.get(precision, torch.float32))

    def multiply() -> None:
        torch.mm(matrix, matrix.T)
        wait_for_device(device)

    return 2 * side**3 / min(timeit.repeat(multiply, number=1, repeat=tries))
