"""One pass over the shards of another tool, which gives them an index like that of a packed set.

The pass only takes note of each file. What the files mean is for `TreeSource` to say, as it is for `pack`.
"""

import os
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
import xxhash
from tqdm import tqdm

from distgan.conditions import kind_of
from distgan.config.data import Condition, DataSpec
from distgan.core.errors import UserError
from distgan.data.images import survey
from distgan.data.labels import sidecars
from distgan.data.labels.columns import LabelChoice
from distgan.data.layouts.file_names import printable
from distgan.data.layouts.listing import STYLEGAN_TABLE
from distgan.data.layouts.tar_names import TarFiles
from distgan.data.loading.reader import is_compressed, open_whole
from distgan.data.loading.workers import Workers, usable_cores
from distgan.data.remote.cache import Cache, again_if_evicted
from distgan.data.remote.locations import is_remote, shown
from distgan.data.shards import tars
from distgan.data.shards.manifest import Manifest, ShardEntry
from distgan.data.shards.shardset import record_type
from distgan.data.sources.archives import TarListing, Tars, unpacking
from distgan.data.sources.items import DamagedImage, InMemory, Item, is_image
from distgan.data.sources.trees import SourceOptions, TreeSource

_INLINE_BYTES = 20_000_000
_LARGEST_DEFAULT_SIZE = 512
_MOST_SHARED_BYTES = 1024
Shard = tuple[str, str, int]
"""A URL, a key in the cache and a size."""


def build_index(
    files: TarFiles, shards: Sequence[Shard], where: str, split: str | None, choice: LabelChoice, cache: Cache
) -> tuple[Manifest, np.ndarray, TreeSource]:
    """Only remote shards pass through the cache."""
    count = min(usable_cores(), len(shards), 32) if sum(size for _, _, size in shards) > _INLINE_BYTES else 0
    with Workers(partial(_scan, choice, cache), count) as workers:
        scans = list(tqdm(workers.map(shards), "indexing", len(shards), unit="shard", disable=None, leave=False))
    tree = _Scanned(where, files, choice.encoding, scans)
    if not any(map(is_image, tree.names)):
        raise UserError(f"{where} holds no usable images.")
    source = TreeSource(tree, SourceOptions(split=split, choice=choice, strict=True))
    labels, kept = source.labels, np.array(source.indices)

    records = np.zeros(len(kept), record_type(labels.condition))
    records["offset"], records["size"] = tree.places[kept].T
    records["span"], records["condition"] = records["size"], labels.values
    records["shard"] = np.array(tree.parts)[kept]
    rows = np.searchsorted(tree.decoded, kept)
    records["checksum"] = np.concatenate([scan.checksums for scan in scans])[rows]
    traits = np.concatenate([scan.traits for scan in scans])[rows]
    counts = np.bincount(records["shard"], minlength=len(shards)).tolist()
    manifest = Manifest(
        count=len(records),
        spec=_spec(traits, labels.condition),
        class_counts=kind_of(labels.condition).counts(labels.values),
        sizes=survey.sizes(traits),
        left_out=tuple(source.damaged),
        obstacle=survey.objection(traits, lambda row: printable(tree.names[kept[row]])),
        index_checksum=xxhash.xxh3_128_hexdigest(records.tobytes()),
        shards=tuple(
            ShardEntry(name=_file_name(url), count=count, bytes=size)
            for (url, _, size), count in zip(shards, counts, strict=True)
        ),
    )
    return manifest, records, source


@dataclass(frozen=True)
class _Notes:
    """What one shard holds. Files go by their positions in the listing."""

    listing: TarListing
    decoded: np.ndarray
    """The sound images, which have a row each in `traits` and `checksums`."""
    traits: np.ndarray
    checksums: np.ndarray
    damage: dict[int, str]
    values: list[Any]
    """Of the members that may hold labels, and None for the others."""
    tables: dict[int, bytes]


def _scan(choice: LabelChoice, cache: Cache, shard: Shard) -> _Notes:
    def scan() -> _Notes:
        url = shard[0]
        with unpacking(url) if is_compressed(url) and not is_remote(url) else open_whole(*shard, cache) as file:
            return _notes(file, url, choice)

    return again_if_evicted(scan)


def _notes(file: IO[bytes], url: str, choice: LabelChoice) -> _Notes:
    """A bad image must not end a run hours in, so each is decoded now."""
    files, shard = [], _file_name(url)
    images: dict[int, tuple[survey.Traits, int] | str] = {}
    values: dict[int, Any] = {}
    tables: dict[int, bytes] = {}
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
    outcomes = {
        at: images.get(offset) or f"{printable(name)} in {shard} is a link to no image."
        for at, (name, offset) in enumerate(zip(listing.names, offsets, strict=True))
        if is_image(name)
    }
    sound = {at: outcome for at, outcome in outcomes.items() if not isinstance(outcome, str)}
    return _Notes(
        listing,
        np.array(list(sound), np.int64),
        survey.table([traits for traits, _ in sound.values()]),
        np.array([checksum for _, checksum in sound.values()], np.uint64),
        {at: outcome for at, outcome in outcomes.items() if isinstance(outcome, str)},
        [values.get(offset) for offset in offsets],
        {at: tables[offset] for at, offset in enumerate(offsets) if offset in tables},
    )


class _Scanned(Tars):
    """Answers from the notes, so that no shard is fetched twice."""

    def __init__(self, where: str, files: TarFiles, encoding: str | None, scans: Sequence[_Notes]) -> None:
        super().__init__(where, files, encoding, [scan.listing for scan in scans])
        starts = np.cumsum([0, *(len(scan.listing.names) for scan in scans)]).tolist()
        placed = list(zip(starts, scans, strict=False))
        self.decoded = np.concatenate([start + scan.decoded for start, scan in placed])
        self._damage = {start + at: message for start, scan in placed for at, message in scan.damage.items()}
        self._tables = {start + at: data for start, scan in placed for at, data in scan.tables.items()}
        self._values = [value for scan in scans for value in scan.values]

    def readers(self, indices: Any) -> Iterator[InMemory[bytes]]:
        return (InMemory(self._tables[index]) for index in indices)

    def values(self, indices: Sequence[int], choice: LabelChoice) -> Iterator[Any]:
        return (self._values[index] for index in indices)

    def damage(self) -> dict[int, str]:
        return self._damage


def _examine(name: str, data: bytes) -> tuple[survey.Traits, int] | str:
    """An image's traits and checksum, or what is wrong with it."""
    try:
        return survey.Reading().examine(Item(name, 0, InMemory(data))), xxhash.xxh3_64_intdigest(data)
    except DamagedImage as error:
        return str(error)


def _file_name(url: str) -> str:
    return printable(os.path.basename(shown(url)))


def _spec(traits: np.ndarray, condition: Condition) -> DataSpec:
    """Unless all are one square, the size is the power of two that half of the images reach."""
    size = int(np.median(np.minimum(traits["height"], traits["width"])))
    if (traits["height"] != size).any() or (traits["width"] != size).any() or size > 2 * _LARGEST_DEFAULT_SIZE:
        size = min(max(2 ** (size.bit_length() - 1), 32), _LARGEST_DEFAULT_SIZE)
    return DataSpec(size=size, channels=3 if (traits["channels"] == 3).any() else 1, condition=condition)
