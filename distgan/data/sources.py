"""Whatever holds images, as a `Source`."""

from pathlib import Path

from distgan.data.folders import Folder
from distgan.data.items import Item, Source
from distgan.data.trees import SourceOptions, TreeSource
from distgan.errors import UserError

__all__ = ["Item", "Source", "open_source"]


def open_source(path: str | Path, labels: str | Path | None = None, split: str | None = None) -> Source:
    if not Path(path).is_dir():
        raise UserError(f"{path} does not exist.")
    return TreeSource(Folder(Path(path)), SourceOptions(Path(labels) if labels else None, split))
