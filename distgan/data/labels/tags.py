"""Columns whose cells may each list several labels."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from distgan.core.errors import UserError
from distgan.data.labels.cells import clean, is_blank, is_list, text_of

_SEPARATORS = "|;；\n,，、"
_SEPARATORS_IN_NAMES = "/+ "
_PLURAL_TITLE = re.compile(r"(tags?|labels|classes|categories|attributes|genres|keywords|ids)$", re.IGNORECASE)
_LIST = re.compile(r"\[.*\]|\{.*\}|\(['\"\d].*\)|\(\)", re.DOTALL)  # as Python, NumPy and SQL print them
_LISTING = re.compile(r"[|;；]|^[\[{]|^\('|\w[,，、]\w|^\d+(,? \d+)+$")
_NO_TAGS = frozenset({"no", "non", "not", "very"})
_MOST_TAGS = 32  # of a longer text, trying to leave out each word would take too long
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_BOX = re.compile(r"(?<!\S)(?=\S*[^\W\d])(\S++)(?: +-?\d+(?:\.\d+)?){4,5}(?: +|$)")


def is_tag_column(title: str) -> bool:
    return _PLURAL_TITLE.search(title) is not None


def split_tags(cells: Sequence[Any], title: str, where: str) -> list[list[str]]:
    """The labels in each cell. One separator serves the whole column, so `sea lion|seal` has two."""
    texts = {text_of(cell) for cell in cells if not is_list(cell) and not is_blank(cell)}
    separator = _separator(texts, title, where)
    tags = {text: _split(text, separator) for text in texts}
    known = {tag for found in tags.values() for tag in found}
    tags = {text: [part for tag in found for part in _known_parts(tag, known)] for text, found in tags.items()}
    return [
        [clean(text_of(tag)) for tag in cell if not is_blank(tag)] if is_list(cell) else tags.get(text_of(cell), [])
        for cell in cells
    ]


def listing_in(texts: Collection[str], title: str) -> str | None:
    """One of a column's values that may be several labels. `cat|dog` may; `tench, Tinca tinca` and `red fox` not."""
    words = {text: frozenset(re.split(r"\s*[,/+]\s*|\s+", text)) for text in sorted(texts)}
    several = {text: parts for text, parts in words.items() if len(parts) > 1}
    for text, parts in words.items():
        if _LISTING.search(text) or (text in several and all(p in words for p in parts)):
            return text
    uses = Counter(word for parts in words.values() for word in parts)
    sharing = [text for text, parts in several.items() if any(uses[word] > 1 for word in parts)]
    if sharing and is_tag_column(title):
        return sharing[0]
    if len(sharing) < len(several):
        return None
    # Tags come and go one by one, as in `clear primary` and `clear primary water`. The words of a name do not.
    # Nor does a name's last word open another name.
    combinations, lasts = set(several.values()), {text.rpartition(" ")[2] for text in several}
    for text, parts in several.items():
        tags = (part for part in parts if part.lower() not in _NO_TAGS and len(parts) <= _MOST_TAGS)
        comes_and_goes = any(parts - {tag} in combinations for tag in tags)
        if comes_and_goes or (" " in text and text.partition(" ")[0] in lasts):
            return text
    return None


def listing_among_numbers(cells: Sequence[Any], likely: bool) -> str | None:
    """A value such as `1,2`, if every value could be a list of label numbers and something says that they are."""
    texts = {cell.strip() for cell in cells if isinstance(cell, str)} - {""}
    lists = {text: text.split(",") for text in sorted(texts)}
    pairs = {text: parts for text, parts in lists.items() if len(parts) > 1}
    plain = all(re.fullmatch(r"0|[1-9]\d*", part) for parts in lists.values() for part in parts)
    if not pairs or not plain or (not likely and any(first == second for first, second in pairs.values())):
        return None
    firsts, seconds = {parts[0] for parts in lists.values()}, {parts[1] for parts in pairs.values()}
    return next(iter(pairs)) if likely or 2 * len(seconds & firsts) > len(seconds) else None


def classes_of_boxes(cells: Sequence[Any]) -> Sequence[Any]:
    """ImageNet's solution files give `CLASS X1 Y1 X2 Y2` for each object. Other columns stay as they are."""
    found = []
    for cell in cells:
        if not isinstance(cell, str) or (cell and (not _BOX.match(cell) or _BOX.sub("", cell))):
            return cells
        found.append(list(dict.fromkeys(_BOX.findall(cell))))
    return found if any(len(names) > 1 for names in found) else ["".join(names) for names in found]


def _separator(texts: Collection[str], title: str, where: str) -> str | None:
    """A space or a slash separates only if the parts recur: `sea lion` and `red fox` are two labels, not four."""
    texts = sorted(text for text in texts if not _LIST.fullmatch(text))
    for mark in (mark for mark in _SEPARATORS + _SEPARATORS_IN_NAMES if any(mark in text for text in texts)):
        if mark in _SEPARATORS:
            return mark
        parts = Counter(part for text in texts for part in set(_split(text, mark)))
        shared = {part for part, times in parts.items() if times > 1}
        # `polar bear` beside `brown bear` looks just like `haze primary` beside `clear primary`.
        if 0 < 2 * len(shared) < len(parts) and shared.isdisjoint(texts) and not listing_in(texts, title):
            example = next(text for text in texts if not shared.isdisjoint(_split(text, mark)))
            apart, whole = "|".join(_split(example, mark)), f"{example}|"
            raise UserError(
                f"{where} has values such as {example!r}, which may be one label or several. Write {apart!r} for "
                f"several, or {whole!r} in any one row to keep all whole."
            )
        if shared or "".join(parts).isdecimal():
            return mark
    return None


def _split(text: str, separator: str | None) -> list[str]:
    text = text if separator == "\n" else clean(text)
    if _LIST.fullmatch(text):
        quoted = [single or double for single, double in _QUOTED.findall(text)]
        parts = quoted or text[1:-1].split("," if "," in text else None)
    else:
        parts = text.split(separator) if separator else [text]
    return [part for part in map(clean, parts) if part]


def _known_parts(tag: str, known: Collection[str]) -> list[str]:
    """Someone who types `cat;dog` in one row may type `cat, dog` in the next."""
    parts = re.split(rf"\s*[{_SEPARATORS}]\s*", tag)
    return parts if all(part in known for part in parts) else [tag]
