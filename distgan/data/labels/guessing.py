"""Where the user has not said what a table's values mean: their one plausible reading, or a question."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from distgan.core.errors import UserError
from distgan.data.labels.cells import FLAGS, clean, is_blank, is_class_column, is_list, number_in, text_of
from distgan.data.labels.tags import is_tag_column, listing_among_numbers, listing_in
from distgan.data.layouts.splits import split_of
from distgan.data.sources.items import some

if TYPE_CHECKING:
    from distgan.data.labels.columns import Kind, LabelTable


class KindGuesser:
    def __init__(self, table: "LabelTable") -> None:
        self.table, self.title = table, table.title
        self.titled_as_class = is_class_column(table.title)

    def only_reading(self, decimal_commas: bool) -> "Kind":
        table, titles = self.table, some(list(self.table.columns), 20)
        if texts := [name for name, block in table.numbers.items() if block is None]:
            for name in texts:
                self._refuse_spoilt_numbers(name)
            if len(table.columns) > 1:
                raise table.ask(f"has several columns ({titles})", columns=True)
            return self._of_lists() if any(map(is_list, table.first)) else self._of_texts()
        for name in table.columns:
            self._refuse_doubtful_commas(name, decimal_commas)
        if not table.is_wide:
            return self._of_numbers()
        matrix = table.matrix()
        if np.isin(matrix, (-1, 0, 1)).all():
            return "multilabel"
        if any((block == block.round()).all() for block in table.numbers.values() if block is not None):
            raise table.ask(f"has whole numbers among {titles}", not table.choice.columns)
        return "vector"

    def _of_numbers(self) -> "Kind":
        table, block = self.table, self.table.numbers[self.title]
        assert block is not None
        table.refuse_blanks(self.title)
        whole = bool((block == block.round()).all())
        if not whole and not isinstance(table.first[0], str):
            return "vector"
        texts = set(map(clean, set(table.texts)))
        if (whole and self.titled_as_class) or all(text.lower() in FLAGS for text in texts):
            self._refuse_twins(texts)
            return "class"
        if whole:
            raise table.ask(f"has whole numbers in {self.title!r}, which may be class numbers or a quantity")
        if twins := _twins(texts):
            raise table.ask(f"has both {twins[0]!r} and {twins[1]!r}, which may be two classes or one number")
        padded = sorted(text for text in texts if re.match(r"0\d", text))
        # Only `label` is also what regression targets are called.
        is_target = self.title.lower().startswith("label") and len(texts) >= 0.9 * len(table.rows)
        if padded or (self.titled_as_class and not is_target):
            raise table.ask(f"has values such as {min(padded or texts)!r}, which may be classes or a quantity")
        return "vector"

    def _of_texts(self) -> "Kind":
        table = self.table
        texts = set(map(clean, set(table.texts))) - {""}
        if listed := listing_in(texts, self.title):
            raise table.ask(f"has values such as {listed!r}, which may be one class or several labels")
        table.refuse_blanks(self.title)
        self._refuse_twins(texts)
        if len(texts) > 1 and all(map(split_of, texts)):
            raise table.ask(f"has the values {some(sorted(texts))} in {self.title!r}, which look like splits")
        if not self.titled_as_class and 2 * sum(bool(re.match(r"\W?\d", text)) for text in texts) > len(texts):
            raise table.ask(f"has values such as {min(texts)!r}, which may be classes or badly formed numbers")
        if not self.titled_as_class and len(texts) > max(20, len(table.rows) / 2):
            raise table.ask(f"has another text in {self.title!r} for most images, like a caption", columns=True)
        return "class"

    def _of_lists(self) -> "Kind":
        if all(isinstance(tag, str) for cell in self.table.first if is_list(cell) for tag in cell):
            return "multilabel"
        raise self.table.ask(f"has lists of different lengths in {self.title!r}")

    def _refuse_twins(self, texts: set[str]) -> None:
        if twins := _twins(texts):
            raise UserError(
                f"{self.table.where} has both {twins[0]!r} and {twins[1]!r}. Spell them alike, or add "
                f"`{self.table.choice.kind_option}class` if they are two classes."
            )

    def _refuse_doubtful_commas(self, name: str, decimal_commas: bool) -> None:
        cells = self.table.columns[name]
        if isinstance(cells, np.ndarray) or not any(isinstance(cell, str) and "," in cell for cell in cells):
            return
        texts = {cell.strip() for cell in cells if isinstance(cell, str)} - {""}
        if listed := listing_among_numbers(texts, not decimal_commas or is_class_column(name) or is_tag_column(name)):
            raise self.table.ask(f"has values such as {listed!r} in {name!r}, which may be one number or two labels")

    def _refuse_spoilt_numbers(self, name: str) -> None:
        """`#REF!` or `NA` must not turn a column of numbers into a column of names."""
        cells = self.table.columns[name]
        if any(map(is_list, cells)):
            return
        counts = Counter(text_of(cell) for cell in cells if not is_blank(cell))
        odd = {text for text in counts if number_in(text) is None}
        if len(odd) == len(counts) or listing_in(counts.keys(), name):
            return
        are_few = 2 * sum(counts[text] for text in odd) < len(cells)
        if are_few or (2 * len(odd) <= len(counts) and not is_class_column(name)):
            row = next(row for row, cell in enumerate(cells) if text_of(cell) in odd)
            wanted = f"a plain number like the others, or add `{self.table.choice.kind_option}class` if these are names"
            raise self.table.bad(row, name, cells[row], wanted)


def _twins(texts: Iterable[str]) -> tuple[str, str] | None:
    """Two spellings of what may be one value: `cat` and `Cat`, or `1` and `01`."""
    spellings: dict[str, str] = {}
    for text in sorted(texts):
        number = number_in(text)
        is_plain = number is not None and len(text) < 16 and "e" not in text.lower()
        meaning = repr(number) if is_plain else unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        if (twin := spellings.setdefault(meaning, text)) != text:
            return twin, text
    return None
