"""From a path, a pattern or a URL to a `ShardSet`."""

import glob
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.core.files import atomic, cache_root, locked, write_json
from distgan.core.waits import waiting_for
from distgan.data.images.fitting import READING_VERSION
from distgan.data.labels.columns import LabelChoice
from distgan.data.layouts.tar_names import pick_tars
from distgan.data.remote import fetching
from distgan.data.remote.cache import Cache
from distgan.data.remote.locations import (
    INDEX,
    MANIFEST,
    as_folder,
    is_remote,
    is_shard,
    join,
    local_path,
    local_shards,
    shown,
    split_query,
)
from distgan.data.shards.foreign import build_index
from distgan.data.shards.manifest import Manifest, local_manifest, local_size, parse_manifest, size_fault
from distgan.data.shards.shardset import ShardSet, index_checksum
from distgan.data.sources.items import digest, stamp

INDEXING_VERSION = 1
"""Part of the key of a cached index. It rises when any shards start to give other samples, labels or objections."""
_MOST_REMOTE_CHECKS = 64
_READING = "reading.json"


def open_shards(path: str, choice: LabelChoice, cache: Cache | None = None, split: str | None = None) -> ShardSet:
    """Another tool's damaged images are not in the index: see `manifest.left_out`."""
    (folder, manifest), cache = _locate(path, choice, split), cache or Cache.of(DataSettings())
    if manifest is None:
        return _Foreign(folder, choice, cache, split).open()
    return _packed(folder, manifest, _remote_index(folder, manifest) if is_remote(path) else Path(folder, INDEX), cache)


def peek_at_shards(path: str, choice: LabelChoice, cache: Cache) -> ShardSet | None:
    """Writes nothing and downloads no shard, so the index may be absent. None for remote shards that lack one."""
    folder, manifest = _locate(path, choice, None)
    if manifest is None:
        foreign = _Foreign(folder, choice, cache, None)
        return foreign.cached() or (None if is_remote(path) else foreign.build()[0])
    return _packed(folder, manifest, None if is_remote(path) else Path(folder, INDEX), cache)


def _locate(path: str, choice: LabelChoice, split: str | None) -> tuple[str, Manifest | None]:
    """The manifest is None for another tool's shards."""
    folder = as_folder(path if is_remote(path) else local_path(path))
    manifest = _remote_manifest(folder) if is_remote(path) else local_manifest(folder)
    if manifest is None:
        return folder, None
    kind = manifest.spec.condition.kind
    if choice.columns or choice.kind not in (None, "none", kind):
        raise UserError(
            f"{shown(path)} was packed with its labels, of the kind `{kind}`. Pack it again to change them."
        )
    if split:
        raise UserError(f"{shown(path)} is a packed set, which has no splits. Leave --split out.")
    return folder if is_remote(path) else os.path.abspath(folder), manifest


def _packed(folder: str, manifest: Manifest, index: Path | None, cache: Cache) -> ShardSet:
    if index and (not index.is_file() or index_checksum(index) != manifest.index_checksum):
        raise UserError(f"{shown(join(folder, INDEX))} is missing, cut or changed. Copy or pack the set again.")
    urls = tuple(join(folder, shard.name) for shard in manifest.shards)
    return ShardSet(manifest, index or Path(INDEX), urls, tuple(digest([shard]) for shard in manifest.shards), cache)


def check_sizes(shards: ShardSet) -> None:
    if faults := size_faults(shards):
        raise UserError("\n".join(faults[:10]))


