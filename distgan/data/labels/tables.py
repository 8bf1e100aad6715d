"""Label tables: CSV as spreadsheets save it, JSON lines, and StyleGAN's dataset.json."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from distgan.core.errors import UserError
from distgan.data.labels.cells import clean, is_class_column, json_reader, number_in
from distgan.data.labels.columns import LabelChoice, Labels, interpret, pick_columns
from distgan.data.labels.joining import PROBE_ROWS, Column, Finder, Join, Rows, cell_at, name_columns, title_rank
from distgan.data.labels.text import decode_text
from distgan.data.layouts.split_rows import ChosenRows, holds_splits, rows_of_split, split_titles
from distgan.data.layouts.splits import split_of
from distgan.data.sources.items import is_image, some, suffix_of

_STYLEGAN = "\0file"
_JSON_SUFFIXES = ("json", "jsonl", "ndjson")
_ROW_NUMBER_TITLE = re.compile(r"Unnamed: \d+|index|idx|id|row|no\.?|#", re.IGNORECASE)


class _Sheet(NamedTuple):
    header: list[str]
    rows: Rows
    delimiter: str = ","


def read_labels(
    data: bytes,
    where: str,
    names: Sequence[str],
    choice: LabelChoice,
    skip_unmatched: bool = False,
    *,
    folder: Path | None = None,
    others: Sequence[str] = (),
    split: str | None = None,
    numbered: bool = False,
) -> tuple[Sequence[int], Labels]:
    """Which of the images `names` the table has a row for, and their labels.

    The images lie in `folder`, and `others` are those of the source's other splits. `split` is to be found in a
    column of the table. With `numbered`, the names are only the images' positions in an array.
    """
    text, finder = _text(data, where, choice), Finder(names)
    is_json = suffix_of(where) in _JSON_SUFFIXES
    if numbered and not is_json and not re.search(r"[,;\t]", text):
        text = _with_positions(text, len(names), where)
    header, rows, delimiter = _json_sheet(text, where, choice) if is_json else _csv_sheet(text, finder, where)
    if is_json and not rows:
        return range(len(names)), interpret({}, names, choice, where)
    keys = name_columns(header, rows, finder, where, choice.columns, numbered)
    join = Join(finder, where, (folder or Path("/")).resolve(), others)
    join.match(rows, keys[0])
    chosen, not_labels = _keep_split(join, header, rows, choice, split)
    left_out = _account_for(join, chosen.rows, skip_unmatched)
    kept = sorted(join.rows)
    titles = _label_columns(header, [join.rows[image][0][1] for image in kept], [*keys, *not_labels], choice, where)
    picked = {title: titles[title] for title in pick_columns(list(titles), choice, where)}
    _refuse_disagreement(join, list(picked.values()))
    columns = {title: [cell_at(join.rows[image][0][1], at) for image in kept] for title, at in picked.items()}
    labels = interpret(
        columns, [names[image] for image in kept], choice, where, header[0] == _STYLEGAN, delimiter not in ",|"
    )
    return kept, replace(labels, split=chosen.split, left_out=(*chosen.left_out, *left_out))


def _keep_split(
    join: Join, header: list[str], rows: Rows, choice: LabelChoice, split: str | None
) -> tuple[ChosenRows, list[int]]:
    """Drop the rows of other splits from the join. Returns the images that had only such rows, and the column."""
    for at in map(header.index, split_titles(header, choice.columns, rows[0][1] if len(header) > 2 else ())):
        values = [str(cell_at(row, at)) for _, row in rows]
        if not holds_splits(header[at], values):
            continue
        own = join.folder.name if split_of(join.folder.name) else None
        cells = [(str(cell_at(row, at)), image) for image, entries in join.rows.items() for _, row in entries]
        matched = sorted({cell for cell, _ in cells})
        # Where the column only repeats the folders, choosing is up to them.
        is_settled = len(matched) == 1 or all(
            split_of(cell) in map(split_of, join.finder.names[image].split("/")[:-1]) and split_of(cell)
            for cell, image in cells
        )
        chosen = rows_of_split(values, split or own or ("+".join(matched) if is_settled else "") or None, join.where)
        lines = {rows[row][0] for row in chosen.rows}
        within = {image: [entry for entry in entries if entry[0] in lines] for image, entries in join.rows.items()}
        join.rows = {image: entries for image, entries in within.items() if entries}
        join.orphans = [orphan for orphan in join.orphans if orphan[0] in lines]
        return chosen._replace(rows=[image for image, entries in within.items() if not entries]), [at]
    if split:
        raise UserError(f"Neither a folder nor a `split` column of {join.where} is called {split!r}. Check --split.")
    return ChosenRows(()), []


def _account_for(join: Join, of_other_splits: Sequence[int], skip_unmatched: bool) -> list[str]:
    """Sentences on the images and rows that are left out."""
    excused = set(of_other_splits)
    unlisted = [name for at, name in enumerate(join.finder.names) if at not in join.rows and at not in excused]
    elsewhere = set() if unlisted else set(join.of_other_splits())
    orphans = [f"{name!r} (row {line})" for line, name in sorted(join.orphans) if (line, name) not in elsewhere]
    problems = [f"has no row for {some(unlisted, 10)}"] if unlisted else []
    problems += [f"has rows with no image: {some(orphans, 10)}"] if orphans else []
    if not join.rows:
        raise UserError(f"{join.where} {', and '.join(problems)}. Give the table of these images, or mend its names.")
    if problems and not skip_unmatched:
        raise UserError(
            f"{join.where} {', and '.join(problems)}. Mend it, or leave these out with `pack --skip-unmatched`."
        )
    kinds = (
        (unlisted, f"image(s) with no row in {join.where}"),
        (orphans, f"row(s) of {join.where} with no image"),
        ([name for _, name in sorted(elsewhere)], f"row(s) of {join.where} for other splits"),
    )
    return [f"{len(names):,} {what}: {some(names)}" for names, what in kinds if names]


def _label_columns(
    header: list[str], rows: list[list[Any]], taken: list[int], choice: LabelChoice, where: str
) -> dict[str, int]:
    """Each title's column, for those that could hold labels."""
    usable = [at for at in range(len(header)) if at not in taken and any(cell_at(row, at) != "" for row in rows)]
    # Pandas writes its row numbers as a first column without a name.
    usable = [at for at in usable if header[at] or at > taken[0]]
    if not choice.columns:
        counters = [at for at in usable if _counts_rows(header[at], [cell_at(row, at) for row in rows], at)]
        usable = [at for at in usable if at not in counters] or usable
    titles = [header[at] or f"column_{at + 1}" for at in usable]
    if repeated := [title for title, times in Counter(titles).items() if times > 1]:
        raise UserError(f"{where} has several columns named {repeated[0]!r}. Give each its own name.")
    if not titles and choice.kind != "none":
        raise UserError(f"{where} names images but has no labels. Add a column, or pack without the table.")
    return dict(zip(titles, usable, strict=True))


