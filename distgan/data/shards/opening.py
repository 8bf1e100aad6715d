"""From a path, a pattern or a URL to a `ShardSet`."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.core.files import atomic, locked
from distgan.data.labels.columns import LabelChoice
from distgan.data.remote import fetching
from distgan.data.remote.cache import Cache
from distgan.data.remote.locations import (
    INDEX,
    LATENTS,
    MANIFEST,
    as_folder,
    is_folder_url,
    is_remote,
    join,
    local_path,
    shown,
)
from distgan.data.shards.foreign import ForeignShards
from distgan.data.shards.manifest import Manifest, local_manifest, local_size, parse_manifest, size_fault
from distgan.data.shards.shardset import ShardSet, index_checksum, index_folder
from distgan.data.sources.items import digest

_MOST_REMOTE_CHECKS = 64


def open_shards(path: str, choice: LabelChoice, cache: Cache | None = None, split: str | None = None) -> ShardSet:
    """Another tool's damaged images are not in the index: see `manifest.left_out`."""
    (folder, manifest), cache = _locate(path, choice, split), cache or Cache.of(DataSettings())
    if manifest is None:
        return ForeignShards(folder, choice, cache, split).open()
    return open_packed(folder, manifest, cache)


def peek_at_shards(path: str, choice: LabelChoice, cache: Cache) -> ShardSet | None:
    """Writes nothing and downloads no shard, so the index may be absent. None for remote shards that lack one."""
    folder, manifest = _locate(path, choice, None)
    if manifest is None:
        foreign = ForeignShards(folder, choice, cache, None)
        return foreign.cached() or (None if is_remote(path) else foreign.build()[0])
    return open_packed(folder, manifest, cache, download=False)


def _locate(path: str, choice: LabelChoice, split: str | None) -> tuple[str, Manifest | None]:
    """The manifest is None for another tool's shards."""
    folder = as_folder(path if is_remote(path) else local_path(path))
    manifest = _remote_manifest(folder) if is_remote(path) else local_manifest(folder)
    kind = manifest and manifest.spec.condition.kind
    if manifest and (choice.columns or choice.kind not in (None, "none", kind)):
        raise UserError(
            f"{shown(path)} was packed with its labels, of the kind `{kind}`. Pack it again to change them."
        )
    if manifest and split:
        raise UserError(f"{shown(path)} is a packed set, which has no splits. Leave --split out.")
    return os.path.abspath(folder) if manifest and not is_remote(path) else folder, manifest


def open_packed(folder: str, manifest: Manifest, cache: Cache | None = None, download: bool = True) -> ShardSet:
    cache = cache or Cache.of(DataSettings())
    index = Path(folder, INDEX) if not is_remote(folder) else _remote_index(folder, manifest) if download else None
    if index and (not index.is_file() or index_checksum(index) != manifest.index_checksum):
        raise UserError(f"{shown(join(folder, INDEX))} is missing, cut or changed. Copy or pack the set again.")
    urls = tuple(join(folder, shard.name) for shard in manifest.shards)
    keys, beside = tuple(digest([shard]) for shard in manifest.shards), manifest.of_latents()
    latents = open_packed(join(folder, LATENTS), beside, cache, download) if beside else None
    return ShardSet(manifest, index or Path(INDEX), urls, keys, cache, latents=latents)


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
        faults = [fault for fault in threads.map(check, numbers if shards.packed else ()) if fault]
    return faults + (size_faults(shards.latents) if shards.latents else [])


def refuse_damage(messages: Sequence[str], option: str) -> None:
    if messages:
        listing = "".join(f"\n  {message}" for message in messages[:20])
        more = f"\n  and {len(messages) - 20:,} more" if len(messages) > 20 else ""
        raise UserError(
            f"{len(messages):,} damaged file(s):{listing}{more}\nMend them, or leave them out with {option}."
        )


def _remote_manifest(folder: str) -> Manifest | None:
    if is_folder_url(folder):
        with suppress(fetching.Absent):
            url = join(folder, MANIFEST)
            return parse_manifest(fetching.read(url, attempts=fetching.ATTEMPTS_AT_START), shown(url))
    return None


def _remote_index(folder: str, manifest: Manifest) -> Path:
    index = index_folder() / f"{digest([manifest.index_checksum])}.bin"
    with locked(index.with_suffix(".lock")):
        if not index.exists() or index_checksum(index) != manifest.index_checksum:
            with atomic(index) as partial:
                fetching.download(join(folder, INDEX), partial, None)
    return index
