"""Waits on purpose, which the watchdog must tell from hangs, and threads that keep time beside them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

# "outside" is another job's lock, or a transfer that has time limits of its own.
Wait = Literal["ranks", "outside"]

_waits: list[Wait] = []


@contextmanager
def waiting_for(what: Wait) -> Iterator[None]:
    _waits.append(what)
    try:
        yield
    finally:
        _waits.remove(what)


def current_wait() -> Wait | None:
    return next(reversed(_waits), None)


@contextmanager
def repeating(seconds: float, work: Callable[[], object]) -> Iterator[None]:
    """Do work after each pause, in a thread that ends with the block. Work that ends the process is a deadline."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(min(seconds, threading.TIMEOUT_MAX)):
            work()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
