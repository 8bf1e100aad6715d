"""A bounded folder of downloads that many processes share."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from distgan.files import PARTIAL_PREFIX, cache_root, locked

_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Cache:
    """The oldest files go first. Reading does not renew one: the order needs each piece for one window only."""

    limit: int
    folder: Path = field(default_factory=lambda: cache_root().absolute() / "shards")

    def open(self, key: str) -> BinaryIO | None:
        try:
            return open(self.folder / key, "rb", buffering=0)
        except FileNotFoundError:
            return None

    def add(self, key: str, size: int, write: Callable[[Path], object]) -> BinaryIO:
        """The open file stays readable even if it is evicted at once."""
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"
        try:
            with locked(self.folder / "locks" / "room"):
                self._shrink_to(self.limit - size)
                with open(partial, "wb") as reservation:
                    reservation.truncate(size)
            write(partial)
            file = open(partial, "rb", buffering=0)  # noqa: SIM115
            partial.replace(self.folder / key)
        finally:
            partial.unlink(missing_ok=True)
        self._shrink_to(self.limit)
        return file

    def renew(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self.folder / key)

    def discard(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)

    @contextmanager
    def filling(self, key: str) -> Iterator[None]:
        with locked(self.folder / "locks" / key[:2]):
            yield

    def _shrink_to(self, limit: int) -> None:
        files = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if entry.is_file():
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        excess = sum(size for _, size, _ in files) - limit
        for written, size, name in sorted(files):
            if excess <= 0:
                break
            if not name.startswith(PARTIAL_PREFIX) or time.time() - written > _ABANDONED_SECONDS:
                self.discard(name)
                excess -= size
