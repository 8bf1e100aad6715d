"""A set of images to score, and the kind that comes from files or arrays."""

import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from distgan.core.errors import UserError
from distgan.data.images import survey
from distgan.data.images.fitting import load
from distgan.data.loading.workers import Workers, usable_cores
from distgan.data.sources.items import Item, Source, is_grid
from distgan.evaluation.inputs.preprocessing import Preprocessing, decode, decode_batch
from distgan.evaluation.options import Options
from distgan.evaluation.statistics.summary import Provenance
from distgan.evaluation.tables import listed
from distgan.runtime.ranks import Runtime

SURVEYED = 24
MOST_GRIDS = 64  # more files than this with "grid" in their names are pictures of grids
PIXELS_PER_BATCH = 2**25
MOST_WORKERS, FEWEST_FOR_WORKERS = 12, 1000


@dataclass
class Batch:
    """Consecutive rows of a set, as groups of equally shaped uint8 NHWC images."""

    start: int
    groups: list[np.ndarray]
    odd_sizes: list[str] = field(default_factory=list)
    """The names of those whose size is not the set's."""
    paired_sums: dict[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self.groups))


class ImageSet(ABC):
    name: str
    preprocessing: Preprocessing
    provenance: Provenance
    conditions: Tensor
    """One row an image."""

    def __len__(self) -> int:
        return len(self.conditions)

    @abstractmethod
    def batches(self, size: int, runtime: Runtime) -> Iterator[Batch]:
        """This rank's share. Over all ranks each row comes exactly once."""

    @abstractmethod
    def pictures(self, rows: Collection[int]) -> dict[int, np.ndarray]: ...

    @abstractmethod
    def names(self, rows: Collection[int]) -> dict[int, str]: ...


