"""One cached pass over the shards of another tool, which gives them an index like that of a packed set."""

import io
import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tarfile import TarInfo
from typing import Any, BinaryIO

import numpy as np
import xxhash
from tqdm import tqdm

from distgan.config.data import Condition, DataSpec
from distgan.data import tars
from distgan.data.cache import Cache
from distgan.data.conditions import Choice, Labels, interpret, is_class_column
from distgan.data.decoding import stored_values
from distgan.data.images import decode
from distgan.data.items import DamagedImage, Held, Item, is_image, is_litter, some, suffix_of
from distgan.data.locations import INDEX, MANIFEST, shown
from distgan.data.manifest import Manifest, ShardEntry
from distgan.data.reader import open_whole
from distgan.data.shardset import class_counts, index_checksum, record_type
from distgan.data.workers import Workers, usable_cores
from distgan.errors import UserError, notify
from distgan.files import write_json

_CLASS_MEMBERS = ("cls", "cls2", "class", "label", "index", "id")
_INLINE_BYTES = 20_000_000
_LARGEST_DEFAULT_SIZE = 512
_MOST_LABEL_BYTES = 2**24


@dataclass
class _Found:
    """What one shard holds."""

    places: list[tuple[int, int, int]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    labels: list[dict[str, Any]] = field(default_factory=list)
    shapes: Counter[tuple[int, int, int]] = field(default_factory=Counter)
    unused: set[str] = field(default_factory=set)
    damaged: list[str] = field(default_factory=list)
    obstacle: str | None = None


def group_members(members: Sequence[TarInfo]) -> list[tuple[TarInfo | None, dict[str, TarInfo]]]:
    """Each image, with its other members by suffix. None stands for the image that a class member lacks.

    Webdataset ends a key at the first dot. That holds here for `1.jpg` and `1.mask.png`, but `a.v1.jpg` and
    `a.v2.jpg` are two samples.
    """
    families = defaultdict(list)
    for info in members:
        folder, slash, name = info.name.rpartition("/")
        families[folder + slash + name.partition(".")[0]].append(info)
    samples: list[tuple[TarInfo | None, dict[str, TarInfo]]] = []
    for key, family in families.items():
        images = [info for info in family if is_image(info.name)]
        plain = [info for info in images if info.name.rpartition(".")[0] == key]
        others = [info for info in family if not is_image(info.name)]
        if len({info.name for info in family}) < len(family) or len(plain) > 1:
            raise ValueError(f"has several samples or images with the key {key!r}")
        by_stem: dict[str, dict[str, TarInfo]] = defaultdict(dict)
        for info in others:
            by_stem[info.name.rpartition(".")[0]][suffix_of(info.name)] = info
        versions = [info for info in images if info not in plain and info.name.rpartition(".")[0] in by_stem]
        if len(images) == 1 or (plain and not versions):
            samples.append(((plain or images)[0], {info.name[len(key) + 1 :].lower(): info for info in others}))
        elif images:
            samples += [(info, by_stem.get(info.name.rpartition(".")[0], {})) for info in images]
        elif "cls" in by_stem[key]:
            samples.append((None, by_stem[key]))
    return sorted(samples, key=lambda sample: sample[0].offset if sample[0] else 0)


@dataclass(frozen=True)
class _Scan:
    choice: Choice
    cache: Cache

    def __call__(self, shard: tuple[str, str, int]) -> _Found:
        where, found = f"The shard {shown(shard[0])}", _Found()
        with open_whole(*shard, self.cache) as file:
            members = [info for info in tars.scan(file, where) if info.isfile() and not is_litter(info.name)]
            try:
                samples = group_members(members)
            except ValueError as error:
                raise UserError(f"{where} {error}. Give each image a key of its own.") from None
            for image, others in samples:
                name = f"{(image or others['cls']).name} in {os.path.basename(shown(shard[0]))}"
                try:
                    data = _content(file, image) if image else b""
                    shape = self._shape(name, data, found)
                    found.labels.append(self._labels(file, name, others, found.unused))
                except DamagedImage as error:
                    found.damaged.append(str(error))
                    continue
                found.places.append((image.offset_data if image else 0, xxhash.xxh3_64_intdigest(data), len(data)))
                found.names.append(name)
                found.shapes[shape] += 1
        return found

    def _shape(self, name: str, data: bytes, found: _Found) -> tuple[int, int, int]:
        """A bad image must not end a run hours in, so each is decoded now."""
        if not data:
            raise DamagedImage(f"{name} has no image, or an empty one.")
        try:
            height, width, channels = decode(Item(name, 0, Held(data))).shape
        except DamagedImage:
            raise
        except UserError as error:  # `pack` and `eval` can read these, given a range or bands
            found.obstacle = found.obstacle or str(error)
            height, width, channels = stored_values(data).shape
        return height, width, channels

    def _labels(self, file: BinaryIO, name: str, members: dict[str, TarInfo], unused: set[str]) -> dict[str, Any]:
        if self.choice.kind == "none":
            return {}
        wanted = [column.lower() for column in self.choice.columns]
        wanted = wanted or [suffix for suffix in _CLASS_MEMBERS if suffix in members][:1]
        values = {suffix: _value(file, name, members[suffix]) for suffix in wanted if suffix in members}
        if not self.choice.columns and values:
            return {"cls": values[wanted[0]]}
        values = {column: values[column.lower()] for column in self.choice.columns if column.lower() in values}
        if "json" in members and len(values) < max(len(wanted), 1):
            record = _value(file, name, members["json"])
            record = record if isinstance(record, dict) else {"label": record}
            keys = self.choice.columns or list(filter(is_class_column, record))
            values = {key: record[key] for key in keys if key in record} | values
            unused.update(record)
        unused.update(members.keys() - {"json"})
        return values


def _content(file: BinaryIO, info: TarInfo) -> bytes:
    return os.pread(file.fileno(), info.size, info.offset_data)


def _value(file: BinaryIO, name: str, info: TarInfo) -> Any:
    suffix = suffix_of(info.name)
    if suffix in ("pkl", "pickle", "pyd", "pth", "pt"):
        raise UserError(f"{info.name} is a pickle, which could run code. Store labels as cls, json or npy members.")
    try:
        if info.size > _MOST_LABEL_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_LABEL_BYTES:,} bytes")
        data = _content(file, info)
        if suffix == "npy":
            array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
            return array.item() if array.size == 1 else array
        return json.loads(data) if suffix == "json" else data.decode("utf-8-sig").strip()
    except (ValueError, RecursionError) as error:
        raise DamagedImage(f"{name} has a label in {info.name} that cannot be read: {error}.") from None


