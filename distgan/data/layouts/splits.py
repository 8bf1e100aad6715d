"""The splits that the names of folders and shards stand for, and what `--split` chooses among them.

A place is the path of a folder or a shard below the source, such as `cat/train` or `imagenet-val-0003`.
"""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from distgan.core.errors import UserError

ANNOTATION = "masks?|seg(?:mentation)?s?|labels?|annotations?|depths?|superpixels|gt|ground_?truth"
_SPELLINGS = {
    "train": "train(?:ing)?|trn|(?<=images)tr|训练集?",
    "val": "val(?:id(?:ation|ate)?)?|dev|验证集?",
    "test": "test(?:ing)?|tst|(?<=images)ts|测试集?",
    "trainval": "trainval",
    "eval": "eval(?:uation)?",
    "holdout": "hold[ _-]?out|held[ _-]?out",
    "unlabeled": "unlabell?ed",
    "extra": "extra",
    "query": "query",
}
_FILLER = "sets?|split|data(?:set)?|images?|imgs?|photos|jpe?g|png"
# A word ends where the letters do, or where a capital starts the next: trainA and cars_train, but not trainer.
_START, _END = "(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))", "(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_WORDS = "|".join(f"(?P<{split}>{spelling})" for split, spelling in _SPELLINGS.items())
_SPLIT = re.compile(f"{_START}(?i:(?:{_WORDS})(?:{_FILLER})?)(?:{_END}|(?=(?i:[abxy]){_END}))")  # and traina
_NO_MEANING = re.compile(rf"{_START}(?i:{_FILLER}){_END}|[\W_]")
_ALSO_CLASSES = ("train", "training", "valid", "dev", "unlabeled", "unlabelled", "extra", "query")


class SeveralSplits(UserError):
    """No split was chosen."""


def split_of(name: str) -> str | None:
    """The split that the whole name stands for: `val` for Validation or val2017, but none for test_tube."""
    split, subject = _subject(name)
    return None if subject else split


def splits_named(text: str) -> set[str]:
    return {str(match.lastgroup) for match in _SPLIT.finditer(text)}


@dataclass(frozen=True)
class Rivals:
    """Names at one depth that stand for different splits."""

    names: list[str]
    certain: bool
    """Otherwise they lie among so many other names that they may be classes."""

    @property
    def choices(self) -> list[str]:
        """Values for `--split`, the training set first."""
        splits = {split for name in self.names if (split := _parse(name)[0])}
        return sorted(splits, key=lambda split: (split != "train", split))


def rival_splits(places: Collection[str], pooled: Collection[str] = (), numbered: bool = False) -> Rivals | None:
    """`pooled` has the splits that the user asked for together. `numbered` shards are never classes."""
    levels: dict[int, set[str]] = defaultdict(set)
    for place in places:
        # The empty name stands for the images in the place itself, as in `cat` beside `cat/val`.
        for depth, name in enumerate(posixpath.join(place, "").split("/")):
            levels[depth].add(name)
    for _, names in sorted(levels.items()):
        parsed = {name: _subject(name) for name in names}
        splits = {split for split, _ in parsed.values()}
        if len(splits) < 2 or splits <= {None, "train"} or splits <= {None, *pooled}:
            continue
        by_subject = defaultdict(set)
        for split, subject in parsed.values():
            by_subject[subject].add(split)
        # train_a has its twin in test_a, while bullet_train and test_tube have none.
        twins = [name for name, (split, subject) in parsed.items() if split and len(by_subject[subject] - {None}) > 1]
        marked = [name for name, (split, _) in parsed.items() if split]
        if numbered or 2 * len(twins) >= len(names - {""}) or (len(marked) == len(names) and any(map(split_of, names))):
            return Rivals(sorted(marked), certain=True)
        if held_out := twins or [name for name in names if split_of(name) and name.lower() not in _ALSO_CLASSES]:
            return Rivals(sorted(held_out), certain=False)
    return None if numbered else _split_above_classes(places, pooled)


def _split_above_classes(places: Collection[str], pooled: Collection[str]) -> Rivals | None:
    """A `train` with several folders in it is less likely a vehicle, whatever lies beside it."""
    below = _names_below(places)
    top = min((parent for parent, names in below.items() if len(names) > 1), key=len, default=())
    names = [name for name in below.get(top, ()) if split_of(name) and len(below.get((*top, name), ())) > 1]
    return Rivals(sorted(names), certain=False) if names and not pooled else None


