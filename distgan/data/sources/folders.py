"""The files of a folder."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from distgan.data.layouts.file_names import as_utf8, decode_names
from distgan.data.sources.items import is_litter, read_file, stamp
from distgan.data.sources.trees import Tree


class Folder(Tree):
    """`files` has the names as the system spells them, and `names` as text."""

    is_archive = False

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.root = str(path.resolve())
        self.files, self.empty_folders = _walk(self.root)
        names = [name if name.isascii() else as_utf8(os.fsencode(name)) for name in self.files]
        super().__init__(str(path), decode_names(names, encoding, str(path)))

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        return (partial(read_file, f"{self.root}/{self.files[index]}") for index in indices)

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        for index in indices:
            with suppress(OSError):  # a broken link is named when it is read
                yield stamp(f"{self.root}/{self.files[index]}")


def _walk(root: str) -> tuple[list[str], list[str]]:
    """The files, and the folders that hold nothing. Follows links, but not in circles."""
    files, empty = [], []
    waiting = [("", root, frozenset([root]))]
    while waiting:
        prefix, folder, above = waiting.pop()
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not is_litter(entry.name)]
        for entry in visible:
            if not entry.is_dir():
                if entry.is_file() or entry.is_symlink():
                    files.append(prefix + entry.name)
            elif (real := os.path.realpath(entry.path) if entry.is_symlink() else entry.path) not in above:
                waiting.append((f"{prefix}{entry.name}/", real, above | {real}))
        if prefix and not visible:
            empty.append(prefix[:-1])
    return sorted(files), sorted(empty)
