"""Samples by number: find, fetch, verify and decode."""

import functools
import gzip
import io
import itertools
import os
import resource
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from distgan.core.errors import PassingFault, UserError
from distgan.data.images.fitting import decode, fit
from distgan.data.remote import fetching
from distgan.data.remote.cache import Cache, again_if_evicted
from distgan.data.remote.locations import is_remote, shown, split_query
from distgan.data.shards.manifest import size_fault
from distgan.data.shards.shardset import ShardSet, record_type
from distgan.data.sources.items import InMemory, Item

_CONNECTIONS = 16
_GROUP = 256
_Place = tuple[int, ...]  # a record without its condition


def is_compressed(url: str) -> bool:
    return split_query(url)[0].lower().endswith("gz")


def open_whole(url: str, key: str, size: int, cache: Cache) -> BinaryIO:
    """A shard as a local, uncompressed file."""
    if not is_remote(url) and not is_compressed(url):
        return open(url, "rb")

    def download(target: Path) -> None:
        fetching.download(url, target, size or None)
        if size and (fault := size_fault(shown(url), target.stat().st_size, size)):
            raise UserError(fault)

    def inflate(target: Path) -> None:
        stored = cache.add(f"{key}.gz", size, download) if is_remote(url) else open(url, "rb")  # noqa: SIM115
        cache.discard(f"{key}.gz")
        try:
            with stored, gzip.open(stored) as source, open(target, "wb") as inflated:
                shutil.copyfileobj(source, inflated)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"The shard {shown(url)} was cut or changed ({error}). Copy it again.") from None

    with cache.filling(key):
        return cache.open(key) or cache.add(key, size, inflate if is_compressed(url) else download)


class Reader:
    """Holds nothing for each sample, so its memory does not grow with the set. Each process opens its own files."""

    def __init__(self, shards: ShardSet, whole_runs: bool = True) -> None:
        """Without `whole_runs`, each remote sample is a request of its own, and is not kept."""
        self.shards, self.cache, self.whole_runs = shards, shards.cache, whole_runs
        self.kind = record_type(shards.manifest.spec.condition)
        self.starts = np.cumsum([0, *(shard.count for shard in shards.manifest.shards)]).tolist()
        self.run = shards.run
        self.direct = not shards.remote and not any(map(is_compressed, shards.urls))
        self.files: dict[str, BinaryIO] = {}

    def __reduce__(self) -> tuple:
        return Reader, (self.shards, self.whole_runs)

    def records(self, numbers: Sequence[int]) -> np.ndarray:
        size = self.kind.itemsize

        def read() -> bytes:
            file = self._file(str(self.shards.index))
            index = file.fileno()
            return b"".join([os.pread(index, size, number * size) for number in numbers])

        return np.frombuffer(again_if_evicted(read, self.files.clear), self.kind)

    def images(self, numbers: Sequence[int], records: np.ndarray) -> Iterator[bytes]:
        """The stored image files, each checked against the index."""
        places = records[["offset", "checksum", "shard", "span", "lead", "size"]].tolist()
        spans = self._local(places) if self.direct else self._fetched(numbers, places)
        for number, (_, checksum, shard, _, lead, size), data in zip(numbers, places, spans, strict=True):
            if xxhash.xxh3_64_intdigest(data) != checksum:
                raise UserError(
                    f"The shard {shown(self.shards.urls[shard])} was cut or changed: its sample "
                    f"{number - self.starts[shard]} is not what was indexed. Copy or pack it again."
                )
            yield data[lead : lead + size]

    def image(self, number: int) -> bytes:
        return next(self.images([number], self.records([number])))

    def name(self, number: int, shard: int) -> str:
        return f"{self.shards.manifest.shards[shard].name}, sample {number - self.starts[shard]}"

    def warm(self, numbers: np.ndarray) -> None:
        """Bring the runs of these samples into the cache, as its newest files."""
        firsts = numbers // self.run * self.run
        ends = np.union1d(firsts, np.minimum(firsts + self.run, self.starts[-1]) - 1).tolist()
        pieces = set(map(self._piece, ends, self.records(ends)["shard"].tolist()))

        def fetch(piece: tuple[int, int, int]) -> None:
            self._open_piece(*piece)[0].close()
            self.cache.renew(self._extent(*piece)[0])

        list(_threads().map(fetch, pieces))

    def _local(self, places: list[_Place]) -> Iterator[bytes]:
        for offset, _, shard, span, _, _ in places:
            file = self._file(self.shards.urls[shard])
            yield os.pread(file.fileno(), span, offset)

    def _file(self, path: str) -> BinaryIO:
        """A file closes with its last reference, so no thread can close one that another is reading."""
        file = self.files.get(path) or open(path, "rb", buffering=0)  # noqa: SIM115
        if len(self.files) < _most_open_files():
            self.files[path] = file
        return file

    def _fetched(self, numbers: Sequence[int], places: list[_Place]) -> Iterator[bytes]:
        for start in range(0, len(numbers), _GROUP):
            group = places[start : start + _GROUP]
            by_piece = defaultdict(list)
            for number, place in zip(numbers[start : start + _GROUP], group, strict=True):
                by_piece[self._piece(number, place[2])].append(place)
            found = dict(itertools.chain.from_iterable(_threads().map(self._from_piece, by_piece, by_piece.values())))
            yield from (found[place] for place in group)

    def _piece(self, number: int, shard: int) -> tuple[int, int, int]:
        """The shard, and the first and the last sample of the part of this sample's run that lies in it."""
        first = number // self.run * self.run
        if not self.whole_runs:
            return shard, number, number
        return shard, max(first, self.starts[shard]), min(first + self.run, self.starts[shard + 1]) - 1

    def _extent(self, shard: int, first: int, last: int) -> tuple[str, int, int]:
        """A piece's key in the cache, and its start and end in the shard."""
        (start, _), (offset, span) = self.records([first, last])[["offset", "span"]].tolist()
        return f"{self.shards.keys[shard]}-{start}-{offset + span}", start, offset + span

    def _from_piece(self, piece: tuple[int, int, int], places: list[_Place]) -> list[tuple[_Place, bytes]]:
        def read() -> list[tuple[_Place, bytes]]:
            file, start = self._open_piece(*piece)
            spans = []
            with file:
                for place in places:
                    file.seek(place[0] - start)
                    spans.append((place, file.read(place[3])))
            return spans

        def forget() -> None:
            self.cache.discard(self._extent(*piece)[0])
            self.cache.discard(self.shards.keys[piece[0]])

        for _ in range(2):  # the first copy may have been spoilt on its way, or in the cache
            spans = again_if_evicted(read, forget)
            if all(xxhash.xxh3_64_intdigest(data) == place[1] for place, data in spans):
                break
            forget()
        return spans

    def _open_piece(self, shard: int, first: int, last: int) -> tuple[BinaryIO, int]:
        """A file that holds the piece, and where in the shard that file starts."""
        url, whole, size = self.shards.urls[shard], self.shards.keys[shard], self.shards.manifest.shards[shard].bytes
        if is_compressed(url) or not is_remote(url):
            return open_whole(url, whole, size, self.cache), 0
        key, start, end = self._extent(shard, first, last)

        def cached() -> tuple[BinaryIO, int] | None:
            if file := self.cache.open(key):
                return file, start
            return (file, 0) if (file := self.cache.open(whole)) else None

        if found := cached():
            return found
        with self.cache.filling(whole) if self.whole_runs else nullcontext():
            if found := cached():  # another process has fetched it meanwhile
                return found
            data = fetching.read(url, start, end)
            if len(data) == size:  # the server knows no ranges
                key, start = whole, 0
            elif len(data) != end - start:
                if fault := size_fault(shown(url), fetching.describe(url)[0], size):
                    raise UserError(fault)
                raise PassingFault(f"The server gave only a part of {shown(url)}. Check the server and the network.")
            elif not self.whole_runs:
                return io.BytesIO(data), start
            return self.cache.add(key, len(data), lambda target: target.write_bytes(data)), start


