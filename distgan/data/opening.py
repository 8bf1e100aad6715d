"""From a path, a pattern or a URL to a `ShardSet`."""

import glob
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from distgan.data.cache import Cache
from distgan.data.conditions import Choice
from distgan.data.items import digest, stamp
from distgan.data.locations import (
    INDEX,
    MANIFEST,
    as_folder,
    is_remote,
    is_shard,
    join,
    local_path,
    local_shards,
    shown,
    split_query,
)
from distgan.data.manifest import VERSION, Manifest, local_manifest, local_size, parse_manifest, size_fault
from distgan.data.shardset import ShardSet, index_checksum
from distgan.errors import UserError
from distgan.files import PARTIAL_PREFIX, atomic, cache_root, locked
from distgan.waits import waiting_for

_MOST_REMOTE_CHECKS = 64


def open_shards(path: str, choice: Choice, cache: Cache) -> ShardSet:
    """Another tool's damaged images are not in the index: see `manifest.left_out`."""
    folder = as_folder(path if is_remote(path) else local_path(path))
    manifest = _remote_manifest(folder) if is_remote(path) else local_manifest(folder)
    if manifest is None:
        return _foreign(folder, choice, cache)
    kind = manifest.spec.condition.kind
    if choice.columns or choice.kind not in (None, "none", kind):
        raise UserError(
            f"{shown(path)} was packed with its labels, of the kind `{kind}`. Pack it again to change them."
        )
    folder = folder if is_remote(path) else os.path.abspath(folder)
    index = _remote_index(folder, manifest) if is_remote(path) else Path(folder, INDEX)
    if not index.is_file() or index_checksum(index) != manifest.index_checksum:
        raise _bad_index(folder)
    urls = tuple(join(folder, shard.name) for shard in manifest.shards)
    return ShardSet(manifest, index, urls, tuple(digest([shard]) for shard in manifest.shards))


def size_faults(shards: ShardSet) -> list[str]:
    """Shards that are missing or have another length. Of many remote ones, some are asked; reading checks all."""
    numbers = range(len(shards.urls))
    if shards.remote:
        numbers = numbers[:: -(-len(numbers) // _MOST_REMOTE_CHECKS)]

    def check(number: int) -> str | None:
        url, expected = shards.urls[number], shards.manifest.shards[number].bytes
        if not shards.remote:
            return size_fault(url, local_size(url), expected)
        from distgan.data import remote

        try:
            return size_fault(shown(url), remote.describe(url)[0] or expected, expected)
        except remote.Absent as error:
            return str(error)

    with ThreadPoolExecutor(16) as threads:
        return [fault for fault in threads.map(check, numbers if shards.packed else ()) if fault]


def refuse_damage(messages: Sequence[str], option: str) -> None:
    if messages:
        listing = "".join(f"\n  {message}" for message in messages[:20])
        more = f"\n  and {len(messages) - 20:,} more" if len(messages) > 20 else ""
        raise UserError(
            f"{len(messages):,} damaged file(s):{listing}{more}\nMend them, or leave them out with {option}."
        )


def _remote_manifest(folder: str) -> Manifest | None:
    from distgan.data import remote

    if is_shard(folder) or "{" in folder or glob.has_magic(split_query(folder)[0]):
        return None
    url = join(folder, MANIFEST)
    try:
        return parse_manifest(remote.read(url, attempts=remote.ATTEMPTS_AT_START), shown(url))
    except remote.Absent:
        return None


def _remote_index(folder: str, manifest: Manifest) -> Path:
    from distgan.data import remote

    index = _indexes() / f"{digest([manifest.index_checksum])}.bin"
    with locked(index.with_suffix(".lock")):
        if not index.exists() or index_checksum(index) != manifest.index_checksum:
            with atomic(index) as partial:
                remote.download(join(folder, INDEX), partial, None)
    return index


def _bad_index(folder: str) -> UserError:
    return UserError(f"{shown(join(folder, INDEX))} is missing, cut or changed. Copy or pack the set again.")


def _foreign(path: str, choice: Choice, cache: Cache) -> ShardSet:
    from distgan.data.foreign import build_index

    marks: Sequence[tuple]
    if is_remote(path):
        from distgan.data import remote

        urls = remote.find_shards(path)
        with ThreadPoolExecutor(16) as threads:
            marks = list(threads.map(remote.describe, urls))
    else:
        urls = local_shards(path)
        marks = list(map(stamp, urls))
    # A signature changes from day to day, but another query may be what tells two shards apart.
    distinct = len(set(map(shown, urls))) == len(urls)
    keys = [digest([shown(url) if distinct else url, mark]) for url, mark in zip(urls, marks, strict=True)]
    folder = _indexes() / digest([VERSION, *keys, choice.kind, choice.columns])
    with locked(folder.with_suffix(".lock")):
        manifest = local_manifest(str(folder))
        if manifest is None or index_checksum(folder / INDEX) != manifest.index_checksum:
            shards = [(url, key, mark[0] or 0) for url, key, mark in zip(urls, keys, marks, strict=True)]
            with waiting_for("outside") if is_remote(path) else nullcontext():  # the workers may be downloading
                _index_once(folder, lambda partial: build_index(shards, partial, choice, cache, shown(path)))
            manifest = local_manifest(str(folder))
    assert manifest is not None
    return ShardSet(manifest, folder / INDEX, tuple(urls), tuple(keys))


def _index_once(folder: Path, build: Callable[[Path], None]) -> None:
    """Without file locks, several ranks may build the same index at once. They write the same bytes."""
    with TemporaryDirectory(dir=folder.parent, prefix=PARTIAL_PREFIX) as scratch:
        build(Path(scratch))
        for name in (INDEX, MANIFEST):
            with atomic(folder / name) as partial:
                Path(scratch, name).replace(partial)


def _indexes() -> Path:
    return cache_root().absolute() / "indexes"
