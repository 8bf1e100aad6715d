"""Checkpoints that are written while training goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor


class BackgroundSaver:
    """Training waits only for a copy into host memory, and for the save before if that is still under way."""

    def __init__(self, tensors: dict[str, Tensor], minutes: float = 0) -> None:
        self._copies: dict[str, Tensor] = {}
        self._reserve(tensors)
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._interval = minutes * 60 or float("inf")
        self._deadline = time.monotonic() + self._interval

    @property
    def busy(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def asks_for_save(self) -> bool:
        """True once when the minutes are over, and after a failed save, whose error the next one raises."""
        if self._saving and self._saving.done() and self._saving.exception():
            return True
        overdue = time.monotonic() > self._deadline
        if overdue:
            self._deadline = float("inf")
        return overdue

    def save(self, tensors: dict[str, Tensor], write: Callable[[dict[str, Tensor]], None]) -> None:
        self.wait()
        self._reserve(tensors)
        for name, tensor in tensors.items():
            self._copies[name].copy_(tensor.detach(), non_blocking=tensor.is_cuda)
        if any(tensor.is_cuda for tensor in tensors.values()):
            torch.cuda.synchronize()  # here, because in the other thread it could spoil the capture of a graph
        # A thread for each save: one that stayed would keep its OpenMP team, which slows every later step on a CPU.
        self._thread = ThreadPoolExecutor(1)
        self._saving = self._thread.submit(write, {name: self._copies[name] for name in tensors})
        self._thread.shutdown(wait=False)
        self._deadline = time.monotonic() + self._interval

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _reserve(self, tensors: dict[str, Tensor]) -> None:
        """Fresh pages cost more than the copy into them, so they are made once, and touched."""
        for name, tensor in tensors.items():
            if name not in self._copies or self._copies[name].shape != tensor.shape:
                self._copies[name] = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).zero_()
