"""Which files make one sample. The rule is the same in a folder, an archive and a shard.

webdataset groups them: `1.jpg`, `1.cls` and `1.mask.png` are the members `jpg`, `cls` and `mask.png` of the sample `1`.
But people put dots in names, so a group with several images is looked at again: `cat.1.jpg` and `cat.2.jpg`, or
`a.v1.jpg` and `a.v2.jpg`, are two samples.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from distgan.core.errors import UserError
from distgan.data.layouts.splits import ANNOTATION
from distgan.data.shards.library import webdataset
from distgan.data.sources.items import some, suffix_of

CLASS_MEMBERS = ("cls", "cls2", "class", "label")
_WORDS = re.compile(r"(?!v\d+$)[a-z][\w-]*(\.[\w-]+)*", re.IGNORECASE)
_SERIAL = re.compile(r"\d{4,}")
_ANNOTATED = re.compile(rf"[._-](?:{ANNOTATION})(?:_?\d+)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Samples:
    """All numbers are positions in the list of names."""

    images: list[int]
    members: dict[str, dict[int, int]]
    """For each kind of member that is no image, such as `cls`: from a sample's image to its member."""
    extras: list[int]
    """Images that go with another one, such as masks."""
    unowned: list[int]
    """Files that are no images and go with none."""
    was_chosen: bool
    """Whether `wanted` named image members."""


def group(
    names: Sequence[str], images: list[int], others: list[int], where: str, wanted: Collection[str], listed: bool
) -> Samples:
    """`wanted` has the members to take for the images, if the user chose. With `listed`, a table names the images."""
    stems = [names[index].rpartition(".")[0] for index in images]
    known = set(stems)
    keys = [_key(stem, known) if "." in stem or _ANNOTATED.search(stem) else stem for stem in stems]

    def member(at: int) -> str:
        return names[images[at]][len(keys[at]) :].removeprefix(".").lower()

    was_chosen = bool(wanted) and set(wanted) <= set(map(member, range(len(images))))
    if was_chosen:
        extra = {at for at in range(len(images)) if member(at) not in wanted}
    elif keys == stems and len(known) == len(stems):  # as in most sets
        extra = set()
    else:
        sizes = Counter(keys)
        families = defaultdict(list)
        for at, key in enumerate(keys):
            if sizes[key] > 1:
                families[key].append(_Image(at, stems[at], member(at)))
        beside = [names[index] for index in others] if families else []
        extra = set(_extras(families, len(sizes), beside, where, listed))
    kept = [at for at in range(len(images)) if at not in extra] if extra else range(len(images))
    members, unowned = _assign(names, others, {images[at]: keys[at] for at in kept})
    return Samples([images[at] for at in kept], members, [images[at] for at in sorted(extra)], unowned, was_chosen)


@dataclass(frozen=True, slots=True)
class _Image:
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


def _assign(
    names: Sequence[str], others: list[int], keys: dict[int, str]
) -> tuple[dict[str, dict[int, int]], list[int]]:
    """`keys` has the key of each image. Returns the members of each kind, and the files that go with no image."""
    members: dict[str, dict[int, int]] = defaultdict(dict)
    unowned = dict.fromkeys(others)
    for sample in _webdataset_samples(names, [*keys, *others]) if others else ():
        images = {index: suffix for suffix, index in sample.items() if index in keys}
        files = {index: suffix for suffix, index in sample.items() if index not in keys}
        if len(images) == 1 and "." not in images[image := next(iter(images))]:
            links = [(image, suffix, index) for index, suffix in files.items()]
        else:
            links = list(_links_among_dotted(names, sorted(files), {image: keys[image] for image in images}))
        for image, suffix, index in links:
            members[suffix.lower()][image] = index
            unowned.pop(index, None)
    return dict(members), list(unowned)


def _webdataset_samples(names: Sequence[str], indices: list[int]) -> Iterator[dict[str, int]]:
    """From suffix to file. webdataset joins only neighbours, so the files of a key are first brought together."""
    by_name = {names[index]: index for index in indices}
    ordered = sorted(sorted(by_name), key=lambda name: name.count("/"))
    files = ({"fname": name, "data": by_name[name], "__url__": None} for name in ordered)
    library = webdataset()
    for sample in library.tariterators.group_by_keys(files, lcase=False, handler=library.ignore_and_continue):
        del sample["__key__"], sample["__url__"]
        yield sample


def _links_among_dotted(
    names: Sequence[str], files: Iterable[int], keys: dict[int, str]
) -> Iterator[tuple[int, str, int]]:
    """A file goes with the images whose name it continues, or else with those whose key it does."""
    by_stem, by_key = defaultdict(list), defaultdict(list)
    for image, key in keys.items():
        by_stem[names[image].rpartition(".")[0]].append(image)
        for shorter in {webdataset().tariterators.base_plus_ext(names[image])[0], key}:
            by_key[shorter].append(image)
    for index in files:
        name = names[index]
        start, dot = name.rfind("/") + 1, len(name)
        while (dot := name.rfind(".", start, dot)) >= 0:
            owners, suffix = by_stem.get(name[:dot]) or by_key.get(name[:dot], []), name[dot + 1 :]
            if len(owners) == 1 or (owners and "." not in suffix):
                yield from ((image, suffix, index) for image in owners)
                break
