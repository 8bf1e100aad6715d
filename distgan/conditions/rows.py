"""What the kinds with a row of numbers for each image share."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from distgan.conditions.base import Kind, Subset
from distgan.conditions.parsing import find_index, parse_indices, parse_number, read_rows, split_words
from distgan.core.errors import UserError

if TYPE_CHECKING:
    from distgan.data.loading.prior import ConditionPrior


class Rows(Kind):
    has_rows = True

    def members(self, value: np.ndarray) -> dict[str, bytes]:
        np.save(buffer := io.BytesIO(), value.astype(np.float32))
        return {"npy": buffer.getvalue()}

    def subsets(self, prior: ConditionPrior) -> list[Subset]:
        return [Subset("", self.rows_of(prior))]

    def select(self, prior: ConditionPrior, classes: Sequence[str], values: Sequence[str]) -> list[Subset]:
        having = [self._partly_set(prior, {index: 1.0}) for index in parse_indices(classes, self.names)]
        return having + [subset for text in values for subset in self._parse(prior, text)]

    def publishable(self, prior: ConditionPrior) -> ConditionPrior:
        return prior.summarised(binary=self.countable)

    def named_row(self, row: np.ndarray) -> Subset:
        raise NotImplementedError

    def parse_row(self, words: list[str]) -> np.ndarray:
        if len(words) != len(self.names):
            raise UserError(
                f"--values '{','.join(words)}' has {len(words)} numbers, and the model takes {len(self.names)}. Give "
                f"all of them, some by name ({self.names[0]}=1.5), or a .npy file."
            )
        return np.array([parse_number(word) for word in words], np.float32)

    def checked(self, values: np.ndarray) -> np.ndarray:
        return values

    def rows_of(self, prior: ConditionPrior, like: dict[int, float] | None = None) -> np.ndarray:
        """A copy of the training data's rows. A kind may keep to those that are `like` some given components."""
        assert prior.rows is not None
        return prior.rows.numpy(force=True).copy()

    def _parse(self, prior: ConditionPrior, text: str) -> list[Subset]:
        if text.endswith(".npy"):
            rows = self.checked(read_rows(Path(text).expanduser(), len(self.names)))
            # Each row has its own noise: with one image a row, a whole set would otherwise share a single z.
            return [Subset(f"{Path(text).stem}-{at}", row[None], stream=at) for at, row in enumerate(rows)]
        words = [text] if text in self.names else split_words(text)
        if all("=" in word and word not in self.names for word in words):
            pairs = (word.rpartition("=") for word in words)
            fixed = {find_index(name, self.names): parse_number(value) for name, _, value in pairs}
            return [self._partly_set(prior, fixed)]
        return [self.named_row(self.checked(self.parse_row(words)))]

    def _partly_set(self, prior: ConditionPrior, fixed: dict[int, float]) -> Subset:
        """Some components are given. The others come from the training data."""
        rows = self.rows_of(prior, like=fixed)
        rows[:, list(fixed)] = self.checked(np.array(list(fixed.values())))
        return Subset(",".join(f"{self.names[column]}={value:g}" for column, value in fixed.items()), rows)
