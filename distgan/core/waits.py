"""What this process is waiting for on purpose, so that the watchdog can tell a wait from a hang."""

from collections.abc import Iterator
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
