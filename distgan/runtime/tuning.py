"""Process-wide switches that make a device fast, or repeatable."""

import ctypes
import os
import platform

import psutil
import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
USABLE_SHARE = 0.9  # of a GPU's free memory; the rest is for cuDNN's workspaces and the allocator's gaps


def tune_device(device: torch.device, deterministic: bool = False) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    elif device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # glibc returns each large tensor to the kernel, and faulting it in again can cost more than computing it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def usable_memory(device: torch.device) -> int:
    """Bytes that one rank may plan with."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(USABLE_SHARE * torch.cuda.mem_get_info(device)[0])
    # Of the total and not of what is free, so that the same command makes the same plan.
    return int(0.4 * psutil.virtual_memory().total) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def wait_for_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
