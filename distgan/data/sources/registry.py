"""Whatever holds images, as a `Source`."""

import itertools
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from distgan.conditions import kind_of
from distgan.config.data import Condition, DataSettings
from distgan.core.errors import UserError
from distgan.data.labels.columns import Choice
from distgan.data.layouts.file_names import printable
from distgan.data.layouts.listing import packed_sets
from distgan.data.layouts.tar_names import are_numbered, pick_tars
from distgan.data.loading.reader import Reader
from distgan.data.remote.cache import Cache
from distgan.data.remote.locations import MANIFEST, is_remote, is_shard, local_path, refuse_unfinished, shown
from distgan.data.shards.manifest import local_manifest
from distgan.data.shards.opening import open_shards, size_faults
from distgan.data.sources.archives import Tars, Zip
from distgan.data.sources.arrays import ArraySource
from distgan.data.sources.folders import Folder
from distgan.data.sources.hub import HubSource
from distgan.data.sources.items import Item, Source, is_image, is_litter, some, suffix_of
from distgan.data.sources.trees import MOST_STRAYS, SourceOptions, TreeSource, damaged_items

__all__ = ["Item", "Source", "open_source", "training_source"]

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")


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
    source = _open(path, options)
    has_table = labels or (isinstance(source, TreeSource) and source.layout.own_table is not None)
    if skip_unmatched and not has_table:
        raise UserError("--skip-unmatched is for a label table, and none is read. Give --labels, or leave it out.")
    return source


def training_source(data: DataSettings) -> Source:
    """The images and labels that training reads."""
    source = ShardSource(str(data.path), SourceOptions(choice=Choice.of(data)), data)
    if data.skip_damaged:
        source.damaged, source.count = (), source.shards.manifest.count
    return source


def is_shards(path: str) -> bool:
    """Whether training reads this as it is."""
    if is_remote(path):
        return True
    local = Path(local_path(path))
    if local.is_dir():
        names = [name for name in os.listdir(local) if not is_litter(name)]
        tars = list(filter(is_shard, names))
        pictured = sum(map(is_image, names)) > MOST_STRAYS or any((local / name).is_dir() for name in names)
        return bool(tars) and (are_numbered(tars) or not pictured)
    is_pattern = not local.exists() and re.search(r"[*?\[{]", path) and not path.endswith(".parquet")
    return bool(is_pattern) or is_shard(path) or local.name == MANIFEST


def _open(path: str, options: SourceOptions) -> Source:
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
        return TreeSource(Zip(local, options.choice.encoding), options)
    if name == MANIFEST:
        return ShardSource(path, options)
    if name.endswith(_TAR_SUFFIXES):
        return _in_place(local, [local], options)
    raise UserError(f"{path} is neither a folder, an archive (zip, tar), an .npz nor Parquet. Give one of those.")


class ShardSource(Source):
    """A packed set, or tar files through the index that `TreeSource` gave them."""

    def __init__(self, path: str, options: SourceOptions, data: DataSettings | None = None) -> None:
        if options.labels:
            raise UserError(f"{shown(path)} holds shards, which carry their own labels. Leave --labels out.")
        cache = Cache(int((data or DataSettings()).cache_gb * 1e9))
        self.shards = open_shards(path, options.choice, cache, options.split)
        self.split, self.left_out = self.shards.split, self.shards.passed_over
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
        yield from damaged_items(self.damaged, self.condition)
        numbers = itertools.count()
        for block in self.shards.records():
            values = (
                block["condition"].astype(np.float32)
                if kind_of(self.condition).has_rows
                else block["condition"].tolist()
            )
            for shard, value, number in zip(block["shard"].tolist(), values, numbers, strict=False):
                read = partial(self.reader.image, number)
                yield Item(self.reader.name(number, shard), 0 if self.unlabelled else value, read, self.shards.packed)

    def fingerprint(self) -> str:
        return self.shards.fingerprint + "-unlabelled" * self.unlabelled


def _open_folder(path: Path, options: SourceOptions) -> Source:
    if local_manifest(str(path)):
        return ShardSource(str(path), options)
    refuse_unfinished(str(path))
    folder = Folder(path, options.choice.encoding)
    packed = packed_sets(folder.files)
    files = [name for name in folder.files if not name.startswith(packed)] if packed else folder.files
    on_top = [name for name in files if "/" not in name and is_shard(name)]
    if not on_top and any(map(is_image, files)):
        return TreeSource(folder, options)
    images = list(filter(is_image, files))
    if on_top and _tars_are_the_set(path, on_top, images, options):
        # Both ways give the same samples. The index pays for many shards, which it lists on all cores, and once.
        indexed = are_numbered(on_top) and not options.labels
        source = ShardSource(str(path), options) if indexed else _in_place(path, [path / n for n in on_top], options)
        if images:
            source.left_out = [*source.left_out, printable(f"Images beside the tar files: {some(images)}.")]
        return source
    if not images and (nested := [path / name for name in files if is_shard(name)]):
        return _in_place(path, nested, options)
    if not images and any(suffix_of(name) in ("parquet", "arrow") for name in files):
        return HubSource(str(path), options)
    return TreeSource(folder, options)


def _tars_are_the_set(path: Path, archives: list[str], images: list[str], options: SourceOptions) -> bool:
    """A few pictures lie beside shards, and an archive lies beside the images that came out of it."""
    few, numbered = len(images) <= MOST_STRAYS, are_numbered(archives)
    if not images or (few and numbered):
        return True
    if (few or numbered) and not options.labels and not options.split:
        raise UserError(
            printable(
                f"{path} has both tar files ({some(archives, 3)}) and images ({some(images, 3)}). For the tar files, "
                f"give '{path}/*.t*'. For the images, move the tar files away."
            )
        )
    return few


def _in_place(path: Path, archives: list[Path], options: SourceOptions) -> Source:
    urls, choice = list(map(os.path.abspath, archives)), options.choice
    files = pick_tars(urls, str(path), options.split, choice.kind == "class")
    return TreeSource(Tars(str(path), files, choice.encoding), options)
