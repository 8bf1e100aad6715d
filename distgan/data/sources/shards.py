"""Shards that have an index: a packed set, or the numbered tar files of another tool."""

import itertools
import os
from collections.abc import Iterator
from functools import partial

import numpy as np

from distgan.conditions import kind_of
from distgan.config.data import Condition
from distgan.core.errors import UserError
from distgan.data.loading.reader import Reader
from distgan.data.remote.cache import Cache
from distgan.data.remote.locations import MANIFEST, is_pattern, is_remote, shown
from distgan.data.shards.opening import check_sizes, open_shards
from distgan.data.sources.items import Item, Source
from distgan.data.sources.trees import SourceOptions, damaged_items


def open_indexed(path: str, options: SourceOptions) -> Source | None:
    is_manifest = os.path.basename(path) == MANIFEST and os.path.exists(path)
    return ShardSource(path, options) if is_remote(path) or is_manifest or is_pattern(path) else None


class ShardSource(Source):
    """A packed set, or tar files through the index that `TreeSource` gave them."""

    def __init__(self, path: str, options: SourceOptions, cache: Cache | None = None) -> None:
        if options.labels:
            raise UserError(f"{shown(path)} holds shards, which carry their own labels. Leave --labels out.")
        self.shards = open_shards(path, options.choice, cache, options.split)
        self.split, self.left_out = self.shards.split, self.shards.passed_over
        check_sizes(self.shards)
        manifest = self.shards.manifest
        self.reader = Reader(self.shards)
        self.unlabelled = options.choice.kind == "none"
        self.condition = Condition() if self.unlabelled else manifest.spec.condition
        self.spec = manifest.spec if self.shards.packed else None
        self.damaged = () if self.shards.packed else manifest.left_out
        self.count = manifest.count + len(self.damaged)

    def items(self) -> Iterator[Item]:
        yield from damaged_items(self.damaged, self.condition)
        numbers, has_rows = itertools.count(), kind_of(self.condition).has_rows
        for block in self.shards.records():
            values = block["condition"].astype(np.float32) if has_rows else block["condition"].tolist()
            for shard, value, number in zip(block["shard"].tolist(), values, numbers, strict=False):
                read = partial(self.reader.image, number)
                yield Item(self.reader.name(number, shard), 0 if self.unlabelled else value, read, self.shards.packed)

    def fingerprint(self) -> str:
        return self.shards.fingerprint + "-unlabelled" * self.unlabelled