def choose(places: Iterable[str], steps: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The places that `--split` keeps, each without the names that chose it, and the steps that fit none."""
    kept, unused = {place: place for place in places}, []
    for step in steps:
        if renamed := _step_into(set(kept.values()), [step]) or _step_into(set(kept.values()), step.split("+")):
            kept = {place: renamed[now] for place, now in kept.items() if now in renamed}
        else:
            unused.append(step)
    return kept, unused


def steps_of(split: str | None) -> list[str]:
    """`train+val/images` takes train and val, and then the images in them."""
    return [step for step in (split or "").split("/") if step not in ("", ".")]


def annotation_folders(places: Collection[str]) -> set[str]:
    """The places in a folder like `masks` beside `images`, or `train_masks` beside `train`."""
    doomed: set[tuple[str, ...]] = set()
    for parent, names in _names_below(places).items():
        if annotations := [name for name in names if re.fullmatch(ANNOTATION, _meaning(name)[1])]:
            meanings = set(map(_meaning, names))
            doomed.update((*parent, name) for name in annotations if (_meaning(name)[0], "") in meanings)
    return {place for place in places if doomed and not doomed.isdisjoint(_lineage(place))}


def _lineage(place: str) -> list[tuple[str, ...]]:
    parts = tuple(place.split("/"))
    return [parts[: depth + 1] for depth in range(len(parts))]


def _names_below(places: Iterable[str]) -> dict[tuple[str, ...], set[str]]:
    below = defaultdict(set)
    for place in filter(None, places):
        for *parent, name in _lineage(place):
            below[tuple(parent)].add(name)
    return below


def _step_into(places: set[str], wanted: list[str]) -> dict[str, str]:
    """Empty unless each wanted name is found."""
    below = _names_below(places)
    found = [{parent: fits for parent, names in below.items() if (fits := _fitting(names, one))} for one in wanted]
    if not all(found):
        return {}
    chosen: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parents in found:
        for parent, names in parents.items():
            if not any(parent[:depth] in parents for depth in range(len(parent))):  # as the vehicle in test/train
                chosen[parent] |= names
    remains = {parent: _what_tells_apart(names) for parent, names in chosen.items()}
    renamed = {}
    for place in places:
        parts = tuple(place.split("/"))
        for depth, name in enumerate(parts):
            if name in remains.get(parts[:depth], ()):
                renamed[place] = "/".join(
                    filter(None, (*parts[:depth], remains[parts[:depth]][name], *parts[depth + 1 :]))
                )
                break
    return renamed


def _fitting(names: set[str], wanted: str) -> set[str]:
    if wanted in names:
        return {wanted}
    split, rest = _parse(wanted)
    fits = {name for name in names if _parse(name)[0] == split} if split and not rest else set()
    return set(filter(split_of, fits)) or fits  # beside `validation`, `validation_masks` is not meant


def _what_tells_apart(names: set[str]) -> dict[str, str]:
    """Of cat_train and dog_train there remain cat and dog. Of train and val there remains nothing."""
    rests = {name: _parse(name)[1] for name in names}
    if len({_meaning(name)[1] for name in names}) == 1:
        return dict.fromkeys(names, "")
    return {name: rest if any(map(str.isalpha, rest)) else name for name, rest in rests.items()}


@functools.lru_cache(4096)
def _parse(name: str) -> tuple[str | None, str]:
    """The split that a name mentions, and the rest of the name."""
    matches = list(_SPLIT.finditer(name))
    if not matches:
        return None, name
    last = matches[-1]  # bullet_train_test is of the test set
    return last.lastgroup, (name[: last.start()].rstrip(" ._-") + name[last.end() :]).strip(" ._-")


def _meaning(name: str) -> tuple[str | None, str]:
    """As `_parse`, with the rest in one spelling, and without words such as "images"."""
    split, rest = _parse(name)
    return split, _NO_MEANING.sub("", rest).lower()


def _subject(name: str) -> tuple[str | None, str]:
    """As `_meaning`, without years and counters."""
    split, rest = _meaning(name)
    return split, re.sub(r"\d", "", rest)
