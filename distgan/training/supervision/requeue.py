"""Telling the batch script that a requeue would be of no use. Nothing here imports torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from distgan.core.errors import PassingFault

VERDICT_FILE = "DISTGAN_VERDICT_FILE"


def forbid_requeue(verdict: str) -> None:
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