class StoredImages(ImageSet):
    def __init__(
        self, name: str, source: Source, preprocessing: Preprocessing, count: int | None, options: Options
    ) -> None:
        self.name, self.source, self.preprocessing = name, source, preprocessing
        self.reading = survey.Reading.of(source.items(), preprocessing.intensity_range, preprocessing.bands)
        self._decode = functools.partial(decode, name, self.reading)
        self.workers, self._is_cleared = options.workers, False
        conditions = []
        grids: dict[int, Item] = {}
        first: list[Item] = []
        for position, item in enumerate(source.items()):
            conditions.append(item.condition)
            if is_grid(item.name) and len(grids) <= MOST_GRIDS:
                grids[position] = item
            elif len(first) < SURVEYED:
                first.append(item)
        if not first or len(grids) > MOST_GRIDS:
            first, grids = (first or list(grids.values()))[:SURVEYED], {}
        if len(conditions) - len(grids) < 2:
            raise UserError(f"'{name}' has {len(conditions) - len(grids)} image(s), and a score needs at least 2.")
        self.provenance = self._survey(first)
        notes = [f"Left out of '{name}': {sentence}" for sentence in source.left_out]

        strays = {position: item.name for position, item in grids.items() if self._is_stray(item)}
        if left_out := [*source.strays, *strays.values()]:
            notes.append(f"Left out of '{name}' as no images of the set: {listed(left_out)}.")
        self.positions = np.delete(np.arange(len(conditions)), list(strays))
        if count and count > len(self.positions):
            notes.append(f"'{name}' has only {len(self.positions):,} images, not the {count:,} asked for.")
        elif count:
            self.positions = np.sort(np.random.RandomState(options.seed % 2**32).permutation(self.positions)[:count])
        self.conditions = torch.from_numpy(np.array(conditions)[self.positions])
        self.provenance.count = len(self.positions)
        self.provenance.notes += tuple(notes)

    def batches(self, size: int, runtime: Runtime) -> Iterator[Batch]:
        size = max(1, min(size, PIXELS_PER_BATCH // self._most_pixels, -(-len(self) // runtime.world_size)))
        rows = np.arange(len(self))
        own = rows // size % runtime.world_size == runtime.rank
        items = self._items(rows[own])
        starts = range(runtime.rank * size, len(self), runtime.world_size * size)
        decoder = functools.partial(decode_batch, self.name, self.reading, self.preprocessing, self.usual_shape)
        seen = [survey.table([])]
        with Workers(decoder, self._worker_count(runtime)) as workers:
            decoded = workers.map(list(itertools.islice(items, size)) for _ in starts)
            for start, (groups, odd, traits) in zip(starts, decoded, strict=True):
                seen.append(survey.table(traits))
                yield Batch(start, groups, odd)
        self._judge(np.concatenate(seen))

    def pictures(self, rows: Collection[int]) -> dict[int, np.ndarray]:
        return {row: self.preprocessing(self._decode(item)[0]) for row, item in self._by_row(rows)}

    def names(self, rows: Collection[int]) -> dict[int, str]:
        return {row: item.name for row, item in self._by_row(rows)}

    def _worker_count(self, runtime: Runtime) -> int:
        """On the CPU the extractor needs every core, and decoding is a small part of the work."""
        if self.workers is not None:
            return self.workers
        if runtime.device.type == "cpu" or len(self) < FEWEST_FOR_WORKERS:
            return 0
        return max(0, min(MOST_WORKERS, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))

    def _by_row(self, rows: Collection[int]) -> Iterator[tuple[int, Item]]:
        ordered = sorted(set(rows))
        return zip(ordered, self._items(np.array(ordered, dtype=int)), strict=True)

    def _items(self, rows: np.ndarray) -> Iterator[Item]:
        items, passed = self.source.items(), 0
        for position in self.positions[rows]:
            item = next(itertools.islice(items, position - passed, None), None)
            if item is None:
                raise UserError(f"'{self.name}' became shorter while it was read. Score it when it is complete.")
            passed = position + 1
            yield item

    def _survey(self, items: list[Item]) -> Provenance:
        """What the first images tell before the long pass."""
        size, ends, recorded = self.preprocessing.size, self.reading.intensity_range, self.source.spec
        grey, samples, seen, notes = True, [], [], []
        for item in items:
            pixels, traits = self._decode(item)
            seen.append(traits)
            grey &= bool((pixels[::4, ::4] == pixels[::4, ::4, :1]).all())
            if ends and traits.deep:
                values = load(item, self.reading.bands).colours
                samples.append(values.ravel()[:: 1 + values.size // 4096].copy())
        self._judge(survey.table(seen))
        shapes = Counter((traits.height, traits.width) for traits in seen)
        shape, times = shapes.most_common(1)[0]
        self.usual_shape = shape if 3 * times > 2 * len(items) else None
        self._most_pixels = size**2 if size else max(height * width for height, width in shapes)
        if size and max(map(min, shapes)) < size:
            notes.append(f"The images of '{self.name}' were enlarged to {size}, which adds no detail.")
        if samples and ends:
            notes += range_doubts(self.name, np.concatenate(samples), ends)
        if any(traits.profiled for traits in seen):
            notes.append(f"Images of '{self.name}' were converted from colour profiles, which other tools ignore.")
        scaled = samples or (self.reading.scales_8_bits and ends != (0, 255))
        return Provenance(
            source=self.name,
            shape=(size, size) if size else self.usual_shape or "mixed",
            grey=grey or self.preprocessing.channels == 1,
            intensity_range=recorded.intensity_range if recorded else ends if scaled else None,
            bands=(recorded or self.reading).bands,
            condition=self.source.condition,
            notes=tuple(notes),
        )

    def _judge(self, part: np.ndarray) -> None:
        """A part of the set can raise a doubt, but only the whole can confirm it."""
        if self._is_cleared or not survey.objection(part, str, self.reading):
            return
        whole = survey.table(self._decode(item)[1] for item in self.source.items())
        if objection := survey.objection(whole, self.source.name_at, self.reading):
            raise UserError(f"In '{self.name}': {objection}")
        self._is_cleared = True

    def _is_stray(self, item: Item) -> bool:
        """Of a file with "grid" in its name. Where sizes tell nothing, `power-grid.jpg` is a photograph."""
        if self.usual_shape is None:
            return item.name.rpartition("/")[2].lower().partition(".")[0] in ("grid", "memorisation-grid")
        return stored_shape(item) != self.usual_shape


def stored_shape(item: Item) -> tuple[int, ...]:
    return load(item).shape[:2]


def range_doubts(name: str, values: np.ndarray, intensity_range: tuple[float, float]) -> list[str]:
    """A note if floats do not look like their declared range, as when [0, 1] is taken for [-1, 1]."""
    low, high = intensity_range
    if values.dtype.kind == "u" and high <= 1 < values.max():
        raise UserError(
            f"'{name}' holds whole numbers up to {values.max()}, which the range {low:g} to {high:g} would turn "
            "white. Give the real images their own with --real-range."
        )
    clipped = np.mean((values < low) | (values > high))
    if values.dtype.kind != "f" or (clipped < 0.25 and values.min() < (low + high) / 2 < values.max()):
        return []
    return [
        f"The first values of '{name}' run from {values.min():.3g} to {values.max():.3g}. "
        f"Check that the declared range, {low:g} to {high:g}, is right."
    ]
