"""What names alone say about a folder, an archive or shards: which files are the samples, and where each lies."""

import os
import re
from collections.abc import Sequence
from posixpath import basename, commonpath, dirname, join

from distgan.core.errors import UserError
from distgan.data.layouts import splits
from distgan.data.layouts.samples import Samples
from distgan.data.remote.locations import INDEX, MANIFEST
from distgan.data.sources.files import Tree
from distgan.data.sources.items import is_image, some, suffix_of
from distgan.data.text import refuse_undecoded

STYLEGAN_TABLE = "dataset.json"


def packed_sets(names: Sequence[str]) -> tuple[str, ...]:
    """The folders that `pack` wrote, each with its slash. They are no part of a source that they lie in."""
    found = {name for name in names if name.endswith((MANIFEST, INDEX))}
    return tuple(sorted(name.removesuffix(MANIFEST) for name in found if name.removesuffix(MANIFEST) + INDEX in found))


class Layout:
    """Files are given by their positions in the tree. A folder's place is its path without the split."""

    def __init__(self, tree: Tree, split: str | None, table: str | None) -> None:
        """`table` is the file name of the user's label table."""
        self.tree, self.split, self._table = tree, split, table
        self.left_out = list(tree.tars.left_out) if tree.tars else []
        self.images: list[int] = []
        """All of them, also those that are no samples."""
        others: list[int] = []
        packed = packed_sets(tree.names)
        for index, name in enumerate(tree.names):
            if not packed or not name.startswith(packed):
                (self.images if is_image(name) else others).append(index)
        if packed and not self.images:
            raise UserError(f"{tree.where} holds a packed set, in {packed[0] or './'}. Give that as a folder.")
        if not self.images:
            raise UserError(f"{tree.where} has no images. Give a folder or archive of JPEG, PNG or other image files.")
        self._choose_samples(others)
        self._used = {self._places[tree.folders[index]] for index in self.samples.images}
        self.has_folders = len(self._used) > 1
        self.is_described = 2 * max(map(len, self.samples.members.values()), default=0) > len(self.samples.images)
        """Whether most images have other members beside them, as in a shard."""
        self.own_table = None if table else self._find_own_table()
        """StyleGAN's, if it lies above all the images."""
        names = (tree.names[index] for index in self.samples.unowned if index != self.own_table)
        if unread := [name for name in names if basename(name) != table]:
            is_table = not table and any(suffix_of(name) in ("csv", "tsv", "jsonl") for name in unread)
            hint = " A label table needs --labels." if is_table else ""
            self.left_out.append(f"{len(unread):,} file(s) that are no images: {some(unread, 3)}.{hint}")

    def paths(self, titled: bool) -> list[str]:
        """Of each sample, without the split and the folders that wrap all. Tar files count as folders if `titled`."""
        tree, images = self.tree, self.samples.images
        places = [self._places[tree.folders[index]] for index in images]
        if tree.tars and titled:
            places = [join(tree.tars.titles[tree.parts[at]], place) for at, place in zip(images, places, strict=True)]
        distinct = {place.strip("/") for place in places}
        wrapping = "" if self._table else commonpath(distinct)
        if self.own_table is not None:
            wrapping = self._places[tree.folders[self.own_table]]
        self.split = self.split or next(filter(splits.split_of, wrapping.split("/")), None)
        if self.own_table is None and distinct == {wrapping}:  # the last folder may be a class
            wrapping = dirname(wrapping)
        short = {place: join(place[len(wrapping) :].strip("/"), "") for place in set(places)}
        # A path that equals the name, as most do, shares its memory.
        return [
            name if (path := short[place] + name.rpartition("/")[2]) == name else path
            for name, place in zip(map(tree.names.__getitem__, images), places, strict=True)
        ]

    def table_root(self) -> str:
        """The folder that a table's names most likely start in, with a slash."""
        names = self.tree.names
        if self.own_table is not None:
            return names[self.own_table].removesuffix(STYLEGAN_TABLE)
        return join(commonpath({dirname(names[index]) for index in self.samples.images}), "") if self.split else ""

    def refuse_splits(self, images: Sequence[int], are_classes: bool) -> None:
        where, split, folders = self.tree.where, self.split or "", {self.tree.folders[index] for index in images}
        rivals, doubtful = splits.rival_splits({self._places[it] for it in folders}, splits.splits_named(split))
        if not rivals or (are_classes and doubtful):
            return
        choices = splits.split_choices(rivals)
        best = join(split, choices[0])
        if doubtful:
            raise splits.SeveralSplits(
                f"{where} has {some(rivals)} among its folders, which may be a split or a class. If it is a "
                f"split, move it away, or read it alone with `--split {best}`. If it is a class, add "
                "`--condition class`. Those are options of `distgan pack` and `distgan eval`."
            )
        first = next(name for name in rivals if choices[0] in splits.splits_named(name))
        homes = {f"/{folder}/".partition(f"/{first}/")[0] for folder in folders if f"/{first}/" in f"/{folder}/"}
        is_folder = len(homes) == 1 and os.path.isdir(where) and not self.tree.tars
        raise splits.SeveralSplits(
            f"{where} holds the splits {some(rivals, 8)}, which are no classes and are never pooled unasked. "
            f"{f'Give {where}{homes.pop()}/{first}, or choose' if is_folder else 'Choose'} one with `--split {best}`, "
            f"or several with `--split {'+'.join([best, *choices[1:2]])}`, in `distgan pack` or `distgan eval`."
        )

    def _choose_samples(self, others: list[int]) -> None:
        """The steps of `--split` choose folders, then members. What remains is `table_split`, for a table's column."""
        tree, folders = self.tree, self.tree.folders
        pictured = set(map(folders.__getitem__, self.images))
        tabled = {folders[index] for index in others if tree.names[index].endswith(STYLEGAN_TABLE)}
        places, remaining = splits.choose(pictured | tabled, tree.tars.split if tree.tars else self.split)
        if outside := sorted(folder or "." for folder in pictured - places.keys()):
            self.left_out.append(f"The images outside the split, in {some(outside, 3)}.")
        asked = re.search(splits.ANNOTATION, (self.split or "").lower())
        annotations = set() if asked else splits.annotation_folders({places[it] for it in pictured & places.keys()})
        if masks := sorted(folder for folder, place in places.items() if place in annotations):
            self.left_out.append(f"The annotations in {some(masks, 3)}. `--split {masks[0]}` reads them.")
        self._places = {folder: place for folder, place in places.items() if place not in annotations}
        images = self.images
        if dropped := pictured - self._places.keys():
            images, others = ([at for at in files if folders[at] not in dropped] for files in (images, others))
        wanted = basename(remaining).lower().split("+") if remaining else []
        self.samples = Samples(tree.names, images, others, tree.where, wanted, listed=self._table is not None)
        self.table_split = (dirname(remaining) if self.samples.was_chosen else remaining) or None
        if not self.samples.images or (self.table_split and not self._table):
            refuse_undecoded(pictured, tree.where)
            missing = self.table_split or self.split
            raise UserError(f"{tree.where} has no folder, shard or member {missing!r} with images. Check --split.")
        if extras := [tree.names[index] for index in self.samples.extras]:
            self.left_out.append(f"{len(extras):,} image(s) that go with another one: {some(extras, 3)}.")

    def _find_own_table(self) -> int | None:
        tree = self.tree
        if "cls" in self.samples.members or (tree.tars and len(tree.tars.urls) > 1):
            return None
        common = commonpath(self._used)
        above = {it for it, place in self._places.items() if f"{common}/".startswith(join(place, ""))}
        tables = (index for index in self.samples.unowned if basename(tree.names[index]) == STYLEGAN_TABLE)
        return next((index for index in tables if tree.folders[index] in above), None)
