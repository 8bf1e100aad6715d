"""The second half of packing: one shard, from the staged images."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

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


@dataclass(frozen=True)
class ShardPlan:
    number: int
    first_key: int
    offsets: np.ndarray
    journal: np.ndarray


@dataclass(frozen=True)
class ShardWriter:
    staged: Path
    spec: DataSpec
    encoding: Encoding

    def __call__(self, plan: ShardPlan) -> tuple[ShardEntry, np.ndarray]:
        """Writes the shard beside the staged images. Returns its entry in the manifest and its part of the index."""
        path = self.staged.with_name(f"shard-{plan.number:06d}.tar")
        records = np.zeros(len(plan.journal), record_type(self.spec.condition))
        records["shard"], records["lead"], records["condition"] = plan.number, tars.BLOCK, plan.journal["condition"]
        with atomic(path) as partial, open(partial, "w+b", 2**20) as shard:
            records["size"], ends = self._write(plan, shard)
            records["span"] = np.diff(ends, prepend=0)
            records["offset"] = ends - records["span"]
            size = shard.truncate(ends[-1] + len(tars.END))  # without the padding to a tape record
            shard.seek(0)
            records["checksum"] = [xxhash.xxh3_64_intdigest(shard.read(span)) for span in records["span"].tolist()]
        return ShardEntry(name=path.name, count=len(records), bytes=size, sha256=sha256_of(path)), records

    def _write(self, plan: ShardPlan, shard: IO[bytes]) -> tuple[list[int], list[int]]:
        """The size of each image, and where each sample ends.

        A run knows its data by checksums that cover the headers, so the owner, the mode and the order are fixed.
        """
        suffix, kind = "jpg" if self.encoding == "jpg" else "png", kind_of(self.spec.condition)
        sizes, ends = [], []
        with webdataset().TarWriter(shard, user="", group="", mode=0o644, mtime=0, encoder=False) as tar:
            samples = zip(self._images(plan), plan.journal["condition"], strict=True)
            for number, (image, condition) in enumerate(samples, plan.first_key):
                for members in ({suffix: image}, kind.members(condition)):  # one call would sort the label first
                    tar.write({"__key__": f"{number:09d}", **members})
                sizes.append(len(image))
                ends.append(tar.tarstream.offset)
        return sizes, ends

    def _images(self, plan: ShardPlan) -> Iterator[bytes]:
        places = zip(plan.offsets.tolist(), plan.journal[["size", "checksum", "channels"]].tolist(), strict=True)
        with open(self.staged, "rb") as staged:
            for offset, (size, checksum, channels) in places:
                image = os.pread(staged.fileno(), size, offset)
                if xxhash.xxh3_64_intdigest(image) != checksum:
                    raise StagingDamaged("The work of an interrupted `pack` was damaged, and is dropped. Run it again.")
                if channels != self.spec.channels:
                    image = encode(fit(decoding.read(image).values, self.spec.size, self.spec.channels), self.encoding)
                yield image
