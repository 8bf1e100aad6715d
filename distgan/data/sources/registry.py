"""Whatever holds images, as a `Source`.

A new kind of source is a module with a function that opens its paths and gives None for others, and a line in OPENERS.
"""

import os
from collections.abc import Callable
from pathlib import Path

from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.data.labels.columns import LabelChoice
from distgan.data.layouts.listing import packed_sets
from distgan.data.layouts.tar_names import are_numbered, pick_tars
from distgan.data.remote.cache import Cache
from distgan.data.remote.locations import is_remote, is_shard, local_path, refuse_unfinished
from distgan.data.shards.manifest import local_manifest
from distgan.data.sources.arrays import open_arrays
from distgan.data.sources.files import Folder, Tars, Zip
from distgan.data.sources.hub import HubSource, open_hub
from distgan.data.sources.items import Source, is_image, some, suffix_of
from distgan.data.sources.shards import ShardSource, open_indexed
from distgan.data.sources.trees import MOST_STRAYS, SourceOptions, TreeSource

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")


def open_source(
    path: str | Path,
    labels: str | Path | None = None,
    split: str | None = None,
    choice: LabelChoice | None = None,
    *,
    skip_unmatched: bool = False,
    strict: bool = False,
) -> Source:
    """A folder, an archive, an `.npz`, `hf:NAME`, Parquet, or shards. `SourceOptions` explains the rest."""
    path = str(path) if is_remote(str(path)) else local_path(str(path))
    options = SourceOptions(Path(labels) if labels else None, split, choice or LabelChoice(), skip_unmatched, strict)
    if options.labels and not options.labels.is_file():
        raise UserError(f"The label table {labels} does not exist. Check --labels.")
    source = next(filter(None, (opener(path, options) for opener in OPENERS)), None)
    if source is None and not os.path.exists(path):
        raise UserError(f"{path} does not exist. Check the path.")
    if source is None:
        raise UserError(f"{path} is neither a folder, an archive (zip, tar), an .npz nor Parquet. Give one of those.")
    has_table = labels or (isinstance(source, TreeSource) and source.layout.own_table is not None)
    if skip_unmatched and not has_table:
        raise UserError("--skip-unmatched is for a label table, and none is read. Give --labels, or leave it out.")
    return source


def training_source(data: DataSettings) -> Source:
    """The images and labels that training reads."""
    source = ShardSource(str(data.path), SourceOptions(choice=LabelChoice.of(data)), Cache.of(data))
    if data.skip_damaged:
        source.damaged, source.count = (), source.shards.manifest.count
    return source


def _open_folder(where: str, options: SourceOptions) -> Source | None:
    """Of images, or else of shards or Parquet files."""
    if not (path := Path(where)).is_dir():
        return None
    if local_manifest(str(path)):
        return ShardSource(str(path), options)
    refuse_unfinished(str(path))
    folder = Folder(path, options.choice.encoding)
    packed = packed_sets(folder.files)
    files = [name for name in folder.files if not name.startswith(packed)] if packed else folder.files
    images, on_top = list(filter(is_image, files)), [name for name in files if "/" not in name and is_shard(name)]
    if on_top:
        # A few pictures lie beside shards, and an archive lies beside the images that came out of it.
        few, numbered = len(images) <= MOST_STRAYS, are_numbered(on_top)
        if images and few != numbered and not options.labels and not options.split:
            raise UserError(
                f"{path} has both tar files ({some(on_top, 3)}) and images ({some(images, 3)}). For the tar files, "
                f"give '{path}/*.t*'. For the images, move the tar files away."
            )
        if few:
            # Both ways give the same samples. The index pays for many shards, which it lists on all cores, and once.
            indexed = numbered and not options.labels
            source = ShardSource(str(path), options) if indexed else _open_tars(path, on_top, options)
            if images:
                source.left_out = [*source.left_out, f"Images beside the tar files: {some(images)}."]
            return source
    if not images and (nested := list(filter(is_shard, files))):
        return _open_tars(path, nested, options)
    if not images and any(suffix_of(name) in ("parquet", "arrow") for name in files):
        return HubSource(str(path), options)
    return TreeSource(folder, options)


def _open_archive(where: str, options: SourceOptions) -> Source | None:
    if (path := Path(where)).is_file() and where.lower().endswith(".zip"):
        return TreeSource(Zip(path, options.choice.encoding), options)
    return _open_tars(path, ["."], options) if path.is_file() and where.lower().endswith(_TAR_SUFFIXES) else None


def _open_tars(path: Path, names: list[str], options: SourceOptions) -> Source:
    urls = [os.path.abspath(path / name) for name in names]
    files = pick_tars(urls, str(path), options.split, options.choice.kind == "class")
    return TreeSource(Tars(str(path), files, options.choice.encoding), options)


Opener = Callable[[str, SourceOptions], Source | None]
OPENERS: list[Opener] = [_open_folder, open_hub, open_indexed, open_arrays, _open_archive]
