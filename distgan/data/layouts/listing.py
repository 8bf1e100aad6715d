"""What names alone say about a folder, an archive or shards: which files are the samples, and where each lies."""

import os
import posixpath
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from distgan.core.errors import UserError
from distgan.data.layouts.file_names import refuse_undecoded
from distgan.data.layouts.samples import group
from distgan.data.layouts.splits import (
    ANNOTATION,
    SeveralSplits,
    annotation_folders,
    choose,
    rival_splits,
    split_of,
    splits_named,
    steps_of,
)
from distgan.data.layouts.tar_names import TarFiles
from distgan.data.remote.locations import INDEX, MANIFEST
from distgan.data.sources.items import is_image, some, suffix_of

STYLEGAN_TABLE = "dataset.json"


@dataclass
class Listing:
    """The files of a folder or of archives, without litter."""

    where: str
    names: list[str]
    tars: TarFiles | None = None
    parts: Sequence[int] = ()
    """With `tars`, the one that holds each file."""

    def folders(self) -> list[str]:
        """The folder of each file, within its archive."""
        if not self.tars:
            return [sys.intern(name.rpartition("/")[0]) for name in self.names]
        skipped = list(map(len, self.tars.prefixes))
        inner = (name[skipped[part] :] for name, part in zip(self.names, self.parts, strict=True))
        return [sys.intern(name.rpartition("/")[0]) for name in inner]


def packed_sets(names: Sequence[str]) -> tuple[str, ...]:
    """The folders that `pack` wrote, each with its slash. They are no part of a source that they lie in."""
    found = {name for name in names if name.endswith((MANIFEST, INDEX))}
    return tuple(sorted(name.removesuffix(MANIFEST) for name in found if name.removesuffix(MANIFEST) + INDEX in found))


