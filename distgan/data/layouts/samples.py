"""Which files make one sample. The rule is the same in a folder, an archive and a shard.

webdataset groups them: `1.jpg`, `1.cls` and `1.mask.png` are the members `jpg`, `cls` and `mask.png` of the sample `1`.
But people put dots in names, so a group with several images is looked at again: `cat.1.jpg` and `cat.2.jpg`, or
`a.v1.jpg` and `a.v2.jpg`, are two samples.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distgan.core.errors import UserError
from distgan.data.layouts.splits import ANNOTATION
from distgan.data.shards.library import webdataset
from distgan.data.sources.items import some, suffix_of

CLASS_MEMBERS = ("cls", "cls2", "class", "label")
_WORDS = re.compile(r"(?!v\d+$)[a-z][\w-]*(\.[\w-]+)*", re.IGNORECASE)
_SERIAL = re.compile(r"\d{4,}")
_ANNOTATED = re.compile(rf"[._-](?:{ANNOTATION})(?:_?\d+)?$", re.IGNORECASE)


class Samples:
    """All numbers are positions in `names`."""

    def __init__(
        self, names: Sequence[str], images: list[int], others: list[int], where: str, wanted: list[str], listed: bool
    ) -> None:
        """`wanted` has the members to take for the images, if the user chose. With `listed`, a table names them."""
        stems = [names[index].rpartition(".")[0] for index in images]
        known = set(stems)
        keys = [_key(stem, known) if "." in stem or _ANNOTATED.search(stem) else stem for stem in stems]

        def member(at: int) -> str:
            return names[images[at]][len(keys[at]) :].removeprefix(".").lower()

        self.was_chosen = bool(wanted) and set(wanted) <= set(map(member, range(len(images))))
        """Whether `wanted` named image members."""
        extra = {image for at, image in enumerate(images) if member(at) not in wanted} if self.was_chosen else set()
        if not self.was_chosen and (keys != stems or len(known) < len(stems)):  # most sets have one image for each key
            sizes, families = Counter(keys), defaultdict(list)
            for at, key in enumerate(keys):
                if sizes[key] > 1:
                    families[key].append(_Image(images[at], stems[at], member(at)))
            extra = set(_extras(families, len(sizes), [names[at] for at in others if families], where, listed))
        kept = {image: key for image, key in zip(images, keys, strict=True) if image not in extra}
        self.images, self.extras = list(kept), sorted(extra)
        """The extras go with another image, as masks do."""
        self.members: dict[str, dict[int, int]] = {}
        """For each kind of member that is no image, such as `cls`: from a sample's image to its member."""
        self.unowned = dict.fromkeys(others)
        """Files that are no images and go with none."""
        for image, suffix, index in _links(names, kept, others) if others else ():
            self.members.setdefault(suffix.lower(), {})[image] = index
            self.unowned.pop(index, None)


class _Image(NamedTuple):
    at: int
    stem: str
    member: str


def _key(stem: str, stems: set[str]) -> str:
    """What the images of one sample have in common."""
    start = stem.rfind("/") + 1
    dot = last = stem.find(".", start)
    while dot >= 0:
        if stem[:dot] in stems and (_WORDS.fullmatch(stem, dot + 1) or _SERIAL.fullmatch(stem, start, dot)):
            return stem[:dot]
        last, dot = dot, stem.find(".", dot + 1)
    if (ending := _ANNOTATED.search(stem, start)) and stem[: ending.start()] in stems:
        return stem[: ending.start()]
    return stem[:last] if last >= 0 and _WORDS.fullmatch(stem, last + 1) else stem


def _extras(families: dict[str, list[_Image]], keys: int, beside: list[str], where: str, listed: bool) -> Iterator[int]:
    """A family is the images with one key. What most keys have is a part of each sample, and no accident of naming."""
    described = {name.rpartition(".")[0] for name in beside}
    classed = {name.rpartition(".")[0] for name in beside if suffix_of(name) in CLASS_MEMBERS}
    times = Counter(image.member for family in families.values() for image in family)
    rivals: Counter[tuple[str, ...]] = Counter()
    for key, family in families.items():
        family = [image for image in family if image.stem == key or image.stem not in classed]
        main = [image for image in family if not _is_annotation(image, key, times[image.member])] or family
        if not listed and any(image.stem == key for image in main):
            main = [
                image
                for image in main
                if image.stem == key
                or not (2 * times[image.member] > keys or (key in described and image.stem not in described))
            ]
        yield from {image.at for image in family} - {image.at for image in main}
        if len(main) > 1 and not listed:
            members = tuple(sorted(image.member for image in main))
            rivals[members] += 1
            if rivals[members] > max(1, keys / 2) or (key in classed and all(image.stem == key for image in main)):
                raise UserError(
                    f"{where} has several images for one key, such as {some(members)} for {key!r}. They may be parts "
                    f"of one sample, or a sample each. Take one with `--split {members[0]}`, or all with "
                    f"`--split {'+'.join(members[:5])}`, in `distgan pack` or `distgan eval`."
                )


def _is_annotation(image: _Image, key: str, times: int) -> bool:
    """A lone `face_mask.jpg` beside `face.jpg` is a picture with two words for a name."""
    is_phrase = times == 1 and key[-1:].isalpha() and image.member.startswith(("_", "-"))
    return not is_phrase and _ANNOTATED.search(image.stem, len(key)) is not None


def _links(names: Sequence[str], keys: dict[int, str], others: list[int]) -> Iterator[tuple[int, str, int]]:
    """Each image in `keys` with the suffix and the position of each other file that goes with it."""
    by_name = {names[index]: index for index in (*keys, *others)}
    # webdataset joins only neighbours, so the files of a key are first brought together.
    ordered = sorted(sorted(by_name), key=lambda name: name.count("/"))
    stream = ({"fname": name, "data": by_name[name], "__url__": None} for name in ordered)
    library = webdataset()
    for sample in library.tariterators.group_by_keys(stream, lcase=False, handler=library.ignore_and_continue):
        base, _ = sample.pop("__key__"), sample.pop("__url__")
        images = {index: suffix for suffix, index in sample.items() if index in keys}
        files = {index: suffix for suffix, index in sample.items() if index not in keys}
        if len(images) == 1 and "." not in images[image := next(iter(images))]:  # as in most sets
            yield from ((image, suffix, index) for index, suffix in files.items())
            continue
        # A file goes with the images whose name it continues, or else with those whose key it does.
        by_stem, by_key = defaultdict(list), defaultdict(list)
        for image in images:
            by_stem[names[image].rpartition(".")[0]].append(image)
            for key in {base, keys[image]}:
                by_key[key].append(image)
        for index in sorted(files):
            name, dot = names[index], len(names[index])
            while (dot := name.rfind(".", len(base), dot)) >= 0:
                owners, suffix = by_stem.get(name[:dot]) or by_key.get(name[:dot], []), name[dot + 1 :]
                if len(owners) == 1 or (owners and "." not in suffix):
                    yield from ((image, suffix, index) for image in owners)
                    break
