"""What the names of several tar files say: their split, and whether they are numbered pieces or classes."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from distgan.data.layouts.splits import SeveralSplits, choose, rival_splits, split_choices, splits_named
from distgan.data.remote.locations import shown
from distgan.data.sources.items import some

_SUFFIX = re.compile(r"\.t[a-z0-9]{2,3}(\.\w{2,3})?$", re.IGNORECASE)
_COUNTER = re.compile(r"(.*[-_. ])?(shard|part|chunk|batch|data|train)?\d+", re.IGNORECASE)
_NUMBERED_CLASS = re.compile(r"n\d{8}|class\d+", re.IGNORECASE)


@dataclass(frozen=True)
class TarFiles:
    """The tar files to read."""

    urls: Sequence[str]
    prefixes: Sequence[str]
    """For each, a unique name with a slash, which stands before the names of its members. Empty for a lone file."""
    titles: Sequence[str]
    """For each, its name without the split: the class, if the files are classes."""
    numbered: bool
    split: str | None
    """What remains of `--split`, for the folders inside."""
    left_out: Sequence[str] = ()


def pick_tars(urls: Sequence[str], path: str, split: str | None, are_classes: bool) -> TarFiles:
    """`urls` are what `path` stands for. A brace pattern that spells splits out, as {train,val} does, pools them."""
    where, names = shown(path), [_SUFFIX.sub("", shown(url)) for url in urls]
    if len(urls) == 1 and os.path.basename(shown(urls[0])) == os.path.basename(where):
        return TarFiles(urls, [""], [""], are_numbered(urls), split)
    shared = os.path.join(os.path.abspath(path), "") if os.path.isdir(path) else os.path.commonprefix(names)  # noqa: RUF071
    root = shared.rfind("/") + 1
    places = [name[root:] for name in names]
    titles, remaining = choose(places, split)
    kept = [number for number, place in enumerate(places) if place in titles]
    unique = len(set(places)) == len(places)
    numbered = not unique or are_numbered([urls[number] for number in kept])
    pooled = splits_named(" ".join([split or "", *re.findall(r"\{.*?\}", where)]))
    rivals, doubtful = rival_splits(titles.values(), pooled, numbered)
    if rivals and not (doubtful and are_classes):
        best = split_choices(rivals)[0]
        example = next(shown(urls[number]) for number in kept if best in splits_named(titles[places[number]]))
        pattern = example[:root] + re.sub(r"\d+(?=[^/]*$)", "*", example[root:])
        kinds = list({re.sub(r"\d", "", name): name for name in reversed(rivals)}.values())[::-1]
        raise SeveralSplits(
            f"{where} has shards of different splits ({some(kinds)}), which are never pooled unasked. Name the shards "
            f"of one, as in '{pattern}', or add `--split {best}` to `distgan pack` or `distgan eval`."
        )
    others = [os.path.basename(shown(url)) for url, place in zip(urls, places, strict=True) if place not in titles]
    return TarFiles(
        [urls[number] for number in kept],
        [places[number] + ("/" if unique else f"#{number}/") for number in kept],
        [titles[places[number]] for number in kept],
        numbered,
        remaining,
        [f"{len(others):,} tar file(s) outside the split: {some(others, 3)}."] if others else [],
    )


def are_numbered(urls: Sequence[str]) -> bool:
    """Whether most differ only by a counter. ImageNet's n01440764 does too, but is a class."""
    names = [_SUFFIX.sub("", os.path.basename(shown(url))) for url in urls]
    if len(names) == 1:
        return re.search(r"(^|\D)0\d*$", names[0]) is not None and not _NUMBERED_CLASS.fullmatch(names[0])
    shapes = Counter(re.sub(r"\d+", "0", name) for name in names)
    counted = [name for name in names if _COUNTER.fullmatch(name) or shapes[re.sub(r"\d+", "0", name)] > 1]
    return 2 * sum(not _NUMBERED_CLASS.fullmatch(name) for name in counted) >= len(names)
