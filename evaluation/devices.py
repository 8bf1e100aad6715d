"""Where scoring runs."""

import os

import torch

from distgan.core.errors import UserError
from distgan.runtime.ranks import Runtime, start_runtime


def choose_runtime(device: str | torch.device | None, join_ranks: bool = True) -> Runtime:
    if join_ranks and (device is None or "WORLD_SIZE" in os.environ):
        if str(device) == "cpu":
            os.environ["ACCELERATE_USE_CPU"] = "true"
        return start_runtime()
    try:
        chosen = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        return Runtime(torch.empty(0, device=chosen).device)
    except (RuntimeError, AssertionError):  # a build without CUDA asserts
        raise UserError(f"There is no device '{device}' here. Use cpu, cuda, cuda:N or mps.") from None
