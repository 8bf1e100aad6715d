"""Hearing a request to stop, and agreeing on it between ranks."""

import os
import signal
import threading
import time
from collections import deque
from types import FrameType

import torch
from torch import Tensor

from distgan.runtime.ranks import Runtime

STOP_FILE = "DISTGAN_STOP_FILE"


class StopRequests:
    """Ctrl-C, SIGTERM, SIGUSR1 and the batch script's stop file."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._interrupted = False
        self._next_look = 0.0

    def __enter__(self) -> "StopRequests":
        heard = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
        may_listen = threading.current_thread() is threading.main_thread()
        self._handlers = {number: signal.signal(number, self._hear) for number in heard if may_listen}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def pending(self) -> bool:
        if self.reason is None and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + 0.5  # the file system may be remote
            if os.path.exists(os.environ.get(STOP_FILE, "")):
                self.reason = "a warning from SLURM"
        return self.reason is not None

    def _hear(self, number: int, _: FrameType | None) -> None:
        self.reason = signal.Signals(number).name
        if number == signal.SIGINT and not self._interrupted:
            self._interrupted = True
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if os.isatty(2):  # not `print`: the handler may have interrupted one
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit without.\n")


class Ballot:
    """Flags that any rank can raise, and that all ranks then see at the same step.

    On CUDA a vote is queued behind its step and read two steps later, so the device never waits for the host. That
    also keeps the host from running far ahead, where a stop or a hang would be noticed late.
    """

    LAG = 2

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._queued: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def vote(self, *flags: bool) -> list[bool]:
        if self._runtime.device.type == "cuda":
            return self._vote_behind_the_device(flags)
        if self._runtime.world_size == 1:
            return list(flags)
        return self._runtime.sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def _vote_behind_the_device(self, flags: tuple[bool, ...]) -> list[bool]:
        votes = torch.tensor(flags, dtype=torch.int32, pin_memory=True)
        if self._runtime.world_size > 1:
            votes.copy_(self._runtime.sum(votes.to(self._runtime.device, non_blocking=True)), non_blocking=True)
        counted = torch.cuda.Event()
        counted.record()
        self._queued.append((votes, counted))
        if len(self._queued) <= self.LAG:
            return [False] * len(flags)
        votes, counted = self._queued.popleft()
        counted.synchronize()
        return votes.bool().tolist()
