"""Stopping in the midst of long work that the next start can simply do again."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from distgan.runtime.ranks import Runtime
from distgan.training.supervision.preemption import StopRequests


class Interrupted(BaseException):
    """The run ends at its newest checkpoint. No `except Exception` in a library may swallow this."""


@contextmanager
def abandoned_on_request(requests: StopRequests, runtime: Runtime) -> Iterator[None]:
    """For work right after a checkpoint. Several ranks finish what they have begun, since they must leave together."""

    def hear(number: int, frame: FrameType | None) -> None:
        if callable(handler := handlers[number]):
            signal.signal(number, handler)  # the way out is not interrupted again
            handler(number, frame)
        raise Interrupted(requests.reason)

    if reason := agreed_stop(requests, runtime):
        raise Interrupted(reason)
    at_once = runtime.world_size == 1 and threading.current_thread() is threading.main_thread()
    handlers = {int(number): signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if at_once}
    try:
        for number in handlers:
            signal.signal(number, hear)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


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
