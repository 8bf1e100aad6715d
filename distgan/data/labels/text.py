"""Text that users wrote, from its bytes."""

import codecs
import json

from distgan.core.errors import UserError

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding, such as `--encoding cp1252` or `--encoding gbk`."


def is_text_encoding(name: str) -> bool:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        return False
    return True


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
