"""Whether the folders of a set are its classes."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

from distgan.data.layouts.splits import split_of

CHUNKS = "chunks of one set"
COMPANIONS = "images and what goes with them"
_THE_IMAGES = ("images", "imgs", "img", "jpegimages")
WRAPPERS = (*_THE_IMAGES, "photos", "data", "all")
"""As the only folder of a set, these are no class."""
_PART = re.compile(r"(.*[-_. ])?(part|chunk|shard|batch|fold|subset|images|imgs)[-_ ]?\d+", re.IGNORECASE)
_OF_A_CAMERA = re.compile(r"[1-9]\d\d[A-Z_][A-Z\d_]{4}")  # as 100APPLE
_SERIAL = re.compile(r"[0-9a-f]+")
_ONE_NUMBER = re.compile(r"\D*(\d{1,18})\D*")
_WIDTH_OF_CHUNKS = 5


def other_meaning(paths: Sequence[str]) -> str | None:
    """What the top folders of these images look like, if not like classes."""
    inner: dict[str, set[str]] = defaultdict(set)
    for folder in {path.rpartition("/")[0] for path in paths} - {""}:
        top, _, below = folder.partition("/")
        inner[top].add(below.partition("/")[0])
    if not inner:
        return None
    first = next(iter(inner.values()))
    if len(inner) > 1 and len(first - {""}) > 1 and all(below == first for below in inner.values()):
        return "sets with the same classes inside"
    if any(top.lower() in _THE_IMAGES for top in inner):
        return COMPANIONS
    if all(len(top) == 1 and name[:1] == top and name[1:3].isalpha() for top in inner for name in inner[top]):
        return "the first letters of the classes"
    are_parts = all(_PART.fullmatch(top) or _OF_A_CAMERA.fullmatch(top) or split_of(top) for top in inner)
    return CHUNKS if are_parts or _follow_from_file_names(paths) else None


def _follow_from_file_names(paths: Sequence[str]) -> bool:
    """As with 00001/000010002.jpg, 01000/01002.png and ab/ab3f09.jpg, which only keep folders small."""

    def parts(path: str) -> tuple[str, str]:
        return path.partition("/")[0], path.rpartition("/")[2].rpartition(".")[0]

    nested = [path for path in paths if "/" in path]
    if all(
        len(top) > 1 and stem.startswith(top) and _SERIAL.fullmatch(stem) and len(stem) > len(top) + 2
        for top, stem in map(parts, nested)
    ):
        return True
    numbers = defaultdict(list)
    for top, stem in map(parts, nested):
        if not (top.isdecimal() and len(top) >= _WIDTH_OF_CHUNKS and (number := _ONE_NUMBER.fullmatch(stem))):
            return False
        numbers[top].append(int(number[1]))
    tops = sorted(numbers)
    return tops[0][0] == "0" and all(max(numbers[a]) < min(numbers[b]) for a, b in itertools.pairwise(tops))
