"""The splits that the names of folders and shards, or the cells of a column, stand for, and what `--split` chooses.

A place is the path of a folder or a shard below the source, such as `cat/train` or `imagenet-val-0003`.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import PurePosixPath

from distgan.core.errors import UserError
from distgan.data.sources.items import some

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
_TITLE = re.compile(r"(data[ _-]?)?(splits?|(sub)?set|partition|usage|phase|fold|mode)", re.IGNORECASE)


class SeveralSplits(UserError):
    """No split was chosen."""


def split_of(name: str) -> str | None:
    """The split that the whole name stands for: `val` for Validation or val2017, but none for test_tube."""
    split, subject = _subject(name)
    return None if subject else split


def splits_named(text: str) -> set[str]:
    return {str(match.lastgroup) for match in _SPLIT.finditer(text)}


def split_choices(names: Iterable[str]) -> list[str]:
    """Values for `--split`, the training set first."""
    return sorted({split for name in names if (split := _parse(name)[0])}, key=lambda split: (split != "train", split))


def rival_splits(places: Collection[str], pooled: Collection[str], numbered: bool = False) -> tuple[list[str], bool]:
    """Any names at one depth that stand for different splits, and whether they may as well be classes.

    `pooled` has the splits that the user asked for together. `numbered` shards are never classes.
    """
    levels: dict[int, set[str]] = defaultdict(set)
    for place in places:
        # The empty name stands for the images in the place itself, as in `cat` beside `cat/val`.
        for depth, name in enumerate(f"{place}/".lstrip("/").split("/")):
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
            return sorted(marked), False
        if held_out := twins or [name for name in names if split_of(name) and name.lower() not in _ALSO_CLASSES]:
            return sorted(held_out), True
    # A `train` with several folders in it is less likely a vehicle, whatever lies beside it.
    below = _names_below(() if numbered or pooled else places)
    top = min((parent for parent, names in below.items() if len(names) > 1), key=len, default=())
    return sorted(name for name in below[top] if split_of(name) and len(below[(*top, name)]) > 1), True


def choose(places: Iterable[str], split: str | None) -> tuple[dict[str, str], str]:
    """The places that `--split` keeps, each without the names that chose it, and the steps that fit none.

    `train+val/images` has two steps: it takes train and val, and then the images in them.
    """
    kept, unused = {place: place for place in places}, []
    for step in PurePosixPath((split or "").lstrip("/")).parts:
        if renamed := _step_into(set(kept.values()), [step]) or _step_into(set(kept.values()), step.split("+")):
            kept = {place: renamed[now] for place, now in kept.items() if now in renamed}
        else:
            unused.append(step)
    return kept, "/".join(unused)


def annotation_folders(places: Collection[str]) -> set[str]:
    """The places in a folder like `masks` beside `images`, or `train_masks` beside `train`."""
    doomed: set[tuple[str, ...]] = set()
    for parent, names in _names_below(places).items():
        if annotations := [name for name in names if re.fullmatch(ANNOTATION, _meaning(name)[1])]:
            meanings = set(map(_meaning, names))
            doomed.update((*parent, name) for name in annotations if (_meaning(name)[0], "") in meanings)
    return {place for place in places if doomed and not doomed.isdisjoint(_lineage(place))}


def split_column(
    titles: Collection[str], read: Callable[[str], list[str]], labels: Collection[str], row: Iterable[object] = ()
) -> tuple[str, list[str]] | None:
    """Its title and values. It is known by the title or by one `row`, and is not among the user's `labels`."""
    likely = [title for title in titles if _TITLE.fullmatch(title)]
    likely += [title for title, cell in zip(titles, row, strict=False) if isinstance(cell, str) and split_of(cell)]
    columns = ((title, read(title)) for title in likely if title.casefold() not in map(str.casefold, labels))
    return next((column for column in columns if _holds_splits(*column)), None)


def _holds_splits(title: str, values: Iterable[str]) -> bool:
    """A `mode` of bus, car or train is a class."""
    distinct = set(values)
    if not _TITLE.fullmatch(title):
        return len(distinct) > 1 and all(map(split_of, distinct))
    named = [bool(splits_named(value)) for value in distinct]
    return any(named) if "split" in title.lower() else 2 * sum(named) > len(named)


def choose_splits(splits: Collection[str], wanted: str | None, where: str) -> list[str]:
    """`val` also stands for `validation`, and `train+val` for both."""
    if wanted is None and len(splits) == 1:
        return list(splits)
    chosen = []
    for part in [wanted] if wanted is None or wanted in splits else wanted.split("+"):
        fitting = [name for name in splits if part and name.casefold() == part.casefold()]
        fitting = fitting or [name for name in splits if part and split_of(name) == part.casefold()]
        fitting = fitting or [name for name in splits if part and split_of(part) == name.casefold()]
        if len(fitting) != 1:
            has = some(sorted(splits), 20)
            raise UserError(f"{where} has the splits {has}. Choose one with --split, or join several with +.")
        chosen += fitting
    return list(dict.fromkeys(chosen))


def rows_of_split(values: Sequence[str], wanted: str | None, where: str) -> tuple[list[int], str, list[str]]:
    """The rows, the name of their split, and what is left out."""
    counts = Counter(values)
    chosen = choose_splits(counts, wanted, where)
    others = [f"{name or 'none'} ({count:,} rows)" for name, count in counts.items() if name not in chosen]
    return [row for row, value in enumerate(values) if value in chosen], "+".join(chosen), other_splits(others)


def other_splits(names: Sequence[str]) -> list[str]:
    return [f"the other splits: {some(names)}"] if names else []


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
    chosen: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for one in wanted:
        if not (found := {parent: fits for parent, names in below.items() if (fits := _fitting(names, one))}):
            return {}
        for parent, names in found.items():
            if not any(parent[:depth] in found for depth in range(len(parent))):  # as the vehicle in test/train
                chosen[parent] |= names
    remains = {(*at, name): rest for at, names in chosen.items() for name, rest in _what_tells_apart(names).items()}
    renamed = {}
    for place in places:
        if head := next(filter(remains.__contains__, _lineage(place)), None):
            renamed[place] = "/".join(filter(None, (*head[:-1], remains[head], *place.split("/")[len(head) :])))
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
