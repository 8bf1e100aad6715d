"""Endless batches on the device. Global batch i is the same whatever the ranks, the workers and the caches."""

import atexit
import itertools
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from distgan.conditions import kind_of
from distgan.config.data import DataSettings, DataSpec
from distgan.data.loading.dataset import Dataset
from distgan.data.loading.order import Balanced, Shuffled
from distgan.data.loading.reader import Batches, LatentBatches, Reader
from distgan.data.loading.workers import Workers, usable_cores
from distgan.runtime.ranks import Runtime

Batch = tuple[Tensor, ...]

_ITEMS_AHEAD = 3
# A small part stays in the CPU's cache on its way to the trainer. A large one keeps many connections busy.
_PART_BYTES, _REMOTE_PART_BYTES = 2**21, 2**26
_MOST_WORKERS = 8
_PLANNED_SAMPLES = 16_384
_LOADED_AT_ONCE = 2048
# The window in use, the next one, and room for runs that are longer than the mean.
_CACHED_WINDOWS = 2.25
# Limits that keep the loading of a resident set to seconds.
_RESIDENT_COUNT = 120_000
_RESIDENT_STORED_BYTES = 10**9
_RESIDENT_HOST_BYTES = 400 * 10**6
_RESIDENT_DEVICE_SHARE = 0.05


