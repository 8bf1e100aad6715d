"""The files of a zip or tar archive, read in place. A tar inside a tar counts as a folder."""

import bz2
import gzip
import itertools
import lzma
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from distgan.data import tars
from distgan.data.items import DamagedImage, Held, is_litter, read_file, stamp
from distgan.data.trees import Tree
from distgan.errors import UserError

_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_MOST_MEMBER_BYTES = 2**31
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1


def open_stream(path: Path) -> IO[bytes]:
    return (_decompressor(path) or open)(path, "rb")


class Zip(Tree):
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                members = {_zip_name(info): info for info in archive.infolist() if not info.is_dir()}
        except (zipfile.BadZipFile, ValueError) as error:
            raise UserError(f"{path} is cut, damaged or no zip file ({error}). Copy it again.") from None
        self.names = sorted(name for name in members if not is_litter(name))
        self.members = [members[name] for name in self.names]
        if any(info.flag_bits & _ENCRYPTED_FLAG for info in self.members):
            raise UserError(f"{path} needs a password. Unpack it, and give the folder.")

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        path = str(self.path.resolve())
        return (partial(_read_zipped, path, self.members[index]) for index in indices)

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        return ((self.members[index].CRC, self.members[index].file_size) for index in indices)


class Tars(Tree):
    """One archive, or a folder of archives that each count as a folder."""

    def __init__(self, path: Path, parts: Sequence[Path] = ()) -> None:
        self.path, self.parts = path, [part.resolve() for part in parts or [path]]
        places: dict[str, tuple[int, int, int]] = {}
        for number, part in enumerate(parts or [path]):
            prefix = f"{part.name.rpartition('.t')[0]}/" if parts else ""
            try:
                with open_stream(part) as file:
                    _list(file, str(part), prefix, number, None, places)
            except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
                raise UserError(f"{part} is cut or damaged ({error}). Copy it again.") from None
        self.names = sorted((name for name in places if not is_litter(name)), key=places.__getitem__)
        self.places = [places[name] for name in self.names]

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        for number, group in itertools.groupby((self.places[index] for index in indices), key=lambda place: place[0]):
            part = self.parts[number]
            if _decompressor(part) is None:
                yield from (partial(read_file, str(part), offset, size) for _, offset, size in group)
                continue
            with open_stream(part) as file:  # can only be read from the front
                for _, offset, size in group:
                    file.seek(offset)
                    yield Held(file.read(size))

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        return map(stamp, self.parts)


def _list(
    file: IO[bytes], where: str, prefix: str, part: int, end: int | None, places: dict[str, tuple[int, int, int]]
) -> None:
    links = {}
    for info in tars.scan(file, where, end):
        name = prefix + _relative(info.name)
        if info.islnk() or info.issym():
            base = posixpath.dirname(info.name) if info.issym() else ""
            links[name] = prefix + _relative(posixpath.join(base, info.linkname))
        elif info.isfile() and name.lower().endswith(".tar") and end is None and not is_litter(name):
            file.seek(info.offset_data)
            _list(file, f"{info.name} in {where}", f"{name[:-4]}/", part, info.offset_data + info.size, places)
        elif info.isfile():
            places[name] = (part, info.offset_data, info.size if info.size < _MOST_MEMBER_BYTES else 0)
    # A link that leads out of the archive is an empty file, and so is named as damaged.
    places.update({name: places.get(target, (part, 0, 0)) for name, target in links.items()})


def _decompressor(path: Path) -> Any:
    head = read_file(str(path), 0, 6)
    return next((opener for magic, opener in _COMPRESSIONS.items() if head.startswith(magic)), None)


def _relative(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))[1:]


def _zip_name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            name = name.encode("cp437").decode()
    return _relative(name.replace("\\", "/"))


def _read_zipped(path: str, info: zipfile.ZipInfo) -> bytes:
    """Without a `ZipFile`, which would hold the whole directory again in each worker."""
    try:
        if info.file_size >= _MOST_MEMBER_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_MEMBER_BYTES:,} bytes")
        with open(path, "rb") as file:
            file.seek(info.header_offset)
            file.seek(sum(_ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))), 1)
            return zipfile.ZipExtFile(file, "r", info).read()
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, ValueError) as error:
        raise DamagedImage(f"{info.filename} cannot be read from {Path(path).name}: {error}.") from None
