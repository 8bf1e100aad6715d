"""Process-wide switches that make a device fast, or repeatable."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
USABLE_SHARE = 0.9  # of a GPU's free memory; the rest is for cuDNN's workspaces and the allocator's gaps
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")

_undo, _runs, _turn = ExitStack(), 0, threading.Lock()


def tune_device(device: torch.device, deterministic: bool = False) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.set_deterministic_debug_mode("error")
    elif device.type == "cpu":
        # glibc returns each large tensor to the kernel, and faulting it in again can cost more than computing it.
        _mallopt({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1})


@contextmanager
def tuning_undone() -> Iterator[None]:
    """Undo `tune_device` and the compiler's options at the end. Of runs in several threads, the last one does."""
    global _runs
    with _turn:
        _runs += 1
        if _runs == 1:
            _note_switches()
    try:
        yield
    finally:
        with _turn:
            _runs -= 1
            if not _runs:
                _undo.close()


def _note_switches() -> None:
    from torch._functorch import config

    switches = (
        (torch.backends.cudnn, "benchmark"),
        (config, "backward_pass_autocast"),
        (config, "force_non_lazy_backward_lowering"),
    )
    for owner, name in switches:
        _undo.callback(setattr, owner, name, getattr(owner, name))
    _undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    _undo.callback(os.environ.update, {name: os.environ[name] for name in _VARIABLES if name in os.environ})
    for name in _VARIABLES:
        _undo.callback(os.environ.pop, name, None)
    # glibc does not tell its values. These are the ones that it comes to by itself once large blocks are freed.
    _undo.callback(_mallopt, {M_MMAP_MAX: 2**16, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26})


def _mallopt(values: dict[int, int]) -> None:
    for option in values.items() if platform.libc_ver()[0] == "glibc" else ():
        ctypes.CDLL(None).mallopt(*option)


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
