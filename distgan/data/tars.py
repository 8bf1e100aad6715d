"""The members of a tar file, with the checks that `tarfile` leaves out, and a quick writer."""

import tarfile
from collections.abc import Iterator
from typing import IO

from distgan.errors import UserError

BLOCK = 512
END = bytes(2 * BLOCK)
_TEMPLATE = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_OWNER, _REST = _TEMPLATE[100:124], _TEMPLATE[156:]
_FIXED_SUM = sum(_OWNER) + sum(_TEMPLATE[136:148]) + 8 * ord(" ") + sum(_REST)


def member(name: str, data: bytes) -> bytes:
    """Header, data and padding. The time and the owner are zero, so the bytes depend on nothing else."""
    title, size = name.encode(), b"%011o\0" % len(data)
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(title) + sum(size))
    header = (title.ljust(100, b"\0"), _OWNER, size, _TEMPLATE[136:148], checksum, _REST)
    return b"".join((*header, data, bytes(-len(data) % BLOCK)))


def scan(file: IO[bytes], where: str, end: int | None = None) -> Iterator[tarfile.TarInfo]:
    """The members from the file's position on, with offsets in the file.

    `tarfile` takes a cut at a member's edge, a broken header and a zeroed stretch for the end of the archive.
    """
    try:
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8")
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            yield info
        file.seek(archive.offset)
        most = tarfile.RECORDSIZE + BLOCK  # the end mark, padded to a record
        tail = file.read(most + 1 if end is None else min(most + 1, end - archive.offset))
    except (tarfile.TarError, EOFError, ValueError) as error:
        raise UserError(f"{where} is cut, damaged or no tar file ({error}). Copy it again.") from None
    if not BLOCK <= len(tail) <= most or any(tail):
        problem = "is cut short" if len(tail) < BLOCK else "is damaged or zeroed"
        raise UserError(f"{where} {problem} at byte {archive.offset:,}. Copy it again.")