class Batches:
    """Numbers to (uint8 NHWC, conditions). This is the job of a stream's workers."""

    def __init__(self, reader: Reader, size: int, channels: int) -> None:
        self.reader, self.size, self.channels = reader, size, channels

    def __call__(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        numbers = samples.tolist()
        records = self.reader.records(numbers)
        images = np.empty((len(numbers), self.size, self.size, self.channels), np.uint8)
        names = map(self.reader.name, numbers, records["shard"].tolist())
        for image, name, data in zip(images, names, self.reader.images(numbers, records), strict=True):
            image[...] = fit(decode(Item(name, 0, InMemory(data))), self.size, self.channels)
        return images, _conditions(records)


class LatentBatches:
    """Numbers to (float16 means and deviations, conditions), and then to the images too, if `pixels` reads them."""

    def __init__(self, reader: Reader, shape: tuple[int, ...], pixels: Batches | None) -> None:
        self.reader, self.shape, self.pixels = reader, shape, pixels

    def __call__(self, samples: np.ndarray) -> tuple[np.ndarray, ...]:
        records = self.reader.records(numbers := samples.tolist())
        moments = np.frombuffer(bytearray().join(self.reader.images(numbers, records)), "<f2")
        batch = moments.reshape(-1, *self.shape), _conditions(records)
        return (*batch, self.pixels(samples)[0]) if self.pixels else batch


def _conditions(records: np.ndarray) -> np.ndarray:
    conditions = records["condition"]
    return conditions.astype(np.int64 if conditions.ndim == 1 else np.float32)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_CONNECTIONS)


@functools.cache
def _most_open_files() -> int:
    """Opening a file is slow on a cluster's file system, so as many as is safe stay open."""
    return max(16, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 8192))
