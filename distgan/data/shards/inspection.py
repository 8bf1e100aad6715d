"""What a set of shards holds, as `pack` and `inspect` print it, and whether every sample can be read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from distgan.conditions import kind_of
from distgan.config.data import Latents
from distgan.core.errors import UserError
from distgan.data.labels.columns import LabelChoice
from distgan.data.loading.reader import open_whole
from distgan.data.loading.workers import in_workers
from distgan.data.remote.cache import Cache, again_if_evicted
from distgan.data.remote.locations import is_remote, shown
from distgan.data.shards.manifest import Manifest, ShardEntry, local_size, size_fault
from distgan.data.shards.opening import open_shards, size_faults
from distgan.data.shards.shardset import ShardSet
from distgan.data.sources.items import Source, some

_LISTED, _LISTED_WHOLE = 20, 50


@dataclass(frozen=True)
class Inspection:
    shards: ShardSet
    damage: list[str]

    def summary(self) -> str:
        manifest = self.shards.manifest
        sizes = [f"{size} ({count:,})" for size, count in manifest.sizes.items()]
        lines = [
            f"images     {manifest.count:,}",
            f"shards     {len(manifest.shards):,}, {self.shards.stored_bytes / 1e6:,.1f} MB, "
            + (f"packed as {manifest.encoding}" if self.shards.packed else "from another tool"),
            f"sizes      {some(sizes)}",
            f"channels   {manifest.spec.channels}",
            *([f"split      {self.shards.split}"] if self.shards.split else []),
            *_spec_lines(manifest),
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
    if not verify:
        return Inspection(shards, size_faults(shards))
    sets = filter(None, (shards, shards.latents))
    tasks = [task for each in sets for task in zip(each.urls, each.keys, each.manifest.shards, strict=True)]
    faults = in_workers(partial(_verify, shards.cache), tasks, len(tasks) if len(shards.urls) > 8 else 0, "checking")
    return Inspection(shards, list(filter(None, faults)))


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


def account(manifest: Manifest, source: Source, out: object, remarks: Sequence[str]) -> str:
    """What `pack` understood. `remarks` are on what it did to the images."""
    spec, kind = manifest.spec, kind_of(manifest.spec.condition)
    left_out = [*source.left_out, *manifest.left_out[:_LISTED]]
    if source.strays:
        left_out.append(f"Images beside the class folders: {some(source.strays)}.")
    if len(manifest.left_out) > _LISTED:
        left_out.append(f"{len(manifest.left_out) - _LISTED:,} more damaged files, which manifest.json lists.")
    lines = [
        f"{out}: {manifest.count:,} {'grey' if spec.channels == 1 else 'colour'} images of {spec.size}x{spec.size} in "
        f"{len(manifest.shards):,} shard(s), "
        + (f"with {kind} ({some(kind.names)})." if kind.conditional else "unlabelled."),
        f"split      {source.split or 'none'}",
        *_spec_lines(manifest),
        *(f"left out   {sentence}" for sentence in left_out or ["nothing"]),
        *(f"pixels     {sentence}" for sentence in remarks),
    ]
    return "\n".join(lines)


def _spec_lines(manifest: Manifest) -> list[str]:
    bounds, bands = manifest.spec.intensity_range, manifest.spec.bands
    return [
        *([f"range      {bounds[0]:g} to {bounds[1]:g}"] if bounds else []),
        *([f"bands      {some(bands)}"] if bands else []),
        *_latent_lines(manifest.spec.latents),
        *_condition_lines(manifest),
    ]


def _latent_lines(latents: Latents | None) -> list[str]:
    if not latents:
        return []
    flips = "with" if latents.mirrored else "without"
    return [
        f"latents    {latents.size}x{latents.size} with {latents.channels} channels, {flips} those of mirror images",
        f"VAE        {latents}",
    ]


def _condition_lines(manifest: Manifest) -> list[str]:
    condition, counts = manifest.spec.condition, manifest.class_counts
    kind = kind_of(condition)
    if not kind.conditional:
        return ["condition  none"]
    if not kind.countable:
        parts = zip(condition.names[:_LISTED], condition.mean, condition.std, strict=False)
        return [f"condition  a vector of {len(condition.names):,}", *(f"  {n}: {m:g} ± {s:g}" for n, m, s in parts)]
    listed = range(len(counts))
    if len(counts) > _LISTED_WHOLE:
        by_count = sorted(listed, key=lambda number: -counts[number])
        listed = by_count[: _LISTED // 2] + by_count[-_LISTED // 2 :]  # type: ignore[assignment]
    lines = [
        f"{kind.plural:10} {len(counts):,}" + (", the largest and the smallest:" if len(listed) < len(counts) else "")
    ]
    lines += [f"  {number:>5}  {counts[number]:>9,}  {condition.names[number]}" for number in listed]
    filled = [count for count in counts if count] or [1]
    ratio = max(filled) / min(filled)
    hint = "; data.balanced=true draws all classes equally often" if ratio >= 3 and kind.has_classes else ""
    lines.append(f"imbalance  {ratio:.1f} to 1, from {min(filled):,} to {max(filled):,} images{hint}")
    if empty := [name for name, count in zip(condition.names, counts, strict=True) if not count]:
        lines.append(f"empty      {some(empty, 10)}")
    return lines