def _counts_rows(title: str, cells: list[Any], at: int) -> bool:
    if is_class_column(title) or not all(isinstance(cell, str | int) and str(cell).isdecimal() for cell in cells):
        return False
    if len(distinct := set(map(str, cells))) < len(cells):
        return False
    return bool(_ROW_NUMBER_TITLE.fullmatch(title)) or (at == 0 and distinct <= set(map(str, range(len(cells) + 1))))


def _refuse_disagreement(join: Join, columns: list[int]) -> None:
    for image, ((_, first), *later) in join.rows.items():
        for line, row in later:
            if any(cell_at(row, at) != cell_at(first, at) for at in columns):
                name = join.finder.names[image]
                raise UserError(f"{join.where}, row {line}: {name} has another row with other values. Keep one.")


def _text(data: bytes, where: str, choice: LabelChoice) -> str:
    if suffix_of(where) in ("npy", "npz"):
        raise UserError(f"{where} has no file names to join on. Give a table with a column of them, as CSV.")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise UserError(f"{where} is not a text file. Save the table as CSV in UTF-8.")
    return decode_text(data, where, choice.encoding)


def _with_positions(text: str, count: int, where: str) -> str:
    """A bare list of labels, one a line, as a table."""
    lines = [line.strip() for line in text.strip().splitlines()]
    if all(line.partition(" ")[0].isdecimal() and " " in line for line in lines[1:]):
        return text
    # A title must be told from a label: one line too many would otherwise shift every label by one.
    titled = is_class_column(lines[0]) or (
        number_in(lines[0]) is None and all(number_in(line) is not None for line in lines[1:])
    )
    title, values = (lines[0], lines[1:]) if titled else ("label", lines)
    if len(values) != count:
        raise UserError(f"{where} has {len(values):,} labels for {count:,} images. Give each image one line.")
    return "\n".join([f"image,{title}", *(f"{position},{value}" for position, value in enumerate(values))])


