"""The files of a zip or tar archive, read in place."""

import bz2
import gzip
import itertools
import lzma
import os
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from distgan.core.errors import UserError
from distgan.data.layouts.file_names import as_utf8, decode_names, printable
from distgan.data.layouts.tar_names import TarFiles, pick_tars
from distgan.data.shards import tars
from distgan.data.sources.items import DamagedImage, InMemory, Source, is_image, is_litter, read_file, stamp
from distgan.data.sources.trees import SourceOptions, Tree, TreeSource

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1


def open_archive(where: str, options: SourceOptions) -> Source | None:
    path = Path(where)
    if path.is_file() and where.lower().endswith(".zip"):
        return TreeSource(Zip(path, options.choice.encoding), options)
    return open_tars(path, [path], options) if path.is_file() and where.lower().endswith(_TAR_SUFFIXES) else None


def open_tars(path: Path, archives: list[Path], options: SourceOptions) -> Source:
    urls, choice = list(map(os.path.abspath, archives)), options.choice
    files = pick_tars(urls, str(path), options.split, choice.kind == "class")
    return TreeSource(Tars(str(path), files, choice.encoding), options)


@contextmanager
def unpacking(path: str) -> Iterator[IO[bytes]]:
    """A local tar file, whatever it is compressed with."""
    try:
        with (_decompressor(path) or open)(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is cut or damaged ({error}). Copy it again.") from None


class Zip(Tree):
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                infos = [info for info in archive.infolist() if not info.is_dir()]
        except (zipfile.BadZipFile, ValueError) as error:
            raise UserError(f"{path} is cut, damaged or no zip file ({error}). Copy it again.") from None
        # Without the flag, `zipfile` takes a name for code page 437. Tools write UTF-8, or their user's code page.
        flagged = [bool(info.flag_bits & _UTF8_FLAG) or info.filename != info.orig_filename for info in infos]
        raw = [as_utf8(info.filename.encode("cp437")) for info, flag in zip(infos, flagged, strict=True) if not flag]
        decoded = iter(decode_names(raw, encoding, str(path)))
        names = [
            tars.relative((info.filename if flag else next(decoded)).replace("\\", "/"))
            for info, flag in zip(infos, flagged, strict=True)
        ]
        order = sorted((at for at, name in enumerate(names) if not is_litter(name)), key=names.__getitem__)
        super().__init__(str(path), [names[at] for at in order])
        self.members = [infos[at] for at in order]
        _refuse_repeats(self.names, self.where)
        if any(info.flag_bits & _ENCRYPTED_FLAG for info in self.members):
            raise UserError(f"{path} needs a password. Unpack it, and give the folder.")

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        path = str(self.path.resolve())
        return (partial(_read_zipped, path, self.members[index]) for index in indices)

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        return ((self.members[index].CRC, self.members[index].file_size) for index in indices)


@dataclass(frozen=True)
class TarListing:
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
        inner = iter(decode_names([name for listing in listings for name in listing.names], encoding, where))
        prefixes, titles = (decode_names(list(names), encoding, where) for names in (files.prefixes, files.titles))
        parts = [part for part, listing in enumerate(listings) for _ in listing.names]
        names = [prefixes[part] + name for part, name in zip(parts, inner, strict=True)]
        super().__init__(where, names, replace(files, prefixes=prefixes, titles=titles), parts)
        self.places = np.concatenate([listing.places for listing in listings])
        _refuse_repeats(names, where)

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        for part, group in itertools.groupby(indices, self.parts.__getitem__):
            path, places = self.tars.urls[part], (self.places[index].tolist() for index in group)
            if _decompressor(path) is None:
                yield from (partial(read_file, path, offset, size) for offset, size in places)
                continue
            with unpacking(path) as file:  # can only be read from the front
                for (offset, size), links in itertools.groupby(places):
                    file.seek(offset)
                    held = InMemory(file.read(size))
                    yield from (held for _ in links)

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        return map(stamp, self.tars.urls)


def list_tar(path: str) -> TarListing:
    with unpacking(path) as file:
        return TarListing.of(tars.files(file, path))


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
