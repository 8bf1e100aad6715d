"""The second half of packing: one shard, from the staged images."""

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.core.errors import UserError
from distgan.core.files import atomic, sha256_of
from distgan.data.images import decoding
from distgan.data.images.fitting import fit
from distgan.data.packing.staging import Encoding, encode
from distgan.data.shards import tars
from distgan.data.shards.library import webdataset
from distgan.data.shards.manifest import ShardEntry
from distgan.data.shards.shardset import record_type


class StagingDamaged(UserError):
    pass


class _SmallMembers(tarfile.TarFile):
    """`tarfile` would copy and keep each header, and try it as PAX. For small images that doubles its time."""

    def addfile(self, tarinfo: tarfile.TarInfo, fileobj: Any = None) -> None:
        member = tarinfo.tobuf(tarfile.USTAR_FORMAT) + fileobj.read() + bytes(-tarinfo.size % tars.BLOCK)
        self.fileobj.write(member)
        self.offset += len(member)


def write_shard(
    staged: Path, spec: DataSpec, encoding: Encoding, number: int, key: int, journal: np.ndarray, offsets: np.ndarray
) -> tuple[ShardEntry, np.ndarray]:
    """Beside the staged images, with keys from `key` on. Returns its manifest entry and its part of the index."""
    path, kind = staged.with_name(f"shard-{number:06d}.tar"), kind_of(spec.condition)
    suffix, sizes, ends = "jpg" if encoding == "jpg" else "png", [], list[int]()
    records = np.zeros(len(journal), record_type(spec.condition))
    with atomic(path) as partial, open(partial, "w+b", 2**20) as shard:
        # A run knows its data by checksums that cover the headers, so the owner, the mode and the order are fixed.
        with webdataset().TarWriter(shard, user="", group="", mode=0o644, mtime=0, encoder=False) as tar:
            tar.tarstream = _SmallMembers(fileobj=shard, mode="w")
            for image, value in zip(
                _images(staged, spec, encoding, journal, offsets), journal["condition"], strict=True
            ):
                name = f"{key + len(ends):09d}"
                for members in ({suffix: image}, kind.members(value)):  # one call would sort the label first
                    tar.write({"__key__": name, **members})
                sizes.append(len(image))
                ends.append(tar.tarstream.offset)
        size = shard.truncate(ends[-1] + len(tars.END))  # without the padding to a tape record
        shard.seek(0)
        records["span"] = spans = np.diff(ends, prepend=0)
        records["checksum"] = [xxhash.xxh3_64_intdigest(shard.read(span)) for span in spans.tolist()]
    records["shard"], records["offset"], records["lead"], records["size"] = number, ends - spans, tars.BLOCK, sizes
    records["condition"] = journal["condition"]
    return ShardEntry(name=path.name, count=len(records), bytes=size, sha256=sha256_of(path)), records


def _images(staged: Path, spec: DataSpec, encoding: Encoding, rows: np.ndarray, offsets: np.ndarray) -> Iterator[bytes]:
    places = zip(offsets.tolist(), rows[["size", "checksum", "channels"]].tolist(), strict=True)
    with open(staged, "rb") as file:
        for offset, (size, checksum, channels) in places:
            image = os.pread(file.fileno(), size, offset)
            if xxhash.xxh3_64_intdigest(image) != checksum:
                raise StagingDamaged("The work of an interrupted `pack` was damaged, and is dropped. Run it again.")
            if channels != spec.channels:
                image = encode(fit(decoding.read(image).values, spec.size, spec.channels), encoding)
            yield image
