"""Shards with an index of their samples, whoever wrote them and wherever they lie."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from distgan.conditions import kind_of
from distgan.config.data import Condition
from distgan.core.files import cache_root
from distgan.data.loading.order import Shuffled, run_length
from distgan.data.remote.cache import Cache
from distgan.data.remote.locations import is_remote
from distgan.data.shards.manifest import Manifest
from distgan.data.sources.items import digest

_BLOCK_BYTES = 2**22


def condition_field(condition: Condition) -> tuple:
    kind = kind_of(condition)
    return ("condition", kind.stored_dtype, kind.shape)


def record_type(condition: Condition) -> np.dtype:
    """The checksum covers `span` bytes from `offset`. The image is `size` bytes that start `lead` bytes into them."""
    place = [("offset", "<u8"), ("checksum", "<u8"), *((name, "<u4") for name in ("shard", "span", "lead", "size"))]
    return np.dtype([*place, condition_field(condition)])


def index_folder() -> Path:
    return cache_root().absolute() / "indexes"


def index_checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@dataclass(frozen=True)
class ShardSet:
    manifest: Manifest
    index: Path
    """A local file of one `record_type` for each sample, in stored order."""
    urls: tuple[str, ...]
    keys: tuple[str, ...]
    """A name for each shard's content, in the cache."""
    cache: Cache
    split: str | None = None
    passed_over: tuple[str, ...] = ()
    """Sentences on what another tool's shards hold beside the samples."""
    latents: "ShardSet | None" = None

    @property
    def packed(self) -> bool:
        return self.manifest.encoding is not None

    @property
    def remote(self) -> bool:
        return is_remote(self.urls[0])

    @property
    def stored_bytes(self) -> int:
        return sum(shard.bytes for shard in self.manifest.shards)

    @cached_property
    def run(self) -> int:
        return run_length(self.manifest.count, self.stored_bytes)

    @property
    def fingerprint(self) -> str:
        """The index holds a checksum of each sample."""
        condition = self.manifest.spec.condition
        return digest([self.manifest.index_checksum, condition.kind, condition.names])

    def random_numbers(self, most: int) -> list[int]:
        """Of samples. Always the same ones."""
        count = self.manifest.count
        return Shuffled(count, count, seed=0).samples(np.arange(min(count, most))).tolist()

    def records(self) -> Iterator[np.ndarray]:
        """The whole index, a block at a time."""
        kind = record_type(self.manifest.spec.condition)
        with open(self.index, "rb") as file:
            while block := file.read(max(1, _BLOCK_BYTES // kind.itemsize) * kind.itemsize):
                yield np.frombuffer(block, kind)
