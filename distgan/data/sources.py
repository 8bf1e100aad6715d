"""Whatever holds images, as a `Source`."""

import gzip
import itertools
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from distgan.config.data import Condition, DataSettings
from distgan.data import tars
from distgan.data.archives import Tars, Zip, open_stream
from distgan.data.arrays import ArraySource
from distgan.data.cache import Cache
from distgan.data.conditions import Choice
from distgan.data.folders import Folder
from distgan.data.hub import HubSource
from distgan.data.items import DamagedImage, Item, Source, is_image, is_litter, suffix_of
from distgan.data.locations import MANIFEST, is_remote, is_shard, local_path, refuse_unfinished, shown
from distgan.data.manifest import local_manifest
from distgan.data.opening import open_shards, size_faults
from distgan.data.reader import Reader
from distgan.data.trees import SourceOptions, TreeSource
from distgan.errors import UserError

__all__ = ["Item", "Source", "open_source"]

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_NUMBERED_SHARD = re.compile(r"(.*[-_.]|shard|part|data|train)?\d+", re.IGNORECASE)


def open_source(
    path: str | Path,
    labels: str | Path | None = None,
    split: str | None = None,
    choice: Choice | None = None,
    *,
    skip_unmatched: bool = False,
    strict: bool = False,
) -> Source:
    """A folder, an archive, an `.npz`, `hf:NAME`, Parquet, or shards. `SourceOptions` explains the rest."""
    path = str(path)
    options = SourceOptions(Path(labels) if labels else None, split, choice or Choice(), skip_unmatched, strict)
    if options.labels and not options.labels.is_file():
        raise UserError(f"The label table {labels} does not exist. Check --labels.")
    if is_remote(path):
        return ShardSource(path, options)
    if path.startswith("hf:"):
        return HubSource(path[3:], options)
    local = Path(local_path(path))
    if local.is_dir():
        return _open_folder(local, options)
    name = local.name.lower()
    if name.endswith(".parquet"):
        return HubSource(str(local), options)
    if not local.exists():
        if re.search(r"[*?\[{]", path):
            return ShardSource(path, options)
        raise UserError(f"{path} does not exist. Check the path.")
    if name.endswith((".npz", ".npy")):
        return ArraySource(local, options)
    if name.endswith(".zip"):
        return TreeSource(Zip(local), options)
    if name == MANIFEST or (is_shard(name) and not labels and _has_label_members(local)):
        return ShardSource(path, options)
    if name.endswith(_TAR_SUFFIXES):
        return TreeSource(Tars(local), options)
    raise UserError(f"{path} is neither a folder, an archive (zip, tar), an .npz nor Parquet. Give one of those.")


class ShardSource(Source):
    def __init__(self, path: str, options: SourceOptions) -> None:
        if options.labels or options.split:
            raise UserError(f"{shown(path)} holds shards, which carry their own labels and have no splits.")
        cache = Cache(int(DataSettings().cache_gb * 1e9))
        self.shards = open_shards(path, options.choice, cache)
        if faults := size_faults(self.shards):
            raise UserError("\n".join(faults[:10]))
        manifest = self.shards.manifest
        self.reader = Reader(self.shards, cache)
        self.unlabelled = options.choice.kind == "none"
        self.condition = Condition() if self.unlabelled else manifest.spec.condition
        self.spec = manifest.spec if self.shards.packed else None
        self.damaged = () if self.shards.packed else manifest.left_out
        self.count = manifest.count + len(self.damaged)

    def items(self) -> Iterator[Item]:
        for message in self.damaged:
            yield Item(
                message, np.zeros(len(self.condition.names), np.float32) if self._wide else 0, partial(_fail, message)
            )
        numbers = itertools.count()
        for block in self.shards.records():
            values = block["condition"].astype(np.float32) if self._wide else block["condition"].tolist()
            for shard, value, number in zip(block["shard"].tolist(), values, numbers, strict=False):
                read = partial(self.reader.image, number)
                yield Item(self.reader.name(number, shard), 0 if self.unlabelled else value, read, self.shards.packed)

    def fingerprint(self) -> str:
        return self.shards.fingerprint + "-unlabelled" * self.unlabelled

    @property
    def _wide(self) -> bool:
        return self.condition.kind in ("multilabel", "vector")


def _fail(message: str) -> bytes:
    raise DamagedImage(message)


def _open_folder(path: Path, options: SourceOptions) -> Source:
    if local_manifest(str(path)):
        return ShardSource(str(path), options)
    refuse_unfinished(str(path))
    folder = Folder(path)
    if not any(map(is_image, folder.names)):
        archives = [path / name for name in folder.names if "/" not in name and is_shard(name)]
        if (
            archives
            and (_has_label_members(archives[0]) or _NUMBERED_SHARD.fullmatch(archives[0].name.rpartition(".t")[0]))
            and not options.labels
        ):
            return ShardSource(str(path), options)
        if archives:
            return TreeSource(Tars(path, archives), options)  # ImageNet's tar of class tars, unpacked once
        if any(suffix_of(name) in ("parquet", "arrow") for name in folder.names):
            return HubSource(str(path), options)
    return TreeSource(folder, options)


def _has_label_members(path: Path) -> bool:
    """Whether a tar file is a webdataset shard, and not an archive of folders."""
    try:
        with open_stream(path) as file:
            names = [info.name for info in itertools.islice(tars.scan(file, str(path)), 64) if not is_litter(info.name)]
    except (zlib.error, gzip.BadGzipFile):
        return False  # the full pass names the damage
    stems = {name.rpartition(".")[0] for name in names if is_image(name)}
    sidecars = {(suffix_of(name), "/" in name.removeprefix("./")) for name in names if name.rpartition(".")[0] in stems}
    return "cls" in map(suffix_of, names) or bool(sidecars & {("json", False), ("npy", False), ("txt", False)})
