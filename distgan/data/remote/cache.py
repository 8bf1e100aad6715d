"""A bounded folder of downloads that many processes share."""

import errno
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeVar

from distgan.config.data import DataSettings
from distgan.core.errors import PassingFault
from distgan.core.files import PARTIAL_PREFIX, cache_root, locked

T = TypeVar("T")

STARTED = time.time()  # every rank imports this module before the ranks meet
_ABANDONED_SECONDS = 3600
_MOST_EVICTIONS = 5
_GONE = (errno.ENOENT, errno.ESTALE)


def again_if_evicted(work: Callable[[], T], forget: Callable[[], object] = lambda: None) -> T:
    """For work that opens a shared file and reads it. On NFS, a file that another node deletes is lost even if open."""
    for _ in range(_MOST_EVICTIONS):
        try:
            return work()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            forget()
    raise PassingFault(
        f"A file was deleted while it was being read, {_MOST_EVICTIONS} times in a row (stale file handle). Raise "
        "data.cache_gb, or give each node a DISTGAN_CACHE of its own."
    )


@dataclass(frozen=True)
class Cache:
    """The oldest files go first. Reading does not renew one: the order needs each piece for one window only."""

    limit: int
    folder: Path = field(default_factory=lambda: cache_root().absolute() / "shards")

    @classmethod
    def of(cls, settings: DataSettings) -> "Cache":
        return cls(int(settings.cache_gb * 1e9))

    def open(self, key: str) -> BinaryIO | None:
        with _unless_gone():
            return open(self.folder / key, "rb", buffering=0)
        return None

    def add(self, key: str, size: int, write: Callable[[Path], object]) -> BinaryIO:
        """The open file stays readable even if this machine evicts it at once."""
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
        with _unless_gone():
            (self.folder / key).unlink()

    def filling(self, key: str) -> AbstractContextManager[None]:
        return locked(self.folder / "locks" / key[:2])

    def _shrink_to(self, limit: int) -> None:
        files = []
        for entry in os.scandir(self.folder):
            with _unless_gone():
                if entry.is_file() and not entry.name.startswith(".nfs"):  # NFS's name for a deleted, open file
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        excess = sum(size for _, size, _ in files) - limit
        for written, size, name in sorted(files):
            if excess <= 0:
                break
            if not name.startswith(PARTIAL_PREFIX) or time.time() - written > _ABANDONED_SECONDS:
                self.discard(name)
                excess -= size


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise
