"""Mistakes that a user can mend, messages to the user, and whether another start would be of use."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

VERDICT_FILE = "DISTGAN_VERDICT_FILE"


class UserError(Exception):
    """One message that names the cause and the remedy."""


class PassingFault(UserError):
    """A fault of the machine or the network, which the same command may not meet again."""


def forbid_requeue(verdict: str) -> None:
    """Tell the batch script, if there is one."""
    if path := os.environ.get(VERDICT_FILE):
        with suppress(OSError):
            Path(path).write_text(verdict)


@contextmanager
def no_requeue_on(error_type: type[Exception], verdict: str) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        if not isinstance(error, PassingFault):
            forbid_requeue(verdict)
        raise


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def ended_in_error() -> bool:
    """For exit handlers. Python keeps an exception that nothing caught, and a command keeps the one it reported."""
    return hasattr(sys, "last_value")


def is_interactive() -> bool:
    """In a notebook or at a prompt, where ending the process would lose all else that the user has in it."""
    return hasattr(sys, "ps1")


def notify(message: str) -> None:
    """Tell the user something on standard error, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)
