"""What a set of shards holds, and whether every sample can be read."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from distgan.config.data import DataSettings
from distgan.data.cache import Cache
from distgan.data.conditions import Choice
from distgan.data.items import some
from distgan.data.locations import is_remote, shown
from distgan.data.manifest import Manifest, ShardEntry, local_size, size_fault
from distgan.data.opening import open_shards, size_faults
from distgan.data.order import Shuffled
from distgan.data.reader import Batches, Reader, open_whole
from distgan.data.shardset import ShardSet
from distgan.data.workers import Workers, usable_cores
from distgan.errors import UserError
from distgan.files import atomic

_LISTED_CLASSES = 20
_SHEET_ROWS, _SHEET_COLUMNS = 20, 10
_CAPTION_WIDTH, _GAP = 130, 2


@dataclass(frozen=True)
class Inspection:
    shards: ShardSet
    damage: list[str]
    cache: Cache

    def summary(self) -> str:
        manifest = self.shards.manifest
        sizes = [f"{size} ({count:,})" for size, count in manifest.sizes.items()]
        spec = manifest.spec
        lines = [
            f"images     {manifest.count:,}",
            f"shards     {len(manifest.shards):,}, {self.shards.stored_bytes / 1e6:,.1f} MB, "
            + (f"packed as {manifest.encoding}" if self.shards.packed else "from another tool"),
            f"sizes      {some(sizes)}",
            f"channels   {spec.channels}",
            *(
                [f"range      {spec.intensity_range[0]:g} to {spec.intensity_range[1]:g}"]
                if spec.intensity_range
                else []
            ),
            *([f"bands      {some(spec.bands)}"] if spec.bands else []),
            *_condition_lines(manifest),
            *(f"left out   {message}" for message in manifest.left_out[:20] if self.shards.packed),
            *(f"damage     {message}" for message in self.damage[:100] or ["none"]),
        ]
        return "\n".join(lines)

    def save_sheet(self, path: Path) -> None:
        """A row for each class, or for an even choice of many classes."""
        spec = self.shards.manifest.spec
        side = min(max(spec.size, 32), 96)
        batches = Batches(Reader(self.shards, self.cache, whole_runs=False), side, 3)
        rows = self._sheet_rows()
        left = _CAPTION_WIDTH if spec.condition.kind == "class" else 0
        sheet = Image.new("RGB", (left + _SHEET_COLUMNS * (side + _GAP), len(rows) * (side + _GAP)), "white")
        for row, (caption, numbers) in enumerate(rows):
            top = row * (side + _GAP)
            ImageDraw.Draw(sheet).text((4, top + side // 2 - 6), caption[:20], "black")
            for column, number in enumerate(numbers):
                try:
                    tile = Image.fromarray(batches(np.array([number]))[0][0])
                except (UserError, OSError):
                    tile = Image.new("RGB", (side, side), "red")
                sheet.paste(tile, (left + column * (side + _GAP), top))
        with atomic(path) as partial:
            sheet.save(partial, "PNG")

    def _sheet_rows(self) -> list[tuple[str, np.ndarray]]:
        manifest = self.shards.manifest
        if manifest.spec.condition.kind != "class":
            count = min(manifest.count, _SHEET_COLUMNS**2)
            numbers = Shuffled(manifest.count, manifest.count, seed=0).samples(np.arange(count))
            return [("", numbers[start : start + _SHEET_COLUMNS]) for start in range(0, count, _SHEET_COLUMNS)]
        classes = np.concatenate([block["condition"].copy() for block in self.shards.records()])
        present = np.flatnonzero(manifest.class_counts)
        chosen = present[:: math.ceil(len(present) / _SHEET_ROWS)]
        return [(manifest.spec.condition.names[n], np.flatnonzero(classes == n)[:_SHEET_COLUMNS]) for n in chosen]


def inspect(path: str, choice: Choice, verify: bool = True) -> Inspection:
    cache = Cache(int(DataSettings().cache_gb * 1e9))
    shards = open_shards(path, choice, cache)
    if not shards.packed:  # indexing has decoded every image
        return Inspection(shards, list(shards.manifest.left_out), cache)
    damage = size_faults(shards)
    if verify:
        tasks = list(zip(shards.urls, shards.keys, shards.manifest.shards, strict=True))
        with Workers(_Verifier(cache), min(usable_cores(), len(tasks)) if len(tasks) > 8 else 0) as workers:
            faults = tqdm(workers.map(tasks), "checking", len(tasks), unit="shard", disable=None, leave=False)
            damage = [fault for fault in faults if fault]
    return Inspection(shards, damage, cache)


@dataclass(frozen=True)
class _Verifier:
    cache: Cache

    def __call__(self, task: tuple[str, str, ShardEntry]) -> str | None:
        url, key, entry = task
        if is_remote(url):
            self.cache.discard(key)  # the question is what the server has
        elif fault := size_fault(url, local_size(url), entry.bytes):
            return fault
        try:
            with open_whole(url, key, entry.bytes, self.cache) as file:
                intact = hashlib.file_digest(file, "sha256").hexdigest() == entry.sha256  # type: ignore[call-overload]
        except UserError as error:
            return str(error)
        return None if intact else f"The shard {shown(url)} was changed: its checksum differs. Copy or pack it again."


def _condition_lines(manifest: Manifest) -> list[str]:
    condition, counts = manifest.spec.condition, manifest.class_counts
    if condition.kind == "none":
        return ["condition  none"]
    if condition.kind == "vector":
        parts = zip(condition.names[:_LISTED_CLASSES], condition.mean, condition.std, strict=False)
        return [f"condition  a vector of {len(condition.names):,}", *(f"  {n}: {m:g} ± {s:g}" for n, m, s in parts)]
    listed = range(len(counts))
    if len(counts) > _LISTED_CLASSES:
        by_count = sorted(listed, key=lambda number: -counts[number])
        listed = by_count[: _LISTED_CLASSES // 2] + by_count[-_LISTED_CLASSES // 2 :]  # type: ignore[assignment]
    title = "classes   " if condition.kind == "class" else "labels    "
    lines = [f"{title} {len(counts):,}" + (", the largest and the smallest:" if len(listed) < len(counts) else "")]
    lines += [f"  {number:>5}  {counts[number]:>9,}  {condition.names[number]}" for number in listed]
    filled = [count for count in counts if count] or [1]
    ratio = max(filled) / min(filled)
    hint = "; data.balanced=true draws all classes equally often" if ratio >= 3 and condition.kind == "class" else ""
    lines.append(f"imbalance  {ratio:.1f} to 1, from {min(filled):,} to {max(filled):,} images{hint}")
    if empty := [name for name, count in zip(condition.names, counts, strict=True) if not count]:
        lines.append(f"empty      {some(empty, 10)}")
    return lines
