"""One image of a source, and what all sources have in common."""

import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import xxhash

from distgan.config.data import Condition, DataSpec
from distgan.core.errors import UserError

_READABLE = "jpg jpeg jpe jfif png bmp gif tif tiff webp avif ppm pgm pbm pnm jp2 j2k tga"
_UNREADABLE = "heic heif jxl dcm exr dng cr2 cr3 nef arw"  # listed so that such files are named, not passed over
_IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in _READABLE.split() + _UNREADABLE.split())
_LITTER = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"})

Payload = bytes | np.ndarray
P = TypeVar("P", bound=Payload, covariant=True)
Label = int | np.ndarray


class DamagedImage(UserError):
    """A file that gives no image. Commands can leave it out on request."""


@dataclass(slots=True)
class Item:
    """`read()` gives a file's bytes or an array. Items can be sent to other processes."""

    name: str
    condition: Label
    read: Callable[[], Payload]
    packed: bool = False
    """Its intensity range and bands have been applied already."""


@dataclass(slots=True)
class InMemory(Generic[P]):
    """The `read` of a payload that is in memory."""

    payload: P

    def __call__(self) -> P:
        return self.payload


class Source(ABC):
    condition: Condition
    count: int | None
    spec: DataSpec | None = None
    """What a packed set records about itself."""
    strays: Sequence[str] = ()
    """Images that lie beside the class folders, such as a `grid.png`. They are not among the items."""
    split: str | None = None
    """The split that is read, where the source has splits."""
    left_out: Sequence[str] = ()
    """Short sentences on what the source passed over, such as other splits or files that are no images."""

    @abstractmethod
    def items(self) -> Iterator[Item]:
        """The same order each time."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the content does."""

    def name_at(self, position: int) -> str:
        """For a message, since it goes through all items before that one."""
        return next(itertools.islice(self.items(), position, None)).name


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES


def is_grid(name: str) -> bool:
    """Whether a name has the word "grid", as `fake_grid2.png` and `SampleGrid.png` do and `ingrid.jpg` does not."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name.rpartition("/")[2])
    return "grid" in map(str.lower, words)


def is_litter(name: str) -> bool:
    """Whether a system or an editor made this file, or a folder above it."""
    if "/" in name:
        return any(map(is_litter, name.split("/")))
    return (name[:1] == "." and name not in (".", "..")) or name.lower() in _LITTER


def read_file(path: str, offset: int = 0, size: int = -1) -> bytes:
    with open(path, "rb", buffering=0 if size < 0 else -1) as file:
        file.seek(offset)
        return file.read(size)


def stamp(path: str | Path) -> tuple[int, ...]:
    """Differs after any write to a file, also one that puts the modification time back."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest(parts: Iterable[object]) -> str:
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode())
        hasher.update(b"\0")
    return hasher.hexdigest()


def some(names: Sequence[object], most: int = 5) -> str:
    """A list that is short enough for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return printable(", ".join(map(str, names[:most]))) + more


def printable(text: str) -> str:
    """With a ? for each byte of a file name that is not UTF-8."""
    return text if text.isascii() else text.encode(errors="replace").decode()