def _json_sheet(text: str, where: str, choice: LabelChoice) -> _Sheet:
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
                return _Sheet([_STYLEGAN, "label"], list(enumerate(pairs, 1)))
        if whole and all(map(is_image, whole)):
            records = [{"file": name} | (it if isinstance(it, dict) else {"label": it}) for name, it in whole.items()]
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    if not records or not all(isinstance(record, dict) for record in records):
        raise UserError(f'{where} must have one object for each image, such as {{"file": "a.jpg", "label": "cat"}}.')
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = [(n, [record.get(key, "") for key in header]) for n, record in enumerate(records, 1)]
    return _Sheet(list(map(clean, header)), rows)


def _csv_sheet(text: str, finder: Finder, where: str) -> _Sheet:
    def split(delimiter: str, lines: str) -> Rows:
        reader = csv.reader(io.StringIO(lines, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            return [(line, row) for line, row in stripped if any(row) and not row[0].startswith("sep=")]
        except csv.Error as error:
            raise UserError(f"{where}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from None

    def fitness(delimiter: str) -> tuple[int, int, int]:
        rows = split(delimiter, "\n".join(text[:2_000_000].splitlines()[:PROBE_ROWS]))
        divided = [row[:50] for _, row in rows if len(row) > 1]
        found = [[cell for cell in row if finder.find(cell) is not None] for row in divided]
        return sum(any(map(is_image, cells)) for cells in found), sum(map(bool, found)), len(divided)

    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = max("\t;,| ", key=fitness)
    rows = split(delimiter, text)
    if len(rows) < 2 and not any(is_image(cell) for _, row in rows for cell in row):
        raise UserError(f"{where} has no rows. Give it one for each image, such as `a.jpg,cat`.")
    return _Sheet(*_header_and_body(rows, finder, where, delimiter), delimiter)


def _header_and_body(rows: Rows, finder: Finder, where: str, delimiter: str) -> tuple[list[str], Rows]:
    widest = max(len(row) for _, row in rows[:PROBE_ROWS])
    key = max((Column(at, "", rows, finder) for at in range(widest)), key=lambda column: column.rank).at
    # A lone cell is a title, even one that reads like a name: CelebA's list opens with the count of its images.
    cells = (cell_at(row, key) if _width(row) > 1 or is_image(row[0]) else "" for _, row in rows)
    first = next((at for at, cell in enumerate(cells) if is_image(cell) or finder.find(cell) is not None), 0)
    # Above the header there may be titles, which fill one cell.
    top = next(
        (at for at in range(first) if cell_at(rows[at][1], key + 1) or (key and cell_at(rows[at][1], key))), None
    )
    body = rows[first:]
    width = max(_width(row) for _, row in body)
    if top is None:
        if delimiter == " " and key == 0 and any(_width(row) < width for _, row in body):  # as in `01 Boeing 737`
            width, body = 2, [(line, [row[0], " ".join(row[1:])]) for line, row in body]
        return ["label" if width == 2 and _is_text(body, 1 - key) else f"column_{n + 1}" for n in range(width)], body
    top = max(range(top, first), key=lambda at: (title_rank(cell_at(rows[at][1], key)) > 0, _width(rows[at][1]), -at))
    header = [clean(cell) for cell in rows[top][1]]
    if _width(header) == width - 1 and key == 0 and all(_width(row) == width for _, row in body) and width > 3:
        header = ["file", *header]  # as in CelebA's list of attributes
    for line, row in body:
        if _width(row) > len(header):
            raise UserError(f"{where}, line {line} has more cells than the header. Put values with commas in quotes.")
    below = top + 1 + (top + 1 < first and cell_at(rows[top + 1][1], key) in ("", "-"))  # a row of units
    return header, [(line, row) for line, row in rows[below:] if row != rows[top][1] and not _is_note(row, finder)]


def _is_text(rows: Rows, column: int) -> bool:
    return all(any(letter.isalpha() for letter in cell_at(row, column)) for _, row in rows)


def _is_note(row: list[str], finder: Finder) -> bool:
    """A comment or a footer: one cell that names no image."""
    filled = [cell for cell in row if cell]
    return len(filled) == 1 and not is_image(filled[0]) and finder.find(filled[0]) is None


def _width(row: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(row) if cell), default=0)
