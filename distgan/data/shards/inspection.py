"""What a set of shards holds, and whether every sample can be read."""

import hashlib
from dataclasses import dataclass
from functools import partial

from tqdm import tqdm

from distgan.core.errors import UserError
from distgan.data.labels.columns import LabelChoice
from distgan.data.loading.reader import open_whole
from distgan.data.loading.workers import Workers, usable_cores
from distgan.data.remote.cache import Cache, again_if_evicted
from distgan.data.remote.locations import is_remote, shown
from distgan.data.shards.manifest import ShardEntry, local_size, size_fault
from distgan.data.shards.opening import open_shards, size_faults
from distgan.data.shards.shardset import ShardSet
from distgan.data.shards.summary import spec_lines
from distgan.data.sources.items import some


@dataclass(frozen=True)
class Inspection:
    shards: ShardSet
    damage: list[str]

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
            *([f"split      {self.shards.split}"] if self.shards.split else []),
            *spec_lines(manifest),
            *(f"left out   {sentence}" for sentence in self.shards.passed_over),
            *([f"pack first {manifest.obstacle}"] if manifest.obstacle else []),
            *(f"left out   {message}" for message in manifest.left_out[:20] if self.shards.packed),
            *(f"damage     {message}" for message in self.damage[:100] or ["none"]),
        ]
        return "\n".join(lines)


def inspect(path: str, choice: LabelChoice, verify: bool = True) -> Inspection:
    shards = open_shards(path, choice)
    if not shards.packed:  # indexing has decoded every image
        return Inspection(shards, list(shards.manifest.left_out))
    damage = size_faults(shards)
    if verify:
        tasks = list(zip(shards.urls, shards.keys, shards.manifest.shards, strict=True))
        with Workers(
            partial(_verify, shards.cache), min(usable_cores(), len(tasks)) if len(tasks) > 8 else 0
        ) as workers:
            faults = tqdm(workers.map(tasks), "checking", len(tasks), unit="shard", disable=None, leave=False)
            damage = [fault for fault in faults if fault]
    return Inspection(shards, damage)


def _verify(cache: Cache, task: tuple[str, str, ShardEntry]) -> str | None:
    url, key, entry = task
    if is_remote(url):
        cache.discard(key)  # the question is what the server has
    elif fault := size_fault(url, local_size(url), entry.bytes):
        return fault

    def checksum() -> str:
        with open_whole(url, key, entry.bytes, cache) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    try:
        intact = again_if_evicted(checksum) == entry.sha256
    except UserError as error:
        return str(error)
    return None if intact else f"The shard {shown(url)} was changed: its checksum differs. Copy or pack it again."
