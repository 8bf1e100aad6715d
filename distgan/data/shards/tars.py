"""The members of a tar file, with the checks that `tarfile` leaves out."""

import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from distgan.core.errors import UserError
from distgan.data.sources.items import is_litter

BLOCK = 512
END = bytes(2 * BLOCK)
MOST_MEMBER_BYTES = 2**31
_MOST_LINKS_IN_A_ROW = 40
_OTHER_RECORDS = tuple(blocks * BLOCK for blocks in (126, *(2**n for n in range(13))))  # what `tar -b` is given


class File(NamedTuple):
    """One that is too large, or a link that leads out of the archive, is empty, and so is named as damaged."""

    name: str
    offset: int
    size: int
    is_link: bool = False


def files(file: IO[bytes], where: str, prefix: str = "", end: int | None = None) -> Iterator[File]:
    """The files without litter, and then the links to them. A tar inside a tar counts as a folder.

    The stream stands at each file's first byte when that is yielded, and is only ever moved forwards.
    """
    found: dict[str, File] = {}
    links = {}
    for info in _scan(file, where, end):
        name = prefix + relative(info.name)
        if info.islnk() or info.issym():
            base = posixpath.dirname(info.name) if info.issym() else ""
            links[name] = prefix + relative(posixpath.join(base, info.linkname))
        elif not info.isfile() or is_litter(name):
            continue
        elif name.lower().endswith(".tar") and end is None:
            yield from files(file, f"{info.name} in {where}", f"{name[:-4]}/", info.offset_data + info.size)
        else:
            found[name] = File(name, info.offset_data, info.size if info.size < MOST_MEMBER_BYTES else 0)
            yield found[name]
    for name, target in links.items():
        for _ in range(_MOST_LINKS_IN_A_ROW):
            if target in found or target not in links:
                break
            target = links[target]
        if name not in found and not is_litter(name):  # tar links a file that it is given twice to itself
            yield found.get(target, File(name, 0, 0))._replace(name=name, is_link=True)


def relative(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))[1:]


class _Remembering:
    """Keeps the last read. To step back in a compressed stream is to unpack it again from its start."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.tell, self.seek, self.last = file, file.tell, file.seek, b""

    def read(self, size: int) -> bytes:
        self.last = self.file.read(size)
        return self.last


def _scan(file: IO[bytes], where: str, end: int | None) -> Iterator[tarfile.TarInfo]:
    """The members from the file's position on, with offsets in the file.

    `tarfile` takes a cut at a member's edge, a broken header and a zeroed stretch for the end of the archive.
    """
    start, stream = file.tell(), _Remembering(file)
    most = max(_OTHER_RECORDS) + len(END)
    try:
        archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")  # type: ignore[arg-type]
        while archive.offset > start and (info := archive.next()):
            archive.members.clear()  # type: ignore[attr-defined]
            yield info
        tail = stream.last + file.read(most if end is None else max(0, min(most, end - file.tell())))
    except (tarfile.TarError, EOFError, ValueError, RecursionError) as error:
        raise UserError(f"{where} is cut, damaged or no tar file ({error}). Copy it again.") from None
    tail = tail if end is None else tail[: max(0, end - archive.offset)]
    if len(tail) < BLOCK or any(tail):
        problem = "is cut short" if len(tail) < BLOCK else "is damaged"
        raise UserError(f"{where} {problem} at byte {archive.offset:,}. Copy it again.")
    # The end mark is padded to a whole record, of the usual size if that fits. Any other zeros were once files.
    length = archive.offset - start + len(tail)
    records = _OTHER_RECORDS if length % tarfile.RECORDSIZE else [tarfile.RECORDSIZE]
    if len(tail) > len(END) and not any(length % size == 0 and len(tail) <= size + BLOCK for size in records):
        raise UserError(
            f"{where} is zeroed from byte {archive.offset:,}: it has more zeros than end a tar file. Copy it again, "
            "or write it again if it was made with `tar -b`."
        )
