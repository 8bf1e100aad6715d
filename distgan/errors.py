"""Mistakes that a user can mend, and how a command reports them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """One message that names the cause and the remedy."""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """End a command with a message and no traceback when the cause lies outside the program."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


def notify(message: str) -> None:
    """Tell the user something on standard error, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)
