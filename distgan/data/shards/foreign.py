"""One pass over the shards of another tool, which gives them an index like that of a packed set.

The pass only takes note of each file. What the files mean is for `TreeSource` to say, as it is for `pack`.
"""

import json
import os
import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np
import xxhash

from distgan.conditions import kind_of
from distgan.config.data import Condition, DataSpec
from distgan.core.errors import UserError
from distgan.core.files import atomic, locked, write_json
from distgan.core.waits import waiting_for
from distgan.data.images import survey
from distgan.data.images.fitting import READING_VERSION
from distgan.data.labels import sidecars
from distgan.data.labels.columns import LabelChoice
from distgan.data.layouts.listing import STYLEGAN_TABLE
from distgan.data.layouts.tar_names import TarFiles, pick_tars
from distgan.data.loading.reader import is_compressed, open_whole
from distgan.data.loading.workers import in_workers
from distgan.data.remote import fetching
from distgan.data.remote.cache import Cache, again_if_evicted
from distgan.data.remote.locations import INDEX, MANIFEST, is_remote, local_shards, shown
from distgan.data.shards import tars
from distgan.data.shards.manifest import Manifest, ShardEntry, local_manifest
from distgan.data.shards.shardset import ShardSet, index_checksum, index_folder, record_type
from distgan.data.sources.files import TarListing, Tars, unpacking
from distgan.data.sources.items import DamagedImage, InMemory, Item, digest, is_image, printable, stamp
from distgan.data.sources.trees import SourceOptions, TreeSource

INDEXING_VERSION = 1
"""Part of the key of a cached index. It rises when any shards start to give other samples, labels or objections."""
_READING = "reading.json"
_NO_IMAGE = (survey.Traits(), 0, "")
_INLINE_BYTES = 20_000_000
_LARGEST_DEFAULT_SIZE = 512
_MOST_SHARED_BYTES = 1024


class ForeignShards:
    """Another tool's shards, and the folder in the cache that has their index."""

    def __init__(self, path: str, choice: LabelChoice, cache: Cache, split: str | None) -> None:
        self.path, self.choice, self.cache, self.split = path, choice, cache, split
        find, describe = (fetching.find_shards, fetching.describe) if is_remote(path) else (local_shards, stamp)
        self.files = pick_tars(find(path), path, split, choice.kind == "class")
        self.urls = tuple(self.files.urls)
        with ThreadPoolExecutor(16) as threads:
            marks: list[Any] = list(threads.map(describe, self.urls))
        self.sizes = [mark[0] or 0 for mark in marks]
        # A signature changes from day to day, but another query may be what tells two shards apart.
        names = self.urls if len(set(map(shown, self.urls))) < len(self.urls) else map(shown, self.urls)
        self.keys = tuple(map(digest, zip(names, marks, strict=True)))
        asked = (replace(self.files, urls=()), split, choice.kind, choice.columns, choice.encoding)
        self.folder = index_folder() / digest([INDEXING_VERSION, READING_VERSION, *self.keys, *asked])

    def open(self) -> ShardSet:
        with locked(self.folder.with_suffix(".lock")):
            if cached := self.cached():
                return cached
            with waiting_for("outside") if is_remote(self.path) else nullcontext():  # the workers may be downloading
                shards, records = self.build()
            # Without file locks, several ranks may get here at once. They write the same bytes.
            with atomic(shards.index) as unfinished:
                records.tofile(unfinished)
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
        """With the records of the index, which is not written yet. Only remote shards pass through the cache."""
        shards = list(zip(self.urls, self.keys, self.sizes, strict=True))
        count = 32 if sum(self.sizes) > _INLINE_BYTES else 0
        scans = in_workers(partial(_scan, self.choice, self.cache), shards, count, "indexing")
        tree = _Scanned(shown(self.path), self.files, self.choice.encoding, scans)
        if not any(map(is_image, tree.names)):
            raise UserError(f"{shown(self.path)} holds no usable images.")
        source = TreeSource(tree, SourceOptions(split=self.split, choice=self.choice, strict=True))
        labels, kept = source.labels, np.array(source.indices)

        records = np.zeros(len(kept), record_type(labels.condition))
        records["offset"], records["size"] = tree.places[kept].T
        records["span"], records["condition"] = records["size"], labels.values
        records["shard"] = np.array(tree.parts)[kept]
        records["checksum"] = np.concatenate([scan.checksums for scan in scans])[kept]
        traits = np.concatenate([scan.traits for scan in scans])[kept]
        counts = np.bincount(records["shard"], minlength=len(shards)).tolist()
        entries = zip(map(_file_name, self.urls), counts, self.sizes, strict=True)
        manifest = Manifest(
            count=len(records),
            spec=_spec(traits, labels.condition),
            class_counts=kind_of(labels.condition).counts(labels.values),
            sizes=survey.sizes(traits),
            left_out=tuple(source.damaged),
            obstacle=survey.objection(traits, lambda row: printable(tree.names[kept[row]])),
            index_checksum=xxhash.xxh3_128_hexdigest(records.tobytes()),
            shards=tuple(ShardEntry(name=name, count=count, bytes=size) for name, count, size in entries),
        )
        return self._shards(manifest, source.split, source.left_out), records

    def _shards(self, manifest: Manifest, split: str | None, passed_over: Sequence[str]) -> ShardSet:
        return ShardSet(manifest, self.folder / INDEX, self.urls, self.keys, self.cache, split, tuple(passed_over))


