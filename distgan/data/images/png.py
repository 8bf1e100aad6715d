"""Standard PNG files that are quick to write and to read.

General decoders spend most of their time on the Paeth filter and on zlib. Here every row has the `Up` filter (or
none, uncompressed), and libdeflate handles the image in one call.
"""

import struct
import zlib
from typing import Any

import imagecodecs
import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">16xIIBBBBB4xI4s")
_NONE, _UP = 0, 2
_CHANNELS = {0: 1, 2: 3}
_FASTEST_ZLIB = b"\x78\x01"
_TRAILER = 16


def encode(pixels: np.ndarray, compress: bool = True) -> bytes:
    height, width, channels = pixels.shape
    rows = pixels.reshape(height, -1)
    lines = np.empty((height, 1 + width * channels), np.uint8)
    lines[:, 0] = _UP if compress else _NONE
    if compress:
        lines[0, 1:] = rows[0]
        np.subtract(rows[1:], rows[:-1], out=lines[1:, 1:])
    else:
        lines[:, 1:] = rows
    header = struct.pack(">IIBBBBB", width, height, 8, 2 if channels == 3 else 0, 0, 0, 0)
    body = bytes(imagecodecs.deflate_encode(lines.tobytes(), level=int(compress)))
    return b"".join((SIGNATURE, _chunk(b"IHDR", header), _chunk(b"IDAT", body), _chunk(b"IEND", b"")))


def decode(data: bytes, max_pixels: int) -> np.ndarray | None:
    """The pixels of a file like those of `encode`; None for any other file."""
    if not data.startswith(SIGNATURE) or not data.startswith(_FASTEST_ZLIB, _HEADER.size):
        return None
    width, height, depth, colour, _, _, interlaced, size, kind = _HEADER.unpack_from(data)
    plain = depth == 8 and colour in _CHANNELS and not interlaced and 0 < width * height <= max_pixels
    if not plain or kind != b"IDAT" or len(data) != _HEADER.size + size + _TRAILER:
        return None
    channels = _CHANNELS[colour]
    lines = np.empty((height, 1 + width * channels), np.uint8)
    body: Any = memoryview(data)[_HEADER.size : -_TRAILER]
    if len(imagecodecs.deflate_decode(body, out=lines.reshape(-1).data)) != lines.size:
        return None
    filters = lines[:, 0].tobytes()
    if filters.count(_UP) == height:
        _sum_rows(lines)
    elif filters.count(_NONE) != height:
        return None
    return lines[:, 1:].reshape(height, width, channels)


def _sum_rows(lines: np.ndarray) -> None:
    """A running sum down the rows, in place. `cumsum` takes a byte at a time; adding whole rows is vectorised."""
    if lines.size < 8192:
        np.cumsum(lines, axis=0, dtype=np.uint8, out=lines)
        return
    group = 8
    for row in range(1, group):
        later = lines[row::group]
        later += lines[row - 1 :: group][: len(later)]
    for start in range(group, len(lines), group):
        lines[start : start + group] += lines[start - 1]


def _chunk(kind: bytes, body: bytes) -> bytes:
    return b"".join((struct.pack(">I", len(body)), kind, body, struct.pack(">I", zlib.crc32(body, zlib.crc32(kind)))))
