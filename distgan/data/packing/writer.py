"""The second half of packing: one shard, from images in the spool."""

import hashlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from distgan.config.data import DataSpec
from distgan.core.errors import UserError
from distgan.core.files import atomic
from distgan.data.images import decoding
from distgan.data.images.fitting import fit
from distgan.data.packing.staging import Encoding, encode
from distgan.data.shards import tars
from distgan.data.shards.manifest import ShardEntry
from distgan.data.shards.shardset import record_type


class SpoolDamaged(UserError):
    pass


@dataclass(frozen=True)
class ShardPlan:
    number: int
    first_key: int
    offsets: np.ndarray
    journal: np.ndarray


@dataclass(frozen=True)
class ShardWriter:
    spool: Path
    spec: DataSpec
    encoding: Encoding

    def __call__(self, plan: ShardPlan) -> tuple[ShardEntry, np.ndarray]:
        """Writes the shard beside the spool. Returns its entry in the manifest and its part of the index."""
        name, suffix = f"shard-{plan.number:06d}.tar", "jpg" if self.encoding == "jpg" else "png"
        conditions = plan.journal["condition"]
        stored = zip(plan.offsets.tolist(), plan.journal[["size", "checksum", "channels"]].tolist(), strict=True)
        places, position, hasher = [], 0, hashlib.sha256()
        with (
            open(self.spool, "rb") as spool,
            atomic(self.spool.with_name(name)) as partial,
            open(partial, "wb", 2**20) as shard,
        ):
            for number, (offset, (size, checksum, channels)) in enumerate(stored):
                image = os.pread(spool.fileno(), size, offset)
                if xxhash.xxh3_64_intdigest(image) != checksum:
                    raise SpoolDamaged("The work of an interrupted `pack` was damaged, and is dropped. Run it again.")
                if channels != self.spec.channels:
                    image = encode(fit(decoding.read(image).values, self.spec.size, self.spec.channels), self.encoding)
                key = f"{plan.first_key + number:09d}"
                sample = tars.member(f"{key}.{suffix}", image) + self._label(key, conditions[number])
                places.append((position, xxhash.xxh3_64_intdigest(sample), len(sample), len(image)))
                position += shard.write(sample)
                hasher.update(sample)
            position += shard.write(tars.END)
            hasher.update(tars.END)
        records = np.zeros(len(places), record_type(self.spec.condition))
        records["offset"], records["checksum"], records["span"], records["size"] = np.array(places, np.uint64).T
        records["shard"], records["lead"], records["condition"] = plan.number, tars.BLOCK, conditions
        return ShardEntry(name=name, count=len(records), bytes=position, sha256=hasher.hexdigest()), records

    def _label(self, key: str, value: np.ndarray) -> bytes:
        if self.spec.condition.kind == "none":
            return b""
        if self.spec.condition.kind == "class":
            return tars.member(f"{key}.cls", b"%d" % int(value))
        buffer = io.BytesIO()
        np.save(buffer, value.astype(np.float32))
        return tars.member(f"{key}.npy", buffer.getvalue())
