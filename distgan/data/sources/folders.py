"""A folder: of images, or else of shards or Parquet files."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from distgan.core.errors import UserError
from distgan.data.layouts.file_names import as_utf8, decode_names, printable
from distgan.data.layouts.listing import packed_sets
from distgan.data.layouts.tar_names import are_numbered
from distgan.data.remote.locations import is_shard, refuse_unfinished
from distgan.data.shards.manifest import local_manifest
from distgan.data.sources.archives import open_tars
from distgan.data.sources.hub import HubSource
from distgan.data.sources.items import Source, is_image, is_litter, read_file, some, stamp, suffix_of
from distgan.data.sources.shards import ShardSource
from distgan.data.sources.trees import MOST_STRAYS, SourceOptions, Tree, TreeSource


def open_folder(where: str, options: SourceOptions) -> Source | None:
    if not (path := Path(where)).is_dir():
        return None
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
        source = ShardSource(str(path), options) if indexed else open_tars(path, [path / n for n in on_top], options)
        if images:
            source.left_out = [*source.left_out, printable(f"Images beside the tar files: {some(images)}.")]
        return source
    if not images and (nested := [path / name for name in files if is_shard(name)]):
        return open_tars(path, nested, options)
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


class Folder(Tree):
    """`files` has the names as the system spells them, and `names` as text."""

    is_archive = False

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.root = str(path.resolve())
        self.files, self.empty_folders = _walk(self.root)
        names = [name if name.isascii() else as_utf8(os.fsencode(name)) for name in self.files]
        super().__init__(str(path), decode_names(names, encoding, str(path)))

    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        return (partial(read_file, f"{self.root}/{self.files[index]}") for index in indices)

    def stamps(self, indices: Iterable[int]) -> Iterator[object]:
        for index in indices:
            with suppress(OSError):  # a broken link is named when it is read
                yield stamp(f"{self.root}/{self.files[index]}")


def _walk(root: str) -> tuple[list[str], list[str]]:
    """The files, and the folders that hold nothing. Follows links, but not in circles."""
    files, empty = [], []
    waiting = [("", root, frozenset([root]))]
    while waiting:
        prefix, folder, above = waiting.pop()
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not is_litter(entry.name)]
        for entry in visible:
            if not entry.is_dir():
                if entry.is_file() or entry.is_symlink():
                    files.append(prefix + entry.name)
            elif (real := os.path.realpath(entry.path) if entry.is_symlink() else entry.path) not in above:
                waiting.append((f"{prefix}{entry.name}/", real, above | {real}))
        if prefix and not visible:
            empty.append(prefix[:-1])
    return sorted(files), sorted(empty)
