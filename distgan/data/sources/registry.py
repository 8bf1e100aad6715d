"""Whatever holds images, as a `Source`.

A new kind of source is a module with a function that opens its paths and gives None for others, and a line in OPENERS.
"""

import os
from collections.abc import Callable
from pathlib import Path

from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.data.labels.columns import LabelChoice
from distgan.data.remote.cache import Cache
from distgan.data.remote.locations import is_remote, local_path
from distgan.data.sources import archives, arrays, folders, hub, shards
from distgan.data.sources.items import Source
from distgan.data.sources.trees import SourceOptions, TreeSource

OPENERS: list[Callable[[str, SourceOptions], Source | None]] = [
    folders.open_folder,
    hub.open_hub,
    shards.open_indexed,
    arrays.open_arrays,
    archives.open_archive,
]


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
    source = shards.ShardSource(str(data.path), SourceOptions(choice=LabelChoice.of(data)), Cache.of(data))
    if data.skip_damaged:
        source.damaged, source.count = (), source.shards.manifest.count
    return source