class Layout:
    """Files are given by their positions in the listing."""

    def __init__(self, listing: Listing, split: str | None, table: str | None) -> None:
        """`table` is the file name of the user's label table."""
        self.listing, self.split, self._table = listing, split, table
        self.left_out = list(listing.tars.left_out) if listing.tars else []
        self._folders = listing.folders()
        packed = packed_sets(listing.names)
        self._images: list[int] = []
        self._others: list[int] = []
        for index, name in enumerate(listing.names):
            if not packed or not name.startswith(packed):
                (self._images if is_image(name) else self._others).append(index)
        self._pictured = set(map(self._folders.__getitem__, self._images))
        if packed and not self._pictured:
            raise UserError(f"{listing.where} holds a packed set, in {packed[0] or './'}. Give that as a folder.")
        if not self._pictured:
            raise UserError(
                f"{listing.where} has no images. Give a folder or an archive of JPEG, PNG or other image files."
            )
        self._group(self._choose_folders())
        self.own_table = None if table else self._find_own_table()
        """StyleGAN's, if it lies above all the images."""
        self._name_other_files()

    @property
    def is_described(self) -> bool:
        """Whether most images have other members beside them, as in a shard."""
        return 2 * max(map(len, self.samples.members.values()), default=0) > len(self.samples.images)

    @property
    def has_folders(self) -> bool:
        return len({self._places[self._folders[index]] for index in self.samples.images}) > 1

    def paths(self, titled: bool = False) -> list[str]:
        """Of each sample, without the split and the folders that wrap all. Tar files count as folders if `titled`."""
        listing, images = self.listing, self.samples.images
        titles = listing.tars.titles if listing.tars and titled else None
        places = [self._places[self._folders[index]] for index in images]
        if titles:
            places = [posixpath.join(titles[listing.parts[i]], place) for i, place in zip(images, places, strict=True)]
        distinct = {place.strip("/") for place in places}
        wrapping = "" if self._table else os.path.commonpath(distinct)
        if self.own_table is not None:
            wrapping = self._places[self._folders[self.own_table]]
        elif distinct == {wrapping}:  # the last folder may be a class
            self._note_split(wrapping)
            wrapping = posixpath.dirname(wrapping)
        self._note_split(wrapping)
        short = {place: posixpath.join(place[len(wrapping) :].strip("/"), "") for place in set(places)}
        names = map(listing.names.__getitem__, images)
        # A path that equals the name, as most do, shares its memory.
        return [
            name if (path := short[place] + name.rpartition("/")[2]) == name else path
            for name, place in zip(names, places, strict=True)
        ]

    def table_root(self) -> str:
        """The folder that a table's names most likely start in, with a slash."""
        if self.own_table is not None:
            return self.listing.names[self.own_table].removesuffix(STYLEGAN_TABLE)
        folders = {posixpath.dirname(self.listing.names[index]) for index in self.samples.images}
        return posixpath.join(os.path.commonpath(folders), "") if self.split else ""

    def other_images(self) -> list[str]:
        """Those that are no samples."""
        return [self.listing.names[index] for index in sorted(set(self._images) - set(self.samples.images))]

    def refuse_splits(self, images: Sequence[int], are_classes: bool) -> None:
        folders = {self._folders[index] for index in images}
        rivals = rival_splits({self._places[folder] for folder in folders}, splits_named(self.split or ""))
        if not rivals or (are_classes and not rivals.certain):
            return
        where, best = self.listing.where, posixpath.join(self.split or "", rivals.choices[0])
        if not rivals.certain:
            raise SeveralSplits(
                f"{where} has {some(rivals.names)} among its folders, which may be a split or a class. If it is a "
                f"split, move it away, or read it alone with `--split {best}`. If it is a class, add "
                "`--condition class`. Those are options of `distgan pack` and `distgan eval`."
            )
        first = next(name for name in rivals.names if rivals.choices[0] in splits_named(name))
        homes = {f"/{folder}/".partition(f"/{first}/")[0] for folder in folders if f"/{first}/" in f"/{folder}/"}
        alone = (
            f"Give {where}{homes.pop()}/{first}, or choose" if len(homes) == 1 and os.path.isdir(where) else "Choose"
        )
        raise SeveralSplits(
            f"{where} holds the splits {some(rivals.names, 8)}, which are no classes and are never pooled unasked. "
            f"{'Choose' if self.listing.tars else alone} one with `--split {best}`, or several with "
            f"`--split {'+'.join([best, *rivals.choices[1:2]])}`, in `distgan pack` or `distgan eval`."
        )

    def _choose_folders(self) -> list[str]:
        """Gives each folder to read its place, which is its path without the split. Returns the steps left over."""
        listing = self.listing
        tabled = {self._folders[index] for index in self._others if listing.names[index].endswith(STYLEGAN_TABLE)}
        places, steps = choose(self._pictured | tabled, listing.tars.steps if listing.tars else steps_of(self.split))
        if others := sorted(folder or "." for folder in self._pictured - places.keys()):
            self.left_out.append(f"The images outside the split, in {some(others, 3)}.")
        asked = re.search(ANNOTATION, (self.split or "").lower())
        annotations = set() if asked else annotation_folders({places[f] for f in self._pictured & places.keys()})
        if masks := sorted(folder for folder, place in places.items() if place in annotations):
            self.left_out.append(f"The annotations in {some(masks, 3)}. `--split {masks[0]}` reads them.")
        self._places = {folder: place for folder, place in places.items() if place not in annotations}
        return steps

    def _group(self, steps: list[str]) -> None:
        where, names = self.listing.where, self.listing.names
        dropped = self._pictured - self._places.keys()
        images, others = (
            [index for index in files if self._folders[index] not in dropped] if dropped else files
            for files in (self._images, self._others)
        )
        wanted = steps[-1].lower().split("+") if steps else []
        self.samples = group(names, images, others, where, wanted, listed=self._table is not None)
        self.table_split = "/".join(steps[:-1] if self.samples.was_chosen else steps) or None
        """The part of `--split` that is left for a column of the table."""
        if not self.samples.images or (self.table_split and not self._table):
            refuse_undecoded(self._pictured, where)
            raise UserError(
                f"{where} has no folder, shard or member {self.table_split or self.split!r} with images. Check --split."
            )
        if extras := [names[index] for index in self.samples.extras]:
            self.left_out.append(f"{len(extras):,} image(s) that go with another one: {some(extras, 3)}.")

    def _find_own_table(self) -> int | None:
        if "cls" in self.samples.members or (self.listing.tars and len(self.listing.tars.urls) > 1):
            return None
        common = os.path.commonpath({self._places[self._folders[index]] for index in self.samples.images})
        for index in self.samples.unowned:
            if posixpath.basename(self.listing.names[index]) == STYLEGAN_TABLE:
                place = self._places.get(self._folders[index])
                if place is not None and f"{common}/".startswith(posixpath.join(place, "")):
                    return index
        return None

    def _name_other_files(self) -> None:
        names = (self.listing.names[index] for index in self.samples.unowned if index != self.own_table)
        if unread := [name for name in names if posixpath.basename(name) != self._table]:
            is_table = not self._table and any(suffix_of(name) in ("csv", "tsv", "jsonl") for name in unread)
            hint = " A label table needs --labels." if is_table else ""
            self.left_out.append(f"{len(unread):,} file(s) that are no images: {some(unread, 3)}.{hint}")

    def _note_split(self, wrapping: str) -> None:
        self.split = self.split or next(filter(split_of, wrapping.split("/")), None)
