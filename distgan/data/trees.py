"""Folders and archives of image files, labelled by their folders or by a table."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distgan.data.conditions import Choice, Labels, named_classes
from distgan.data.items import Item, Source, digest, is_image, is_litter, some, suffix_of
from distgan.data.tables import read_labels
from distgan.errors import UserError, notify

STYLEGAN_TABLE = "dataset.json"
_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev)([ _-]?(set|data|images|\d+))?", re.IGNORECASE)
_NO_CLASS = ("images", "imgs", "img", "photos", "data", "all")
_MOST_STRAYS = 3


class Tree(ABC):
    """The files of a folder or an archive, without litter."""

    path: Path
    names: list[str]

    @abstractmethod
    def readers(self, indices: Iterable[int]) -> Iterator[Callable[[], bytes]]:
        """A function that reads each of these files. The indices rise."""

    @abstractmethod
    def stamps(self, indices: Iterable[int]) -> Iterable[object]:
        """Values that change when one of these files does."""


@dataclass(frozen=True)
class SourceOptions:
    labels: Path | None = None
    split: str | None = None
    choice: Choice = field(default_factory=Choice)
    skip_unmatched: bool = False
    strict: bool = False
    """The labels will be trained on, so a doubtful layout is refused. Otherwise it counts as unlabelled."""


class TreeSource(Source):
    def __init__(self, tree: Tree, options: SourceOptions) -> None:
        self.tree, self.options = tree, options
        self.root = f"{options.split.strip('/')}/" if options.split else ""
        self.indices = [index for index, name in enumerate(tree.names) if is_image(name)]
        if not self.indices:
            raise UserError(
                f"{tree.path} has no images. Give a folder or an archive of JPEG, PNG or other image files."
            )
        self._find_root()
        self._report_other_files()
        self.labels = self._label()
        self.condition, self.count = self.labels.condition, len(self.indices)

    def items(self) -> Iterator[Item]:
        for number, (index, read) in enumerate(zip(self.indices, self.tree.readers(self.indices), strict=True)):
            yield Item(self.tree.names[index][len(self.root) :], self.labels[number], read)

    def fingerprint(self) -> str:
        return digest(
            [digest(self._names()), digest(self.tree.stamps(self.indices)), self.condition, self.labels.values]
        )

    def _names(self) -> list[str]:
        return [self.tree.names[index][len(self.root) :] for index in self.indices]

    def _find_root(self) -> None:
        """Step into the split, and through the folders that an archive wraps its content in."""
        names = self.tree.names
        if self.root:
            found = {name[: at + len(self.root)] for name in names if (at := f"/{name}".find(f"/{self.root}")) >= 0}
            if not found:
                raise UserError(f"{self.tree.path} has no folder {self.options.split!r}. Check --split.")
            self.root = min(found, key=lambda folder: (folder.count("/"), folder))
            self.indices = [index for index in self.indices if names[index].startswith(self.root)]
            if not self.indices:
                raise UserError(f"{self.tree.path / self.root} has no images. Check --split.")
        while self.root + STYLEGAN_TABLE not in names and self.options.labels is None:
            inner = self._names()
            top = inner[0].partition("/")[0] + "/"
            nested = all(name.startswith(top) for name in inner) and any(name.count("/") > 1 for name in inner)
            if not nested:
                break
            self.root += top

    def _report_other_files(self) -> None:
        table = self.options.labels.name if self.options.labels else STYLEGAN_TABLE
        others = [name for name in self.tree.names if name.startswith(self.root) and not is_image(name)]
        if others := [name for name in others if name.rpartition("/")[2] != table]:
            tables = not self.options.labels and any(suffix_of(name) in ("csv", "tsv", "jsonl") for name in others)
            hint = " A label table needs --labels." if tables and self.options.strict else ""
            notify(f"Not images, and so not read in {self.tree.path}: {some(others, 3)}.{hint}")

    def _label(self) -> Labels:
        options, names = self.options, self._names()
        if options.choice.kind == "none":
            return Labels.none(len(names))
        if options.labels:
            return self._from_table(options.labels.read_bytes(), str(options.labels), names)
        if self.root + STYLEGAN_TABLE in self.tree.names:
            (read,) = self.tree.readers([self.tree.names.index(self.root + STYLEGAN_TABLE)])
            return self._from_table(read(), str(self.tree.path / self.root / STYLEGAN_TABLE), names)
        if options.choice.kind not in (None, "class") or options.choice.columns:
            raise UserError("Folders give one class an image. For other conditions, give a table with --labels.")
        return self._from_folders(names)

    def _from_table(self, data: bytes, where: str, names: Sequence[str]) -> Labels:
        kept, labels = read_labels(data, where, names, self.options.choice, self.options.skip_unmatched)
        self.indices = [self.indices[number] for number in kept]
        return labels

    def _from_folders(self, names: Sequence[str]) -> Labels:
        path, asked = self.tree.path, self.options.choice.kind == "class"
        loose = [name for name in names if "/" not in name]
        folders = [name.partition("/")[0] for name in names if "/" in name]
        tops = sorted(set(folders))
        wrapper = (
            len(tops) == 1
            and not loose
            and (_SPLIT.fullmatch(tops[0]) or tops[0].lower() in _NO_CLASS or not path.is_dir())
        )
        if not tops or (wrapper and not asked):
            if asked:
                raise UserError(f"{path} has no class folders. Give the classes in a table, with --labels.")
            return Labels.none(len(names))
        doubt = None if asked else self._too_high(names, tops)
        if loose and not doubt and (self.options.strict or not len(loose) <= _MOST_STRAYS < len(folders)):
            doubt = (
                f"{path} has images outside its class folders: {some(loose)}. Move them, or give --labels, or "
                "train without labels with `--condition none`."
            )
        if doubt and self.options.strict:
            raise UserError(doubt)
        if doubt:
            return Labels.none(len(names))
        if loose:
            self.strays = loose
            self.indices = [index for index, name in zip(self.indices, names, strict=True) if "/" in name]
        if self.options.strict and path.is_dir():
            below = {
                entry.name for entry in (path / self.root).iterdir() if entry.is_dir() and not is_litter(entry.name)
            }
            if empty := sorted(below - set(tops)):
                notify(f"These folders have no images, and so are no classes: {some(empty)}.")
        return named_classes(folders)

    def _too_high(self, names: Sequence[str], tops: Sequence[str]) -> str | None:
        """A message, if the folders are splits or sets of classes, and not classes."""
        splits = [top for top in tops if _SPLIT.fullmatch(top)]
        inner: dict[str, set[str]] = {top: set() for top in tops}
        for top, *rest in (name.split("/") for name in names if "/" in name):
            inner[top].add(rest[0] if len(rest) > 1 else "")
        same_inside = len(inner[tops[0]] - {""}) > 1 and all(below == inner[tops[0]] for below in inner.values())
        # A `train` among many classes is a vehicle.
        mostly_splits = 2 * len(splits) > len(tops) or any(len(inner[top] - {""}) > 1 for top in splits)
        if not same_inside and not mostly_splits:
            return None
        best = next((top for top in splits if top.lower().startswith("train")), (splits or tops)[0])
        path = self.tree.path
        remedy = f"Pack {path / self.root / best}" if path.is_dir() else f"Add `--split {self.root}{best}`"
        return (
            f"The folders in {path / self.root} ({some(tops)}) look like splits, not like classes. {remedy}, "
            "or add `--condition class` if they are the classes."
        )