def size_faults(shards: ShardSet) -> list[str]:
    """Shards that are missing or have another length. Of many remote ones, some are asked; reading checks all."""
    numbers = range(len(shards.urls))
    if shards.remote:
        numbers = numbers[:: -(-len(numbers) // _MOST_REMOTE_CHECKS)]

    def check(number: int) -> str | None:
        url, expected = shards.urls[number], shards.manifest.shards[number].bytes
        if not shards.remote:
            return size_fault(url, local_size(url), expected)
        try:
            return size_fault(shown(url), fetching.describe(url)[0] or expected, expected)
        except fetching.Absent as error:
            return str(error)

    with ThreadPoolExecutor(16) as threads:
        return [fault for fault in threads.map(check, numbers if shards.packed else ()) if fault]


def refuse_damage(messages: Sequence[str], option: str) -> None:
    if messages:
        listing = "".join(f"\n  {message}" for message in messages[:20])
        more = f"\n  and {len(messages) - 20:,} more" if len(messages) > 20 else ""
        raise UserError(
            f"{len(messages):,} damaged file(s):{listing}{more}\nMend them, or leave them out with {option}."
        )


def _remote_manifest(folder: str) -> Manifest | None:
    if is_shard(folder) or "{" in folder or glob.has_magic(split_query(folder)[0]):
        return None
    url = join(folder, MANIFEST)
    try:
        return parse_manifest(fetching.read(url, attempts=fetching.ATTEMPTS_AT_START), shown(url))
    except fetching.Absent:
        return None


def _remote_index(folder: str, manifest: Manifest) -> Path:
    index = _indexes() / f"{digest([manifest.index_checksum])}.bin"
    with locked(index.with_suffix(".lock")):
        if not index.exists() or index_checksum(index) != manifest.index_checksum:
            with atomic(index) as partial:
                fetching.download(join(folder, INDEX), partial, None)
    return index


class _Foreign:
    """Another tool's shards, and the folder in the cache that has their index."""

    def __init__(self, path: str, choice: LabelChoice, cache: Cache, split: str | None) -> None:
        self.path, self.choice, self.cache, self.split = path, choice, cache, split
        marks: Sequence[tuple]
        if is_remote(path):
            self.files = pick_tars(fetching.find_shards(path), path, split, choice.kind == "class")
            with ThreadPoolExecutor(16) as threads:
                marks = list(threads.map(fetching.describe, self.files.urls))
        else:
            self.files = pick_tars(local_shards(path), path, split, choice.kind == "class")
            marks = list(map(stamp, self.files.urls))
        self.urls, self.sizes = tuple(self.files.urls), [mark[0] or 0 for mark in marks]
        # A signature changes from day to day, but another query may be what tells two shards apart.
        distinct = len(set(map(shown, self.urls))) == len(self.urls)
        self.keys = tuple(
            digest([shown(url) if distinct else url, mark]) for url, mark in zip(self.urls, marks, strict=True)
        )
        asked = (replace(self.files, urls=()), split, choice.kind, choice.columns, choice.encoding)
        self.folder = _indexes() / digest([INDEXING_VERSION, READING_VERSION, *self.keys, *asked])

    def open(self) -> ShardSet:
        with locked(self.folder.with_suffix(".lock")):
            if cached := self.cached():
                return cached
            with waiting_for("outside") if is_remote(self.path) else nullcontext():  # the workers may be downloading
                shards, records = self.build()
            # Without file locks, several ranks may get here at once. They write the same bytes.
            with atomic(shards.index) as partial:
                records.tofile(partial)
            write_json(self.folder / _READING, [shards.split, shards.passed_over])
            write_json(self.folder / MANIFEST, shards.manifest.model_dump())
        return shards

    def cached(self) -> ShardSet | None:
        with suppress(OSError, ValueError, RecursionError, UserError):  # absent or damaged: build it again
            manifest = local_manifest(str(self.folder))
            if manifest and index_checksum(self.folder / INDEX) == manifest.index_checksum:
                return self._shards(manifest, *json.loads((self.folder / _READING).read_bytes()))
        return None

    def build(self) -> tuple[ShardSet, np.ndarray]:
        """With the records of the index, which is not written yet."""
        shards = list(zip(self.urls, self.keys, self.sizes, strict=True))
        manifest, records, source = build_index(
            self.files, shards, shown(self.path), self.split, self.choice, self.cache
        )
        return self._shards(manifest, source.split, source.left_out), records

    def _shards(self, manifest: Manifest, split: str | None, passed_over: Sequence[str]) -> ShardSet:
        return ShardSet(manifest, self.folder / INDEX, self.urls, self.keys, self.cache, split, tuple(passed_over))


def _indexes() -> Path:
    return cache_root().absolute() / "indexes"
