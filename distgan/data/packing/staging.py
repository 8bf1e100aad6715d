"""The first half of packing: every image fitted and encoded, in the source's order, in files that only grow.

After an interruption, the journal says how far it got.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import simplejpeg
import xxhash

from distgan.config.data import Condition
from distgan.core.files import naming
from distgan.data.images import png
from distgan.data.images.colour import Range
from distgan.data.images.fitting import fit
from distgan.data.images.survey import TRAITS, Reading, Traits
from distgan.data.shards.shardset import condition_field
from distgan.data.sources.items import DamagedImage, InMemory, Item, Payload, read_file

Encoding = Literal["raw", "png", "jpg"]
DAMAGED = 0
_CHUNK_ITEMS = 256
_CHUNK_BYTES = 2**24
_CHUNK_PIXELS = 2**22


@dataclass(frozen=True)
class PackOptions:
    """Its `repr` has all that decides the staged images, beside the source."""

    size: int
    channels: int | None = None
    encoding: Encoding = "raw"
    intensity_range: Range | None = None
    bands: tuple[int, ...] | None = None
    seed: int = 0
    shard_size: int | None = field(default=None, repr=False)
    workers: int | None = field(default=None, repr=False)
    skip_damaged: bool = field(default=False, repr=False)


def encode(pixels: np.ndarray, encoding: Encoding) -> bytes:
    if encoding != "jpg":
        return png.encode(pixels, compress=encoding == "png")
    colours, sampling = ("RGB", "444") if pixels.shape[2] == 3 else ("GRAY", "Gray")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 95, colours, sampling, fastdct=False)


def origin(item: Item, payload: Payload) -> int:
    """A checksum of an item as the source has it."""
    hasher = xxhash.xxh3_64(f"{item.name}\0".encode(errors="replace"))
    hasher.update(item.condition.tobytes() if isinstance(item.condition, np.ndarray) else b"%d\0" % item.condition)
    hasher.update(payload.tobytes() if isinstance(payload, np.ndarray) else payload)
    return hasher.intdigest()


def chunks(items: Iterator[Item], size: int) -> Iterator[list[Item]]:
    most = max(1, min(_CHUNK_ITEMS, _CHUNK_PIXELS // size**2))
    chunk, held, length = [], 0, 1
    for item in items:
        chunk.append(item)
        if isinstance(item.read, InMemory):
            held += memoryview(item.read.payload).nbytes
        if len(chunk) >= length or held >= _CHUNK_BYTES:
            yield chunk
            chunk, held, length = [], 0, min(most, length + 8)  # short at first, so that a small set uses every core
    if chunk:
        yield chunk


def stage(options: PackOptions, reading: Reading, kind: np.dtype, items: list[Item]) -> tuple[np.ndarray, np.ndarray]:
    """Journal records, and the files end to end. Arrays cross to the parent without a copy."""
    rows, files = [], []
    for item in items:
        payload = read_or_empty(item)
        try:
            pixels, traits = reading(Item(item.name, 0, InMemory(payload), item.packed) if len(payload) else item)
            channels = options.channels or pixels.shape[2]
            data = encode(fit(pixels, options.size, channels), options.encoding)
        except DamagedImage as error:
            data, traits, channels = str(error).encode(errors="replace"), Traits(), DAMAGED
        # The rank depends on the name alone, so a folder and an archive of it give the same shards.
        rank = xxhash.xxh3_64_intdigest(item.name.encode(errors="replace"), options.seed)
        checksum = xxhash.xxh3_64_intdigest(data)
        rows.append((rank, origin(item, payload), checksum, len(data), traits, channels, item.condition))
        files.append(data)
    return np.array(rows, kind), np.frombuffer(b"".join(files), np.uint8)


def read_or_empty(item: Item) -> Payload:
    try:
        return item.read()
    except (OSError, DamagedImage):
        return b""


class Staging:
    """The encoded images end to end in one file, and a record for each in the journal.

    `rank` is the place in the shuffle. A damaged image has DAMAGED channels, and a message for its data.
    """

    def __init__(self, folder: Path, condition: Condition) -> None:
        hashes = [("rank", "<u8"), ("origin", "<u8"), ("checksum", "<u8")]
        kind = np.dtype([*hashes, ("size", "<u4"), ("traits", TRAITS), ("channels", "u1"), condition_field(condition)])
        self.data, self.journal, self.kind = folder / "images", folder / "journal", kind
        self.data.touch()
        self.journal.touch()
        # A kill can cut either file anywhere.
        ends = np.cumsum(self.records()["size"], dtype=np.int64)
        self.count = int(np.searchsorted(ends, self.data.stat().st_size, side="right"))
        os.truncate(self.journal, self.count * kind.itemsize)
        os.truncate(self.data, int(ends[self.count - 1]) if self.count else 0)

    def append(self, records: np.ndarray, data: np.ndarray) -> None:
        for path, content in ((self.data, data.data), (self.journal, records.view(np.uint8).data)):
            with naming(path), open(path, "ab") as file:
                file.write(content)
        self.count += len(records)

    def offsets(self) -> np.ndarray:
        sizes = self.records()["size"]
        return np.cumsum(sizes, dtype=np.int64) - sizes

    def damage(self) -> list[str]:
        records, offsets = self.records(), self.offsets()
        damaged = np.flatnonzero(records["channels"] == DAMAGED)
        return [read_file(str(self.data), offsets[at], records["size"][at]).decode() for at in damaged]

    def records(self) -> np.ndarray:
        count = self.journal.stat().st_size // self.kind.itemsize
        return np.memmap(self.journal, self.kind, "r", shape=(count,)) if count else np.empty(0, self.kind)