class Stream(ExitStack, Iterator[Batch]):
    """`start` is the number of samples that all ranks together have consumed: the whole state.

    With `pixels`, latents come with their images.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: DataSettings,
        runtime: Runtime,
        *,
        seed: int,
        batch_size: int,
        batches_per_item: int = 1,
        start: int = 0,
        pixels: bool = False,
    ) -> None:
        super().__init__()
        self.dataset, self.device, self.position = dataset, runtime.device, start
        self.waited, self.unlabelled = 0.0, not kind_of(dataset.spec.condition).conditional
        self.stride = batch_size * batches_per_item
        local = batch_size // runtime.world_size
        self.shape = (batches_per_item, local)
        self.share = np.arange(self.stride).reshape(batches_per_item, -1, local)[:, runtime.rank].ravel()
        self.order = _order(dataset, settings.balanced, seed)
        self.latents = dataset.spec.latents
        self.with_pixels = pixels and bool(self.latents)
        if self.latents:
            mean, units = torch.tensor(self.latents.mean), torch.tensor(self.latents.units)
            self.gain = (1 / units).repeat(2).to(self.device)
            self.shift = torch.cat([-mean / units, torch.zeros_like(mean)]).to(self.device)
        self.resident = self._fits() if settings.resident is None else settings.resident
        self.worker_count = _spare_cores() if settings.workers is None else settings.workers
        self.callback(atexit.unregister, atexit.register(self.close))
        try:
            self.items = self._start_resident() if self.resident else self._start_streaming()
        except BaseException:
            self.close()
            raise

    def __next__(self) -> Batch:
        """uint8 [batches, local, H, W, C] and the conditions [batches, local(, dim)].

        Latents take the images' place: normalised, in float32, as [batches, local, *stored_shape].
        """
        began = time.perf_counter()
        images, conditions, *pixels = next(self.items)
        if self.latents:
            images = torch.addcmul(self.shift, images, self.gain)
        if self.unlabelled:
            conditions = torch.zeros(len(images), dtype=torch.int64, device=self.device)
        self.position += self.stride
        self.waited += time.perf_counter() - began
        return tuple(part.unflatten(0, self.shape) for part in (images, conditions, *pixels))

    def advice(self) -> str:
        """What to change when training waits for this stream."""
        shards, size = self.dataset.shards, self.dataset.spec.size
        steps = [f"raise data.workers (now {self.worker_count}), with a CPU core for each"]
        if list(shards.manifest.sizes) != [f"{size}x{size}"] or not shards.packed:
            steps.append(f"pack the data at the training size (`distgan pack DATA OUT --size {size}`)")
        if shards.remote and self._stored_bytes > shards.cache.limit:
            steps.append(f"raise data.cache_gb to {self._stored_bytes / 1e9 + 1:.0f}, so that each shard comes once")
        steps.append("copy the shards to a local disk")
        return f"To wait less, {', or '.join(steps)}."

    @property
    def _stored_bytes(self) -> int:
        return self.dataset.streamed.stored_bytes + self.with_pixels * self.dataset.shards.stored_bytes

    def _fits(self) -> bool:
        room: float = _RESIDENT_HOST_BYTES
        if self.device.type == "cuda":
            room = _RESIDENT_DEVICE_SHARE * torch.cuda.get_device_properties(self.device).total_memory
        count, (images, _, *pixels) = len(self.dataset), self._empty(1)
        quick = count <= _RESIDENT_COUNT and self._stored_bytes <= _RESIDENT_STORED_BYTES
        return quick and count * sum(part.nbytes for part in (images, *pixels)) <= room

    def _plans(self) -> Iterator[np.ndarray]:
        """This rank's sample numbers, as [items, samples] for many items at a time."""
        items = max(1, _PLANNED_SAMPLES // len(self.share))
        offsets = (np.arange(items)[:, None] * self.stride + self.share).ravel()
        starts = itertools.count(self.position, items * self.stride)
        return (self.order.samples(start + offsets).reshape(items, -1) for start in starts)

    def _start_resident(self) -> Iterator[Batch]:
        count = len(self.dataset)
        held = self._empty(count, device=self.device)
        starts = range(0, count, _LOADED_AT_ONCE)
        small = self._stored_bytes < 20_000_000  # read before a worker could start
        with self._workers(Reader(self.dataset.streamed), 0 if small else self.worker_count) as workers:
            parts = (np.arange(start, min(start + _LOADED_AT_ONCE, count)) for start in starts)
            for start, part in zip(starts, workers.map(parts), strict=True):
                for whole, array in zip(held, part, strict=True):
                    whole[start : start + len(array)] = torch.from_numpy(array)
        plans = (torch.from_numpy(plan).to(self.device) for plan in self._plans())
        return (tuple(whole.index_select(0, row) for whole in held) for plan in plans for row in plan)

    def _start_streaming(self) -> Iterator[Batch]:
        shards, order, pinned = self.dataset.streamed, self.order, self.device.type == "cuda"
        cached = shards.cache.limit >= shards.stored_bytes * min(1, _CACHED_WINDOWS / order.windows)
        reader = Reader(shards, whole_runs=cached)
        workers = self.enter_context(self._workers(reader, self.worker_count))
        warming = shards.remote and cached and order.windows > 1 and self.enter_context(Workers(reader.warm, 1))
        requests = (self._request(workers, row) for plan in self._plans() for row in plan)
        pending = deque(itertools.islice(requests, _ITEMS_AHEAD))

        def deliver() -> Iterator[Batch]:
            warmed = None
            while True:
                batch, parts = pending.popleft()
                for part in parts:
                    part.result()
                pending.append(next(requests))
                if warming and isinstance(order, Shuffled) and (window := order.window_at(self.position)) != warmed:
                    warming.submit(order.run_starts(window + 1))  # its errors come again when the samples are due
                    warmed = window
                yield tuple(whole.to(self.device, non_blocking=pinned) for whole in batch)

        return deliver()

    def _request(self, workers: Workers, numbers: np.ndarray) -> tuple[Batch, list[Future]]:
        """All workers share each item, so the first comes soon and memory does not grow with their number."""
        # Allocated on the trainer's thread: a CUDA call from another one would break the capture of a graph.
        batch = self._empty(len(numbers), pin_memory=self.device.type == "cuda")
        most_bytes = _REMOTE_PART_BYTES if self.dataset.shards.remote else _PART_BYTES
        parts = min(max(workers.count, 1, sum(whole.nbytes for whole in batch[::2]) // most_bytes), len(numbers))
        columns = [np.array_split(array, parts) for array in (numbers, *(whole.numpy() for whole in batch))]
        return batch, [workers.submit(part, into) for part, *into in zip(*columns, strict=True)]

    def _workers(self, reader: Reader, count: int) -> Workers:
        count = max(count, self.dataset.shards.remote)  # a process can be stopped in the middle of a download
        shards, spec = self.dataset.shards, self.dataset.spec
        if not self.latents:
            return Workers(Batches(reader, spec.size, spec.channels), count)
        # The order follows the latents' runs, so the images' runs are worth fetching only if they all stay.
        pixels = Batches(Reader(shards, self._stored_bytes <= shards.cache.limit), spec.size, spec.channels)
        return Workers(LatentBatches(reader, self.latents.stored_shape, pixels if self.with_pixels else None), count)

    def _empty(self, count: int, device: torch.device | None = None, pin_memory: bool = False) -> Batch:
        spec, stored = self.dataset.spec, kind_of(self.dataset.shards.manifest.spec.condition)
        empty = partial(torch.empty, count, device=device, pin_memory=pin_memory)
        images = partial(empty, spec.size, spec.size, spec.channels, dtype=torch.uint8)
        conditions = empty(*stored.shape, dtype=torch.float32 if stored.has_rows else torch.int64)
        if not self.latents:
            return images(), conditions
        moments = empty(*self.latents.stored_shape, dtype=torch.float16)
        return (moments, conditions, images()) if self.with_pixels else (moments, conditions)


def blank_images(spec: DataSpec, *leading: int) -> Tensor:
    """Shaped as the first part of a stream's item."""
    if spec.latents:
        return torch.zeros(*leading, *spec.latents.stored_shape)
    return torch.zeros(*leading, spec.size, spec.size, spec.channels, dtype=torch.uint8)


def pictures_of(images: Tensor) -> Tensor:
    """A batch of a stream's as NCHW in the networks' range. Of latents, the means of the unmirrored images."""
    return (images[:, 0].chunk(2, -1)[0] if images.is_floating_point() else images / 127.5 - 1).permute(0, 3, 1, 2)


def _order(dataset: Dataset, balanced: bool, seed: int) -> Shuffled | Balanced:
    if balanced:
        return Balanced(np.concatenate([block["condition"].copy() for block in dataset.shards.records()]), seed)
    return Shuffled(len(dataset), dataset.streamed.run, seed)


def _spare_cores() -> int:
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(usable_cores() // ranks_here - 1, _MOST_WORKERS))
