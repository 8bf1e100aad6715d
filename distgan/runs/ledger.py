"""The record of what a run has written. The run deletes or replaces nothing else."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distgan.core.credentials import without_credentials
from distgan.core.errors import notify
from distgan.core.files import atomic, remove
from distgan.runs.folder import RunFolder, append_record, read_records

HEAD_BYTES = 2**16  # covers the checksums of a checkpoint and of a snapshot


class Ledger:
    """A file or folder is the run's own while it is as the run wrote it. A user's edit or addition makes it theirs."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._written = {(entry.get("path"), entry.get("stamp")) for entry in read_records(folder.ledger)}

    def owns(self, path: Path) -> bool:
        return not path.is_symlink() and path.exists() and (self._name(path), _stamp(path)) in self._written

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path]:
        """Like `atomic`. The record comes before the rename, so that no crash leaves a stranger behind."""
        with atomic(target) as partial:
            yield partial
            name, stamp = self._name(target), _stamp(partial)
            if (name, stamp) not in self._written:
                append_record(self._folder.ledger, {"path": name, "stamp": stamp})
                self._written.add((name, stamp))
            if os.path.lexists(target) and not (target.is_file() and self.owns(target)):
                self.clear(target)

    def write_text(self, target: Path, text: str, private: bool = False) -> None:
        """A file that has to hold credentials is for its owner alone."""
        with self.writing(target) as partial:
            partial.touch(0o600 if private or without_credentials(text) != text else 0o666)
            partial.write_text(text, encoding="utf-8")

    def clear(self, path: Path) -> None:
        """Free a name that the run needs."""
        if self.owns(path):
            remove(path)
            return
        names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        notify(f"The run has no record of writing {path} as it is, so it keeps that as {kept.name}.")

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.root).as_posix()


def _stamp(path: Path) -> str:
    """From names, sizes and first bytes, which a copy of the run keeps, and which cost little to read."""
    hasher = hashlib.blake2b(digest_size=8)
    for file in filter(Path.is_file, (path, *sorted(path.rglob("*")))):
        with file.open("rb") as content:
            hasher.update(f"{str(file.relative_to(path))!a} {file.stat().st_size}".encode() + content.read(HEAD_BYTES))
    return hasher.hexdigest()
