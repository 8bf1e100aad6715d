"""Hearing a request to stop, and agreeing on it between ranks."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import torch
from torch import Tensor

from distgan.core.errors import is_interactive
from distgan.runtime.ranks import Runtime

STOP_FILE = "DISTGAN_STOP_FILE"


class Interrupted(BaseException):
    """The run ends at its newest checkpoint. No `except Exception` in a library may swallow this."""


class StopRequests:
    """Ctrl-C, SIGTERM, SIGUSR1, a closed terminal and the batch script's stop file."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._interrupted_at = 0.0
        self._next_look = 0.0
        self.at_once = False
        """While set, the next Ctrl-C or SIGTERM raises `Interrupted`."""

    def __enter__(self) -> "StopRequests":
        heard = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            heard.append(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._hear) for number in heard if _may_handle(number)}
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
        if number == signal.SIGINT and not self._interrupted_at:
            self._interrupted_at = time.monotonic()
            with suppress(OSError):  # not `print`: the handler may have interrupted one
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit without.\n")
        elif number == signal.SIGINT and time.monotonic() - self._interrupted_at > 1:  # sooner, a parent passed it on
            if is_interactive():
                raise KeyboardInterrupt
            os._exit(128 + number)
        if self.at_once and number in (signal.SIGINT, signal.SIGTERM):
            self.at_once = False  # the way out is not interrupted again
            raise Interrupted(self.reason)


@contextmanager
def abandoned_on_request(requests: StopRequests, runtime: Runtime) -> Iterator[None]:
    """For work right after a checkpoint. Several ranks finish what they have begun, since they must leave together."""
    if reason := agreed_stop(requests, runtime):
        raise Interrupted(reason)
    try:
        requests.at_once = runtime.world_size == 1
        yield
    finally:
        requests.at_once = False


@contextmanager
def compiler_may_be_killed(requests: StopRequests, compiling: bool) -> Iterator[None]:
    """A signal to the whole job also ends the C++ compiler, and with it the step."""
    try:
        yield
    except Exception:
        if compiling and requests.reason:
            raise Interrupted(requests.reason) from None
        raise


def agreed_stop(requests: StopRequests, runtime: Runtime) -> str | None:
    """Collective. The reason to stop that any rank has heard."""
    return next(filter(None, runtime.gather(requests.reason if requests.pending() else None)), None)


def _may_handle(number: int) -> bool:
    """A handler that a program around Python has set could not be put back."""
    return threading.current_thread() is threading.main_thread() and signal.getsignal(number) is not None


class SharedFlags:
    """Flags that any rank can raise, and that all ranks then see at the same step.

    On CUDA a vote is queued behind its step and read two steps later, so the device never waits for the host. That
    also keeps the host from running far ahead, where a stop or a hang would be noticed late.
    """

    LAG = 2

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._queued: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def any_rank(self, *flags: bool) -> list[bool]:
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