def build_index(shards: Sequence[tuple[str, str, int]], folder: Path, choice: Choice, cache: Cache, where: str) -> None:
    """`shards` has each one's URL, cache key and size. Writes a manifest and an index to `folder`."""
    total = sum(size for _, _, size in shards)
    count = min(usable_cores(), len(shards), 32) if total > _INLINE_BYTES else 0
    whole, places = _Found(), []
    columns: dict[str, list[Any]] = {}
    with Workers(_Scan(choice, cache), count) as workers:
        for found in tqdm(workers.map(shards), "indexing", len(shards), unit="shard", disable=None, leave=False):
            places.append(np.array(found.places, np.uint64).reshape(-1, 3))
            for name in dict.fromkeys(name for row in found.labels for name in row):
                columns.setdefault(name, [None] * len(whole.names))
            for name, column in columns.items():
                column += [row.get(name) for row in found.labels]
            whole.names += found.names
            whole.shapes += found.shapes
            whole.unused |= found.unused
            whole.damaged += found.damaged
            whole.obstacle = whole.obstacle or found.obstacle
    if not whole.names:
        raise UserError(f"{where} holds no usable images. {' '.join(whole.damaged[:3])}".strip())
    labels = _interpret(columns, whole, choice, where)

    records = np.zeros(len(whole.names), record_type(labels.condition))
    records["offset"], records["checksum"], records["size"] = np.concatenate(places).T
    records["span"], records["condition"] = records["size"], labels.values
    records["shard"] = np.repeat(np.arange(len(shards)), [len(block) for block in places])
    records.tofile(folder / INDEX)
    sizes: Counter[str] = Counter()
    for (height, width, _), times in whole.shapes.items():
        sizes[f"{width}x{height}"] += times
    manifest = Manifest(
        count=len(records),
        spec=_spec(whole.shapes, labels.condition),
        class_counts=class_counts(labels.condition, labels.values),
        sizes=dict(sizes.most_common()),
        left_out=tuple(whole.damaged),
        obstacle=whole.obstacle,
        index_checksum=index_checksum(folder / INDEX),
        shards=tuple(
            ShardEntry(name=os.path.basename(shown(url)), count=len(block), bytes=size)
            for (url, _, size), block in zip(shards, places, strict=True)
        ),
    )
    write_json(folder / MANIFEST, manifest.model_dump())


def _interpret(columns: dict[str, list[Any]], whole: _Found, choice: Choice, where: str) -> Labels:
    if (
        not columns
        and not whole.unused
        and choice.kind != "none"
        and len({name.rpartition("/")[0] for name in whole.names}) > 1
    ):
        raise UserError(
            f"{where} has images in folders and no labels beside them. If the folders are classes, run `distgan pack` "
            f"on it first; if not, add `{choice.kind_option}none`."
        )
    available = some(sorted(whole.unused), 20)
    if missing := [name for name in choice.columns if name not in columns and choice.kind != "none"]:
        raise UserError(f"{where} has no member or JSON key {missing[0]!r}. It has: {available or 'only images'}.")
    if not columns and available and choice.kind != "none":
        message = f"{where} has no `cls` member and no JSON key like `label`, but it has: {available}."
        if choice.kind:
            raise UserError(f"{message} Choose with `{choice.columns_option}NAME`.")
        notify(f"{message} It counts as unlabelled, unless you choose with `{choice.columns_option}NAME`.")
    if len(columns) > 1 and not choice.columns:
        # A number and a name for the same classes are common, and either serves.
        pairs = set(zip(*(map(str, column) for column in columns.values()), strict=True))
        if all(len({pair[at] for pair in pairs}) == len(pairs) for at in range(len(columns))):
            first = min(columns, key=lambda name: (isinstance(columns[name][0], str), name))
            columns = {first: columns[first]}
    ordered = {name: columns[name] for name in choice.columns if name in columns} or columns
    return interpret(ordered, whole.names, choice, where, numbered=True)


def _spec(shapes: Counter[tuple[int, int, int]], condition: Condition) -> DataSpec:
    """Unless all are one square, the size is the power of two that half of the images reach."""
    sides = np.repeat([min(height, width) for height, width, _ in shapes], list(shapes.values()))
    size = int(np.median(sides))
    if {shape[:2] for shape in shapes} != {(size, size)} or size > 2 * _LARGEST_DEFAULT_SIZE:
        size = min(max(2 ** (size.bit_length() - 1), 32), _LARGEST_DEFAULT_SIZE)
    return DataSpec(size=size, channels=3 if any(shape[2] == 3 for shape in shapes) else 1, condition=condition)
