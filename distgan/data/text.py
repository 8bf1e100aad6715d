"""Users' text, from its bytes. Until a file name is decoded, bytes that are not UTF-8 stand in it as surrogates."""

import codecs
import json
import re
from collections.abc import Iterable

from distgan.core.errors import UserError
from distgan.data.sources.items import some

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding, such as `--encoding cp1252` or `--encoding gbk`."
_UNDECODED = re.compile("[\udc80-\udcff]")


def check_encoding(name: str | None, others: str = "") -> None:
    try:
        "".encode("utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise UserError(f"--encoding takes {others}a text encoding such as gbk or cp1252, not {name!r}.") from None


def decode_text(data: bytes, where: str, encoding: str | None = None, remedy: str = _NAME_THE_ENCODING) -> str:
    """As the byte-order mark says. Without one, in `encoding` or else in UTF-8."""
    codec = json.detect_encoding(data) if data.startswith(_MARKS) else encoding or "utf-8"
    try:
        text = data.decode(codec)
    except UnicodeError:
        raise UserError(f"{where} is not text in {codec.upper()}. {remedy}") from None
    if "\0" in text.rstrip("\0"):
        raise UserError(f"{where} is not text in {codec.upper()}: it has zero bytes. {remedy}")
    return text


def decode_names(names: list[str], encoding: str | None, where: str) -> list[str]:
    """Names that are all UTF-8 stay so: the encoding may be meant for a label table."""
    if not encoding or not any(map(_UNDECODED.search, names)):
        return names
    try:
        return [name.encode(errors="surrogateescape").decode(encoding) for name in names]
    except UnicodeDecodeError as error:
        name = error.object.decode("ascii", "backslashreplace")
        raise UserError(f"{where} has a name that is not {encoding}: {name}. Check --encoding.") from None


def refuse_undecoded(names: Iterable[str], where: str) -> None:
    """For names that carry meaning. Any other may be in any encoding."""
    if undecoded := [name.encode(errors="surrogateescape") for name in sorted(filter(_UNDECODED.search, names))]:
        shown = some([name.decode("ascii", "backslashreplace") for name in undecoded], 3)
        raise UserError(
            f"{where} has names that are not UTF-8: {shown}. Rename them, or give `distgan pack` or `distgan eval` "
            "their encoding, such as `--encoding gbk`, `--encoding cp1252` or, for a zip file from Windows, "
            "`--encoding cp850`."
        )
