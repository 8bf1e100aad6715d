"""The files of a folder."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from distgan.data.items import is_litter, read_file, stamp
from distgan.data.trees import Tree


class Folder(Tree):
    def __init__(self, path: Path) -> None:
        self.path, self.root = path, str(path.resolve())
        self.names = sorted(_walk(self.root, "", frozenset()))

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        return (partial(read_file, f"{self.root}/{self.names[index]}") for index in indices)

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        for index in indices:
            with suppress(OSError):  # a broken link is named when it is read
                yield stamp(f"{self.root}/{self.names[index]}")


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    """Follows links, but not in circles."""
    above |= {os.path.realpath(folder)}
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_litter(entry.name):
                continue
            if not entry.is_dir():
                if entry.is_file() or entry.is_symlink():
                    yield prefix + entry.name
            elif os.path.realpath(entry.path) not in above:
                yield from _walk(entry.path, f"{prefix}{entry.name}/", above)
