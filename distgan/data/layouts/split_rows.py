"""Tables that say in a column which split each row belongs to."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from distgan.core.errors import UserError
from distgan.data.layouts.splits import split_of, splits_named
from distgan.data.sources.items import some

_TITLE = re.compile(r"(data[ _-]?)?(splits?|(sub)?set|partition|usage|phase|fold|mode)", re.IGNORECASE)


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
            raise UserError(
                f"{where} has the splits {some(sorted(splits), 20)}. Choose one with --split, or join several with +."
            )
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
