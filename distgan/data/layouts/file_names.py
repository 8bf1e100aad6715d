"""File names as text. Until they are decoded, bytes that are not UTF-8 stand in them as surrogates."""

import re
from collections.abc import Iterable

from distgan.core.errors import UserError
from distgan.data.sources.items import some

_UNDECODED = re.compile("[\udc80-\udcff]")


def as_utf8(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def decode_names(names: list[str], encoding: str | None, where: str) -> list[str]:
    """Names that are all UTF-8 stay so: the encoding may be meant for a label table."""
    if not encoding or not any(map(_UNDECODED.search, names)):
        return names
    try:
        return [_bytes(name).decode(encoding) for name in names]
    except UnicodeDecodeError as error:
        raise UserError(
            f"{where} has a name that is not {encoding}: {_escaped(error.object)}. Check --encoding."
        ) from None


def refuse_undecoded(names: Iterable[str], where: str) -> None:
    """For names that carry meaning. Any other may be in any encoding."""
    if undecoded := sorted(filter(_UNDECODED.search, names)):
        raise UserError(
            f"{where} has names that are not UTF-8: {some([_escaped(_bytes(name)) for name in undecoded], 3)}. Rename "
            "them, or give `distgan pack` or `distgan eval` their encoding, such as `--encoding gbk`, "
            "`--encoding cp1252` or, for a zip file from Windows, `--encoding cp850`."
        )


def printable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def _bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _escaped(name: bytes) -> str:
    return name.decode("ascii", "backslashreplace")
