"""The one reading of named files, be they a folder, an archive or shards: the samples, and a label for each."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distgan.conditions import kind_of
from distgan.config.data import Condition
from distgan.core.errors import UserError
from distgan.data.labels import sidecars
from distgan.data.labels.class_folders import CHUNKS, COMPANIONS, WRAPPERS, other_meaning
from distgan.data.labels.columns import LabelChoice, Labels
from distgan.data.labels.tables import read_labels
from distgan.data.labels.values import interpret
from distgan.data.layouts.listing import Layout
from distgan.data.layouts.splits import split_of
from distgan.data.sources.files import Folder, Tree
from distgan.data.sources.items import DamagedImage, Item, Source, digest, printable, some, suffix_of
from distgan.data.text import refuse_undecoded

MOST_STRAYS = 3
_KEYS = "parts of the samples' keys"


class SourceOptions(NamedTuple):
    labels: Path | None = None
    split: str | None = None
    choice: LabelChoice = LabelChoice()
    skip_unmatched: bool = False
    strict: bool = False
    """The labels will be trained on, so doubtful class folders are refused. Otherwise they count as no labels."""


class TreeSource(Source):
    """`indices` has each sample's image in the tree, and `paths` the name that it goes by."""

    left_out: list[str]
    damaged: list[str]

    def __init__(self, tree: Tree, options: SourceOptions) -> None:
        self.tree, self.options, self.choice = tree, options, options.choice
        self.layout = layout = Layout(tree, options.split, options.labels.name if options.labels else None)
        self.left_out, self.damaged = layout.left_out, []
        # Tar files that are numbered, or have members beside their images, are pieces of a set and not its classes.
        self.is_sharded = tree.tars is not None and (tree.tars.numbered or layout.is_described)
        titled = not self.is_sharded or (self.choice.columns == ("folder",) and not layout.has_folders)
        self.indices, self.paths = layout.samples.images, layout.paths(titled)
        self.split = layout.split
        # A table that names the images of one split chooses that split, if the others may be skipped.
        if not (options.labels and options.skip_unmatched) or self.choice.kind == "none":
            layout.refuse_splits(self.indices, are_classes=self.choice.kind == "class")
        self.labels = self._label()
        self.left_out, self.damaged = list(map(printable, self.left_out)), list(map(printable, self.damaged))
        self.condition, self.count = self.labels.condition, len(self.indices) + len(self.damaged)

    def items(self) -> Iterator[Item]:
        yield from damaged_items(self.damaged, self.condition)
        names = map(self.tree.names.__getitem__, self.indices) if self.is_sharded else self.paths
        for number, (name, read) in enumerate(zip(names, self.tree.readers(self.indices), strict=True)):
            yield Item(printable(name), self.labels[number], read)

    def fingerprint(self) -> str:
        names = digest(self.tree.names[index] for index in self.indices)
        return digest([names, digest(self.tree.stamps(self.indices)), self.condition, self.labels.values])

    def _label(self) -> Labels:
        tree, table, own_table = self.tree, self.options.labels, self.layout.own_table
        if self.choice.kind != "none" and table:
            return self._from_table(table.read_bytes(), str(table))
        if self.choice.kind != "none" and own_table is not None:
            (read,) = tree.readers([own_table])
            return self._from_table(read(), f"{tree.where}/{tree.names[own_table]}")
        if damage := tree.damage():
            self._drop_damaged(damage)
        return Labels.none(len(self.indices)) if self.choice.kind == "none" else self._from_members_or_folders()

    def _from_table(self, data: bytes, where: str) -> Labels:
        layout, skip = self.layout, self.options.skip_unmatched
        root = layout.table_root()
        names = [self.tree.names[index][len(root) :] for index in self.indices]
        refuse_undecoded(names, self.tree.where)
        others = [self.tree.names[index] for index in sorted(set(layout.images) - set(self.indices))]
        folder = Path(self.tree.where, root)
        kept, labels = read_labels(data, where, names, self.choice, skip, folder, others, layout.table_split)
        self.split = self.split or labels.split
        self.left_out += labels.left_out
        self._keep(kept)
        self.layout.refuse_splits(self.indices, are_classes=self.choice.kind == "class")
        return Labels(labels.condition, labels.values[self._drop_damaged(self.tree.damage())])

    def _from_members_or_folders(self) -> Labels:
        """A class member comes first. Then come class folders, unless a JSON key gives other classes."""
        choice, option, tars, where = self.choice, self.choice.columns_option, self.tree.tars, self.tree.where
        found = sidecars.Sidecars(self.indices, self.layout.samples.members, self.tree.values, choice)
        tops = [sys.intern(path.partition("/")[0]) for path in self.paths if "/" in path]
        may_be_classes = choice.kind in (None, "class")
        if choice.columns == ("folder",) and not found.columns and may_be_classes:
            return self._from_folders(tops, asked=True)
        if found.is_decisive:
            return self._from_members(found)
        keyed = tars is not None and (tars.numbered or len(tars.urls) > 1) and self.layout.is_described
        doubt = _KEYS if keyed else other_meaning(self.paths)
        are_classes = may_be_classes and not doubt and len(tops) == len(self.paths) and len(set(tops)) > 1
        if not are_classes and (found.columns or found.damage):
            return self._from_members(found)
        for key, column in found.columns.items():
            if all(isinstance(cell, str | int) for cell in column) and not sidecars.group_alike(tops, column):
                raise UserError(
                    f"{where} has the folders {some(sorted(set(tops)))}, and other classes under {key!r} in its JSON "
                    f"files: {some(sorted(set(map(str, column))))}. Choose with `{option}folder` or `{option}{key}`."
                )
        keys = some(sorted(found.available), 20)
        if choice.kind and (choice.kind != "class" or not tops):
            problem = "has no class folders" if choice.kind == "class" else "has no labels of that kind"
            hint = f", or name one of {keys} with `{option}NAME`" if keys else ""
            raise UserError(f"{where} {problem}. Give a table with --labels{hint}.")
        labels = self._from_folders(tops, asked=choice.kind == "class", doubt=doubt)
        if keys:
            self.left_out += [f"The members and JSON keys {keys}. `--columns` or `data.label` takes labels from one."]
        return labels

    def _from_members(self, found: sidecars.Sidecars) -> Labels:
        names, where, samples = self.tree.names, self.tree.where, self.layout.samples
        remedy = f" To read them without labels, add `{self.choice.kind_option}none`."
        rows = self._drop_damaged({image: f"{names[image]} {why}" for image, why in found.damage.items()}, remedy)
        if missing := [name for name in self.choice.columns if name not in found.columns]:
            available = some(sorted(found.available), 20) or "only images"
            raise UserError(f"{where} has no member or JSON key {missing[0]!r}. It has: {available}.")
        if "cls" in samples.members:
            self.damaged += [f"{names[at]} has no image." for at in samples.unowned if suffix_of(names[at]) == "cls"]
        columns = {title: [column[row] for row in rows] for title, column in found.columns.items()}
        cited = [printable(names[index]) for index in self.indices]
        return interpret(columns, cited, self.choice, where, numbered=True)

    def _from_folders(self, folders: list[str], asked: bool, doubt: str | None = None) -> Labels:
        where, kind, strict = self.tree.where, self.choice.kind_option, self.options.strict
        loose, tops = [path for path in self.paths if "/" not in path], sorted(set(folders))
        if len(tops) == 1 and not loose:
            # An archive of one folder is that folder's content.
            wraps = tops[0].lower() in WRAPPERS or doubt or not isinstance(self.tree, Folder)
            tops = [] if split_of(tops[0]) or (wraps and not asked) else tops
        if not tops:
            if asked:
                raise UserError(f"{where} has no class folders. Give the classes in a table, with --labels.")
            return Labels.none(len(self.paths))
        if doubt and not asked:
            looks = f"look like {doubt}, not like classes"
            # In chunks, the members beside the images would have held any classes.
            if doubt == COMPANIONS or (strict and not (doubt in (CHUNKS, _KEYS) and self.layout.is_described)):
                raise UserError(
                    f"The folders in {where} ({some(tops)}) {looks}. Add `{kind}none` to read all "
                    f"without labels, or `{kind}class` if they are the classes. `pack` and `eval` take one with "
                    "--split, and `pack` takes classes from a table with --labels."
                )
            self.left_out.append(f"The names {some(tops)}, which {looks}. With the condition `class` they count.")
            return Labels.none(len(self.paths))
        if loose and strict:
            raise UserError(
                f"{where} has images outside its class folders: {some(loose)}. Move them, or give "
                f"--labels, or read all without labels with `{kind}none`."
            )
        if loose and not len(loose) <= MOST_STRAYS < len(folders):
            self.left_out.append(f"The folders' names, since images lie outside the folders: {some(loose, 3)}.")
            return Labels.none(len(self.paths))
        refuse_undecoded(tops, where)
        self.strays = list(map(printable, loose))
        if loose:
            self._keep([row for row, path in enumerate(self.paths) if "/" in path])
        if isinstance(self.tree, Folder) and (empty := self.tree.empty_folders):
            self.left_out.append(f"Empty folders, which are no classes: {some(empty)}.")
        return Labels.of_names(folders, where)

    def _drop_damaged(self, damage: dict[int, str], remedy: str = "") -> list[int]:
        """Returns the rows that are kept."""
        self.damaged += [damage[index] for index in self.indices if index in damage]
        rows = [row for row, index in enumerate(self.indices) if index not in damage]
        if not rows:
            examples = printable(" ".join(self.damaged[:3]))
            raise UserError(f"{self.tree.where} holds no usable images. {examples}{remedy}")
        self._keep(rows)
        return rows

    def _keep(self, rows: Sequence[int]) -> None:
        if len(rows) < len(self.indices):
            self.indices, self.paths = [self.indices[row] for row in rows], [self.paths[row] for row in rows]


def damaged_items(messages: Iterable[str], condition: Condition) -> Iterator[Item]:
    """Each fails when it is read, so that a command treats it as any other damaged image."""
    blank = np.zeros(len(condition.names), np.float32) if kind_of(condition).has_rows else 0
    return (Item(message, blank, partial(_fail, message)) for message in messages)


def _fail(message: str) -> bytes:
    raise DamagedImage(message)
