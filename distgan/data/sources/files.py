"""The files of a folder, a zip file or tar files, read in place."""

import bz2
import gzip
import itertools
import lzma
import os
import struct
import sys
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from distgan.core.errors import UserError
from distgan.data.labels import sidecars
from distgan.data.labels.columns import LabelChoice
from distgan.data.layouts.tar_names import TarFiles
from distgan.data.shards import tars
from distgan.data.sources.items import DamagedImage, InMemory, is_image, is_litter, printable, read_file, stamp
from distgan.data.text import decode_names

_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1


class Tree(ABC):
    """Named files, without litter. They go by their positions in `names`."""

    tars: TarFiles | None = None
    parts: Sequence[int] = ()
    """With `tars`, the one that holds each file."""

    def __init__(self, where: str, names: list[str], inner: list[str] | None = None) -> None:
        """`inner` has the names within the tar files."""
        self.where, self.names = where, names
        self.folders = [sys.intern(name.rpartition("/")[0]) for name in inner or names]

    @abstractmethod
    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        """A function that reads each of these files. The indices rise."""

    @abstractmethod
    def stamps(self, indices: Iterable[int]) -> Iterable[object]:
        """Values that change when one of these files does."""

    def values(self, indices: Sequence[int], choice: LabelChoice) -> Iterator[Any]:
        """What `sidecars.parse` makes of each of these files."""
        for index, read in zip(indices, self.readers(indices), strict=True):
            try:
                yield sidecars.parse(self.names[index], read(), choice)
            except (OSError, DamagedImage) as error:
                yield sidecars.Unreadable(str(error).rstrip("."))

    def damage(self) -> dict[int, str]:
        """The images that are known to be damaged, each with a message."""
        return {}


class Folder(Tree):
    """`files` has the names as the system spells them, and `names` as text."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.root = str(path.resolve())
        self.files, self.empty_folders = _walk(self.root)
        names = [name if name.isascii() else os.fsencode(name).decode(errors="surrogateescape") for name in self.files]
        super().__init__(str(path), decode_names(names, encoding, str(path)))

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        return (partial(read_file, f"{self.root}/{self.files[index]}") for index in indices)

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        for index in indices:
            with suppress(OSError):  # a broken link is named when it is read
                yield stamp(f"{self.root}/{self.files[index]}")


class Zip(Tree):
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                infos = [info for info in archive.infolist() if not info.is_dir()]
        except (zipfile.BadZipFile, ValueError) as error:
            raise UserError(f"{path} is cut, damaged or no zip file ({error}). Copy it again.") from None
        # Without the flag, `zipfile` takes a name for code page 437. Tools write UTF-8, or their user's code page.
        plain = [info for info in infos if not info.flag_bits & _UTF8_FLAG and info.filename == info.orig_filename]
        raw = [info.filename.encode("cp437").decode(errors="surrogateescape") for info in plain]
        decoded = dict(zip(plain, decode_names(raw, encoding, str(path)), strict=True))
        names = {info: tars.relative(decoded.get(info, info.filename).replace("\\", "/")) for info in infos}
        self.members = sorted((info for info in infos if not is_litter(names[info])), key=names.__getitem__)
        super().__init__(str(path), [names[info] for info in self.members])
        _refuse_repeats(self.names, self.where)
        if any(info.flag_bits & _ENCRYPTED_FLAG for info in self.members):
            raise UserError(f"{path} needs a password. Unpack it, and give the folder.")

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        path = str(self.path.resolve())
        return (partial(_read_zipped, path, self.members[index]) for index in indices)

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        return ((self.members[index].CRC, self.members[index].file_size) for index in indices)


class TarListing(NamedTuple):
    """The files of one tar, in the order of their bytes."""

    names: list[str]
    places: np.ndarray
    """A row of offset and size for each."""

    @classmethod
    def of(cls, files: Iterable[tars.File]) -> "TarListing":
        ordered = sorted(files, key=lambda file: file.offset)
        return cls([file.name for file in ordered], np.array([file[1:3] for file in ordered], np.int64).reshape(-1, 2))


class Tars(Tree):
    tars: TarFiles

    def __init__(
        self, where: str, files: TarFiles, encoding: str | None, listings: Sequence[TarListing] | None = None
    ) -> None:
        """Without `listings`, the files are local, and are listed here."""
        listings = listings or list(map(list_tar, files.urls))
        inner = decode_names([name for listing in listings for name in listing.names], encoding, where)
        prefixes, titles = (decode_names(list(names), encoding, where) for names in (files.prefixes, files.titles))
        self.tars = replace(files, prefixes=prefixes, titles=titles)
        self.parts = [part for part, listing in enumerate(listings) for _ in listing.names]
        super().__init__(where, [prefixes[part] + name for part, name in zip(self.parts, inner, strict=True)], inner)
        self.places = np.concatenate([listing.places for listing in listings])
        _refuse_repeats(self.names, where)

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        for part, group in itertools.groupby(indices, self.parts.__getitem__):
            path, places = self.tars.urls[part], (self.places[index].tolist() for index in group)
            if _decompressor(path) is None:
                yield from (partial(read_file, path, offset, size) for offset, size in places)
                continue
            with unpacking(path) as file:  # can only be read from the front
                for (offset, size), links in itertools.groupby(places):
                    file.seek(offset)
                    read = InMemory(file.read(size))
                    yield from (read for _ in links)

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        return map(stamp, self.tars.urls)


def list_tar(path: str) -> TarListing:
    with unpacking(path) as file:
        return TarListing.of(tars.files(file, path))


@contextmanager
def unpacking(path: str) -> Iterator[IO[bytes]]:
    """A local tar file, whatever it is compressed with."""
    try:
        with (_decompressor(path) or open)(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is cut or damaged ({error}). Copy it again.") from None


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


def _refuse_repeats(names: list[str], where: str) -> None:
    """Unpacking would keep only the last, while webdataset would read each."""
    if repeated := [name for name, times in Counter(names).items() if times > 1 and is_image(name)]:
        raise UserError(
            f"{where} has several files named {printable(repeated[0])!r}. Give each sample a key of its own, or "
            "unpack the archive if only the last one counts."
        )


def _decompressor(path: str) -> Any:
    head = read_file(path, 0, 6)
    return next((opener for magic, opener in _COMPRESSIONS.items() if head.startswith(magic)), None)


def _read_zipped(path: str, info: zipfile.ZipInfo) -> bytes:
    """Without a `ZipFile`, which would hold the whole directory again in each worker."""
    try:
        if info.file_size >= tars.MOST_MEMBER_BYTES:
            raise ValueError(f"it is over the limit of {tars.MOST_MEMBER_BYTES:,} bytes")
        with open(path, "rb") as file:
            file.seek(info.header_offset)
            file.seek(sum(_ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))), 1)
            return zipfile.ZipExtFile(file, "r", info).read()
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, ValueError) as error:
        raise DamagedImage(f"{info.filename} cannot be read from {Path(path).name}: {error}.") from None