@dataclass(frozen=True)
class _Notes:
    """What one shard holds, for each file of the listing."""

    listing: TarListing
    traits: np.ndarray
    checksums: np.ndarray
    values: list[Any]
    """None but for the members that may hold labels."""
    damage: dict[int, str]
    tables: dict[int, bytes]


def _scan(choice: LabelChoice, cache: Cache, shard: tuple[str, str, int]) -> _Notes:
    def scan() -> _Notes:
        url = shard[0]
        with unpacking(url) if is_compressed(url) and not is_remote(url) else open_whole(*shard, cache) as file:
            return _notes(file, url, choice)

    return again_if_evicted(scan)


def _notes(file: IO[bytes], url: str, choice: LabelChoice) -> _Notes:
    """A bad image must not end a run hours in, so each is decoded now."""
    files, images, values, tables, shard = [], {}, {}, {}, _file_name(url)
    shared: dict[bytes, Any] = {}  # a million equal labels take the memory of one
    for found in tars.files(file, f"The shard {shown(url)}"):
        files.append(found)
        if found.is_link:
            continue
        if is_image(found.name):
            images[found.offset] = _examine(f"{printable(found.name)} in {shard}", file.read(found.size))
        elif sidecars.may_hold_labels(found.name, choice):
            is_table = found.name.endswith(STYLEGAN_TABLE)
            data = file.read(found.size if is_table else min(found.size, sidecars.MOST_BYTES + 1))
            if is_table:
                tables[found.offset] = data
            value = sidecars.parse(found.name, data, choice)
            mark = pickle.dumps(value)
            values[found.offset] = shared.setdefault(mark, value) if len(mark) < _MOST_SHARED_BYTES else value
    listing = TarListing.of(files)
    offsets = listing.places[:, 0].tolist()
    examined = [images.get(offset, _NO_IMAGE) for offset in offsets]
    damage = {
        at: problem or f"{printable(name)} in {shard} is a link to no image."
        for at, (name, (traits, _, problem)) in enumerate(zip(listing.names, examined, strict=True))
        if not traits.channels and is_image(name)
    }
    return _Notes(
        listing,
        survey.table(traits for traits, _, _ in examined),
        np.array([checksum for _, checksum, _ in examined], np.uint64),
        [values.get(offset) for offset in offsets],
        damage,
        {at: tables[offset] for at, offset in enumerate(offsets) if offset in tables},
    )


class _Scanned(Tars):
    """Answers from the notes, so that no shard is fetched twice."""

    def __init__(self, where: str, files: TarFiles, encoding: str | None, scans: Sequence[_Notes]) -> None:
        super().__init__(where, files, encoding, [scan.listing for scan in scans])
        starts = np.cumsum([0, *(len(scan.listing.names) for scan in scans)]).tolist()
        placed = list(zip(starts, scans, strict=False))
        self._damage = {start + at: message for start, scan in placed for at, message in scan.damage.items()}
        self._tables = {start + at: data for start, scan in placed for at, data in scan.tables.items()}
        self._values = [value for scan in scans for value in scan.values]

    def readers(self, indices: Any) -> Iterator[InMemory[bytes]]:
        return (InMemory(self._tables[index]) for index in indices)

    def values(self, indices: Sequence[int], choice: LabelChoice) -> Iterator[Any]:
        return (self._values[index] for index in indices)

    def damage(self) -> dict[int, str]:
        return self._damage


def _examine(name: str, data: bytes) -> tuple[survey.Traits, int, str]:
    """An image's traits and checksum, or what is wrong with it."""
    try:
        return survey.Reading().examine(Item(name, 0, InMemory(data))), xxhash.xxh3_64_intdigest(data), ""
    except DamagedImage as error:
        return survey.Traits(), 0, str(error)


def _file_name(url: str) -> str:
    return printable(os.path.basename(shown(url)))


def _spec(traits: np.ndarray, condition: Condition) -> DataSpec:
    """Unless all are one square, the size is the power of two that half of the images reach."""
    size = int(np.median(np.minimum(traits["height"], traits["width"])))
    if (traits["height"] != size).any() or (traits["width"] != size).any() or size > 2 * _LARGEST_DEFAULT_SIZE:
        size = min(max(2 ** (size.bit_length() - 1), 32), _LARGEST_DEFAULT_SIZE)
    return DataSpec(size=size, channels=3 if (traits["channels"] == 3).any() else 1, condition=condition)
