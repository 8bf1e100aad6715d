"""Label tables: CSV as spreadsheets save it, JSON lines, and StyleGAN's dataset.json."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from posixpath import dirname
from typing import Any

from distgan.core.errors import UserError
from distgan.data.labels.cells import clean, is_class_column, json_reader, number_in
from distgan.data.labels.columns import LabelChoice, Labels, pick_columns
from distgan.data.labels.joining import PROBE_ROWS, Column, Finder, Join, Row, title_rank
from distgan.data.labels.values import interpret
from distgan.data.layouts.splits import rows_of_split, split_column, split_of
from distgan.data.sources.items import is_image, some, suffix_of
from distgan.data.text import decode_text

_STYLEGAN = "\0file"
_JSON_SUFFIXES = ("json", "jsonl", "ndjson")
_ROW_NUMBER_TITLE = re.compile(r"Unnamed: \d+|index|idx|id|row|no\.?|#", re.IGNORECASE)


def read_labels(
    data: bytes,
    where: str,
    names: Sequence[str],
    choice: LabelChoice,
    skip_unmatched: bool = False,
    folder: Path | None = None,
    others: Sequence[str] = (),
    split: str | None = None,
    numbered: bool = False,
) -> tuple[Sequence[int], Labels]:
    """Which of the images `names` the table has a row for, and their labels.

    The images lie in `folder`, and `others` are those of the source's other splits. `split` is to be found in a
    column of the table. With `numbered`, the names are only the images' positions in an array.
    """
    if suffix_of(where) in ("npy", "npz"):
        raise UserError(f"{where} has no file names to join on. Give a table with a column of them, as CSV.")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise UserError(f"{where} is not a text file. Save the table as CSV in UTF-8.")
    text, join = decode_text(data, where, choice.encoding), Join(names, where, folder or Path("/"), others)
    if suffix_of(where) in _JSON_SUFFIXES:
        (header, rows), delimiter = _json_sheet(text, where, choice), ","
        if not rows:
            return range(len(names)), interpret({}, names, choice, where)
    else:
        text = _with_positions(text, len(names), where) if numbered and not re.search(r"[,;\t]", text) else text
        header, rows, delimiter = _csv_sheet(text, join.finder, where)
    taken = join.name_columns(header, rows, choice.columns, numbered)
    join.match(rows, taken[0])
    unlisted = [names[image] for image in sorted(set(range(len(names))).difference(row.image for row in rows))]
    left_out: list[str] = []
    example = rows[0].cells if len(header) > 2 else ()
    if column := split_column(header, partial(_texts, header, rows), choice.columns, example):
        taken.append(header.index(column[0]))
        chosen, split, left_out = rows_of_split(column[1], split or _implied_split(join, rows, taken[-1]), where)
        rows = [rows[at] for at in chosen]
    elif split:
        raise UserError(f"Neither a folder nor a `split` column of {where} is called {split!r}. Check --split.")
    left_out += _account_for(join, rows, taken[0], unlisted, skip_unmatched)
    firsts = {row.image: row for row in reversed(rows) if row.image is not None}
    kept = sorted(firsts)
    body = [firsts[image] for image in kept]
    picked = _label_columns(header, body, taken, choice, where)
    for row in rows if len(rows) > len(kept) else ():
        if row.image is not None and any(row.cell(at) != firsts[row.image].cell(at) for at in picked.values()):
            raise UserError(f"{where}, row {row.line}: {names[row.image]} has another row with other values. Keep one.")
    columns = {title: [row.cell(at) for row in body] for title, at in picked.items()}
    cited, has_indices = [names[image] for image in kept], header[0] == _STYLEGAN
    labels = interpret(columns, cited, choice, where, has_indices, decimal_commas=delimiter not in ",|")
    return kept, replace(labels, split=split or None, left_out=tuple(left_out))


def _texts(header: list[str], rows: list[Row], title: str) -> list[str]:
    at = header.index(title)
    return [str(row.cell(at)) for row in rows]


def _implied_split(join: Join, rows: list[Row], column: int) -> str | None:
    """Where the column only repeats the folders, choosing is up to them."""
    if split_of(join.folder.name):
        return join.folder.name
    pairs = {(str(row.cell(column)), dirname(join.names[row.image])) for row in rows if row.image is not None}
    matched = sorted({cell for cell, _ in pairs})
    repeats = all(split_of(cell) and split_of(cell) in map(split_of, folder.split("/")) for cell, folder in pairs)
    return ("+".join(matched) or None) if repeats or len(matched) == 1 else None


def _account_for(join: Join, rows: list[Row], key: int, unlisted: list[str], skip_unmatched: bool) -> list[str]:
    """Sentences on the images and rows that are left out."""
    where, lone = join.where, {row.line: str(row.cell(key)) for row in rows if row.image is None}
    elsewhere = {line: name for line, name in lone.items() if not unlisted and join.is_of_another_split(name)}
    orphans = [f"{name!r} (row {line})" for line, name in lone.items() if line not in elsewhere]
    problems = [f"has no row for {some(unlisted, 10)}"] if unlisted else []
    problems += [f"has rows with no image: {some(orphans, 10)}"] if orphans else []
    if len(lone) == len(rows):
        raise UserError(f"{where} {', and '.join(problems)}. Give the table of these images, or mend its names.")
    if problems and not skip_unmatched:
        raise UserError(f"{where} {', and '.join(problems)}. Mend it, or leave these out with `pack --skip-unmatched`.")
    kinds = (
        (unlisted, f"image(s) with no row in {where}"),
        (orphans, f"row(s) of {where} with no image"),
        (list(elsewhere.values()), f"row(s) of {where} for other splits"),
    )
    return [f"{len(names):,} {what}: {some(names)}" for names, what in kinds if names]


def _label_columns(
    header: list[str], rows: list[Row], taken: list[int], choice: LabelChoice, where: str
) -> dict[str, int]:
    """From title to column."""
    usable = [at for at in range(len(header)) if at not in taken and any(row.cell(at) != "" for row in rows)]
    # Pandas writes its row numbers as a first column without a name.
    usable = [at for at in usable if header[at] or at > taken[0]]
    if not choice.columns:
        counters = [at for at in usable if _counts_rows(header[at], [row.cell(at) for row in rows], at)]
        usable = [at for at in usable if at not in counters] or usable
    titles = [header[at] or f"column_{at + 1}" for at in usable]
    if repeated := [title for title, times in Counter(titles).items() if times > 1]:
        raise UserError(f"{where} has several columns named {repeated[0]!r}. Give each its own name.")
    if not titles and choice.kind != "none":
        raise UserError(f"{where} names images but has no labels. Add a column, or pack without the table.")
    columns = dict(zip(titles, usable, strict=True))
    return {title: columns[title] for title in pick_columns(titles, choice, where)}


def _counts_rows(title: str, cells: list[Any], at: int) -> bool:
    if is_class_column(title) or not all(isinstance(cell, str | int) and str(cell).isdecimal() for cell in cells):
        return False
    if len(distinct := set(map(str, cells))) < len(cells):
        return False
    return bool(_ROW_NUMBER_TITLE.fullmatch(title)) or (at == 0 and distinct <= set(map(str, range(len(cells) + 1))))


def _with_positions(text: str, count: int, where: str) -> str:
    """A bare list of labels, one a line, as a table."""
    lines = [line.strip() for line in text.strip().splitlines()]
    if all(line.partition(" ")[0].isdecimal() and " " in line for line in lines[1:]):
        return text
    # A title must be told from a label: one line too many would otherwise shift every label by one.
    titled = is_class_column(lines[0]) or (number_in(lines[0]) is None and None not in map(number_in, lines[1:]))
    title, values = (lines[0], lines[1:]) if titled else ("label", lines)
    if len(values) != count:
        raise UserError(f"{where} has {len(values):,} labels for {count:,} images. Give each image one line.")
    return "\n".join([f"image,{title}", *(f"{position},{value}" for position, value in enumerate(values))])


def _json_sheet(text: str, where: str, choice: LabelChoice) -> tuple[list[str], list[Row]]:
    decoder, records, at = json_reader(choice.kind == "class"), [], 0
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
                return [_STYLEGAN, "label"], [Row(*entry) for entry in enumerate(pairs, 1)]
        if whole and all(map(is_image, whole)):
            records = [{"file": name} | (it if isinstance(it, dict) else {"label": it}) for name, it in whole.items()]
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    if not records or not all(isinstance(record, dict) for record in records):
        raise UserError(f'{where} must have one object for each image, such as {{"file": "a.jpg", "label": "cat"}}.')
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = [Row(n, [record.get(key, "") for key in header]) for n, record in enumerate(records, 1)]
    return list(map(clean, header)), rows


def _csv_sheet(text: str, finder: Finder, where: str) -> tuple[list[str], list[Row], str]:
    """The header, the rows and the delimiter."""

    def split(delimiter: str, lines: str) -> list[Row]:
        reader = csv.reader(io.StringIO(lines, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            stripped = ([cell.strip() for cell in cells] for cells in reader)
            return [Row(reader.line_num, cells) for cells in stripped if any(cells) and not cells[0].startswith("sep=")]
        except csv.Error as error:
            raise UserError(f"{where}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from None

    def fitness(delimiter: str) -> tuple[int, int, int]:
        rows = split(delimiter, "\n".join(text[:2_000_000].splitlines()[:PROBE_ROWS]))
        divided = [row.cells[:50] for row in rows if len(row.cells) > 1]
        found = [[cell for cell in row if finder.find(cell) is not None] for row in divided]
        return sum(any(map(is_image, cells)) for cells in found), sum(map(bool, found)), len(divided)

    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = max("\t;,| ", key=fitness)
    rows = split(delimiter, text)
    if len(rows) < 2 and not any(is_image(cell) for row in rows for cell in row.cells):
        raise UserError(f"{where} has no rows. Give it one for each image, such as `a.jpg,cat`.")
    return *_header_and_body(rows, finder, where, delimiter), delimiter


def _header_and_body(rows: list[Row], finder: Finder, where: str, delimiter: str) -> tuple[list[str], list[Row]]:
    def is_name(cell: str) -> bool:
        return is_image(cell) or finder.find(cell) is not None

    def is_note(row: Row) -> bool:
        """A comment or a footer: one cell that names no image."""
        return len(filled := list(filter(None, row.cells))) == 1 and not is_name(filled[0])

    widest = max(len(row.cells) for row in rows[:PROBE_ROWS])
    key = max((Column(at, "", rows, finder) for at in range(widest)), key=lambda column: column.rank).at
    # A lone cell is a title, even one that reads like a name: CelebA's list opens with the count of its images.
    cells = (row.cell(key) if _width(row) > 1 or is_image(row.cell(0)) else "" for row in rows)
    first = next((at for at, cell in enumerate(cells) if is_name(cell)), 0)
    # Above the header there may be titles, which fill one cell.
    top = next((at for at in range(first) if rows[at].cell(key + 1) or (key and rows[at].cell(key))), None)
    body = rows[first:]
    widths = set(map(_width, body))
    width = max(widths)
    if top is None:
        if delimiter == " " and key == 0 and len(widths) > 1:  # as in `01 Boeing 737`
            width, body = 2, [Row(row.line, [row.cells[0], " ".join(row.cells[1:])]) for row in body]
        is_text = width == 2 and all(any(map(str.isalpha, row.cell(1 - key))) for row in body)
        return ["label" if is_text else f"column_{n + 1}" for n in range(width)], body
    top = max(range(top, first), key=lambda at: (title_rank(rows[at].cell(key)) > 0, _width(rows[at]), -at))
    header = list(map(clean, rows[top].cells))
    if widths == {_width(Row(0, header)) + 1} and key == 0 and width > 3:
        header = ["file", *header]  # as in CelebA's list of attributes
    if width > len(header):
        line = next(row.line for row in body if _width(row) > len(header))
        raise UserError(f"{where}, line {line} has more cells than the header. Put values with commas in quotes.")
    below = top + 1 + (top + 1 < first and rows[top + 1].cell(key) in ("", "-"))  # a row of units
    return header, [row for row in rows[below:] if row.cells != rows[top].cells and not is_note(row)]


def _width(row: Row) -> int:
    return max((column + 1 for column, cell in enumerate(row.cells) if cell), default=0)
