"""Label tables: CSV as spreadsheets save it, JSON lines, and StyleGAN's dataset.json."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import charset_normalizer
import numpy as np

from distgan.data.cells import clean
from distgan.data.conditions import Choice, Labels, interpret, pick_columns
from distgan.data.items import is_image, some, suffix_of
from distgan.errors import UserError, notify

_PROBE_ROWS = 200
_SEVERAL = -1
_STYLEGAN = "\0file"
_NAME_TITLE = re.compile(r"^(file|image|img|path|name|id|photo|picture)[\w ]{0,8}$", re.IGNORECASE)
Rows = list[tuple[int, list[Any]]]


def read_labels(
    data: bytes, where: str, names: Sequence[str], choice: Choice, skip_unmatched: bool = False
) -> tuple[Sequence[int], Labels]:
    """Which of the images `names` the table has a row for, and their labels."""
    text, finder = _text(data, where), _Finder(names)
    is_json = suffix_of(where) in ("json", "jsonl", "ndjson")
    header, rows = _json_rows(text, where) if is_json else _csv_rows(text, finder, where)
    if is_json and not rows:
        return range(len(names)), interpret({}, names, choice, where)
    key = _name_column(rows, finder, where)
    matched = _match(rows, key, finder, where, skip_unmatched)
    kept = sorted(matched)
    filled = [column for column in range(len(header)) if any(_cell(row, column) != "" for row in matched.values())]
    # Pandas writes its row numbers as a first column without a name.
    usable = [column for column in filled if column != key and (header[column] or column > key)]
    titles = [header[column] or f"column_{column + 1}" for column in usable]
    if repeated := [title for title, times in Counter(titles).items() if times > 1]:
        raise UserError(f"{where} has several columns named {repeated[0]!r}. Give each its own name.")
    if not titles and choice.kind != "none":
        raise UserError(f"{where} names images but has no labels. Add a column, or pack without the table.")
    columns = {
        title: [_cell(matched[image], usable[titles.index(title)]) for image in kept]
        for title in pick_columns(titles, choice, where)
    }
    return kept, interpret(columns, [names[image] for image in kept], choice, where, numbered=header[0] == _STYLEGAN)


class _Finder:
    """Finds an image by its path, by a longer or shorter form of it, or without its suffix."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.exact = {name: index for index, name in enumerate(names)}

    def find(self, cell: object) -> int | None:
        tails = list(_tails(str(cell).replace("\\", "/")))
        for tail in tails:
            if tail in self.exact:
                return self.exact[tail]
        hashes, images = self._loose_forms
        for form in map(hash, map(_loosen, tails)):
            first, end = hashes.searchsorted(form), hashes.searchsorted(form, "right")
            if first < end:
                return int(images[first]) if images[first] == images[end - 1] else _SEVERAL
        return None

    @cached_property
    def _loose_forms(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted hashes, and the image of each. As strings, the forms of ImageNet's names would take a gigabyte."""
        pairs = (
            (hash(_loosen(form)), index)
            for index, name in enumerate(self.names)
            for tail in _tails(name)
            for form in (tail, tail.rpartition(".")[0])
        )
        hashes, images = np.fromiter(pairs, (np.int64, 2)).T
        order = hashes.argsort(kind="stable")
        return hashes[order], images[order]


def _tails(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2] if not path.startswith("/") else path[1:]


def _loosen(name: str) -> str:
    """Spreadsheets drop the leading zeros of a name that looks like a number."""
    name = clean(name)
    return (name.lstrip("0") or "0") if name.isdecimal() else name.casefold()


def _text(data: bytes, where: str) -> str:
    match = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if match is None or data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise UserError(f"{where} is not a text file. Save the table as CSV in UTF-8.")
    return str(match)


def _json_rows(text: str, where: str) -> tuple[list[str], Rows]:
    decoder, records, at = json.JSONDecoder(), [], 0
    try:
        while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
            record, at = decoder.raw_decode(text, at)
            records.append(record)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is neither JSON nor JSON lines: {error}.") from None
    if len(records) == 1 and isinstance(whole := records[0], dict):
        if "labels" in whole and not any(isinstance(value, str) and is_image(value) for value in whole.values()):
            pairs = whole["labels"] or []
            if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                return [_STYLEGAN, "label"], list(enumerate(pairs, 1))
        if whole and all(map(is_image, whole)):
            return ["file", "label"], list(enumerate(map(list, whole.items()), 1))
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    if not records or not all(isinstance(record, dict) for record in records):
        raise UserError(f'{where} must have one object for each image, such as {{"file": "a.jpg", "label": "cat"}}.')
    header = list(dict.fromkeys(key for record in records for key in record))
    return list(map(clean, header)), [
        (n, [record.get(key, "") for key in header]) for n, record in enumerate(records, 1)
    ]


def _csv_rows(text: str, finder: _Finder, where: str) -> tuple[list[str], Rows]:
    def split(delimiter: str, lines: str) -> Rows:
        reader = csv.reader(io.StringIO(lines, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            return [(line, row) for line, row in stripped if any(row) and not row[0].startswith("sep=")]
        except csv.Error as error:
            raise UserError(f"{where}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from None

    def fitness(delimiter: str) -> int:
        rows = split(delimiter, "\n".join(text[:2_000_000].splitlines()[:_PROBE_ROWS]))
        return sum(len(row) > 1 and any(finder.find(cell) is not None for cell in row[:50]) for _, row in rows)

    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = split(max("\t;,| ", key=fitness), text)
    if len(rows) < 2 and not any(is_image(cell) for _, row in rows for cell in row):
        raise UserError(f"{where} has no rows. Give it one for each image, such as `a.jpg,cat`.")
    key = _name_column(rows, finder, where)
    # A lone cell is a title, even one that reads like a name: CelebA's list opens with the count of its images.
    cells = (_cell(row, key) if _width(row) > 1 or is_image(row[0]) else "" for _, row in rows)
    first = next((at for at, cell in enumerate(cells) if is_image(cell) or finder.find(cell) is not None), 0)
    # Above the header there may be titles, which fill one cell.
    top = next((at for at in range(first) if _cell(rows[at][1], key + 1) or (key and _cell(rows[at][1], key))), None)
    body = rows[first:]
    width = max(_width(row) for _, row in body)
    if top is None:
        return ["label" if width == 2 and _is_text(body, 1 - key) else f"column_{n + 1}" for n in range(width)], body
    top = max(
        range(top, first), key=lambda at: (bool(_NAME_TITLE.search(_cell(rows[at][1], key))), _width(rows[at][1]), -at)
    )
    header = [clean(cell) for cell in rows[top][1]]
    if _width(header) == width - 1 and key == 0 and all(_width(row) == width for _, row in body) and width > 3:
        header = ["file", *header]  # as in CelebA's list of attributes
    for line, row in body:
        if _width(row) > len(header):
            raise UserError(f"{where}, line {line} has more cells than the header. Put values with commas in quotes.")
    below = top + 1 + (top + 1 < first and _cell(rows[top + 1][1], key) in ("", "-"))  # a row of units
    return header, [(line, row) for line, row in rows[below:] if row != rows[top][1] and not _is_note(row, finder)]


def _is_text(rows: Rows, column: int) -> bool:
    return all(any(letter.isalpha() for letter in _cell(row, column)) for _, row in rows)


def _is_note(row: list[str], finder: _Finder) -> bool:
    """A comment or a footer: one cell that names no image."""
    filled = [cell for cell in row if cell]
    return len(filled) == 1 and not is_image(filled[0]) and finder.find(filled[0]) is None


def _width(row: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(row) if cell), default=0)


def _cell(row: list[Any], column: int) -> Any:
    return row[column] if column < len(row) else ""


def _name_column(rows: Rows, finder: _Finder, where: str) -> int:
    probe = [row for _, row in rows[:: max(1, len(rows) // _PROBE_ROWS)]]

    def score(column: int) -> tuple[int, int]:
        cells = [cell for row in probe if isinstance(cell := _cell(row, column), str | int)]
        found = {finder.find(cell) for cell in cells} - {None}
        return sum(is_image(str(cell)) for cell in cells) * bool(found), len(found)

    scores = [score(column) for column in range(max(map(len, probe), default=0))]
    if not scores or max(scores) == (0, 0):
        raise UserError(f"No column of {where} names the images, which are called {some(finder.names, 3)}.")
    if scores.count(max(scores)) > 1 and not max(scores)[0]:
        raise UserError(f"Several columns of {where} could name the images. Write the names with their suffixes.")
    return scores.index(max(scores))


def _match(rows: Rows, key: int, finder: _Finder, where: str, skip_unmatched: bool) -> dict[int, list[Any]]:
    matched: dict[int, list[Any]] = {}
    orphans = []
    for line, row in rows:
        name = _cell(row, key)
        image = finder.find(name)
        if image is None:
            orphans.append(f"{name!r} (row {line})")
        elif image == _SEVERAL:
            raise UserError(f"{where}, row {line}: {name!r} fits several images. Give its folder and suffix too.")
        elif _rest(matched.setdefault(image, row), key) != _rest(row, key):
            raise UserError(f"{where}, row {line}: {finder.names[image]} has another row with other values. Keep one.")
    unlisted = [name for index, name in enumerate(finder.names) if index not in matched]
    problems = [f"has no row for {some(unlisted, 10)}"] if unlisted else []
    problems += [f"has rows with no image: {some(orphans, 10)}"] if orphans else []
    if problems and not skip_unmatched:
        raise UserError(f"{where} {', and '.join(problems)}. Mend it, or leave these out with `pack --skip-unmatched`.")
    if problems:
        notify(f"{where} {', and '.join(problems)}. These are left out.")
    return matched


def _rest(row: list[Any], key: int) -> list[Any]:
    return row[:key] + row[key + 1 :]
