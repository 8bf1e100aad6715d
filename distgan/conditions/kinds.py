"""The kinds of condition: a class, several labels, real values, and a smaller image."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from distgan.conditions.base import Kind, Subset, spread
from distgan.conditions.parsing import find_index, parse_indices, parse_number, read_rows, split_words
from distgan.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from distgan.config.data import DataSpec
    from distgan.data.loading.prior import ConditionPrior

FACTOR = 4


class Classes(Kind):
    """One class for each image."""

    has_classes = countable = True
    noun, plural, description = "class", "classes", "{} classes"

    def counts(self, values: np.ndarray) -> tuple[int, ...]:
        return tuple(np.bincount(values, minlength=len(self.names)).tolist())

    def has(self, values: np.ndarray, index: int) -> np.ndarray:
        return values == index

    def members(self, value: np.ndarray) -> dict[str, bytes]:
        return {"cls": b"%d" % int(value)}

    def encode(self, labels: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        """One-hot. Rows, which mix classes, pass as they are."""
        if labels.ndim > 1:
            return labels.to(mean.dtype)
        return mean.new_zeros(labels.shape[0], len(self.names)).scatter(1, labels.long()[:, None], 1.0)

    def mixable(self, labels: Tensor) -> Tensor:
        return self.encode(labels, labels.float(), labels)

    def prediction_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -(outputs.log_softmax(1) * y).sum(1).mean()

    def subsets(self, prior: ConditionPrior) -> list[Subset]:
        assert prior.class_weights is not None
        return [self._subset(index, weight) for index, weight in enumerate(prior.class_weights.tolist())]

    def overview(self, prior: ConditionPrior, most: int) -> list[Subset]:
        return [self._subset(index) for index in spread(len(self.names), most)]

    def select(self, prior: ConditionPrior, classes: Sequence[str], values: Sequence[str]) -> list[Subset]:
        if values:
            raise UserError("This model takes a class, not values. Use --classes.")
        return [self._subset(index) for index in parse_indices(classes, self.names)]

    def _subset(self, index: int, weight: float = 1.0) -> Subset:
        name = self.names[index]
        return Subset(name, np.array([index]), index, weight, prefix="" if name == str(index) else f"{index} ")


class Rows(Kind):
    """What the kinds with a row of numbers for each image share."""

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


class Labels(Rows):
    """Any number of labels for each image, as a row of 0 and 1."""

    countable = True
    noun, plural, description = "label", "labels", "{} labels at once"
    stored_dtype = "u1"

    def counts(self, values: np.ndarray) -> tuple[int, ...]:
        return tuple(values.sum(axis=0, dtype=np.int64).tolist())

    def has(self, values: np.ndarray, index: int) -> np.ndarray:
        return values[:, index] != 0

    def prediction_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(outputs, y, reduction="sum") / len(y)

    def overview(self, prior: ConditionPrior, most: int) -> list[Subset]:
        """The commonest combinations."""
        distinct, counts = np.unique(self.rows_of(prior), axis=0, return_counts=True)
        return [self.named_row(row) for row in distinct[np.argsort(-counts, kind="stable")[:most]]]

    def named_row(self, row: np.ndarray) -> Subset:
        pairs = zip(self.names, row.tolist(), strict=True)
        present = (name if value == 1 else f"{name}={value:g}" for name, value in pairs if value)
        return Subset("+".join(present) or "none", row[None])

    def parse_row(self, words: list[str]) -> np.ndarray:
        """A value for each label, the labels that are present, or `none`."""
        if len(words) == len(self.names) and all(re.fullmatch(r"[01]|[01]?\.\d*", word) for word in words):
            return super().parse_row(words)
        row = np.zeros(len(self.names), np.float32)
        if words != ["none"] or "none" in self.names:
            row[[find_index(word, self.names) for word in words]] = 1
        return row

    def checked(self, values: np.ndarray) -> np.ndarray:
        if not ((values >= 0) & (values <= 1)).all():
            raise UserError("A label's value lies between 0 (absent) and 1 (present). Change --values.")
        return values

    def rows_of(self, prior: ConditionPrior, like: dict[int, float] | None = None) -> np.ndarray:
        rows, like = super().rows_of(prior), like or {}
        agreeing = (rows[:, list(like)] == list(like.values())).all(axis=1)
        return rows[agreeing] if agreeing.any() else rows


class Vector(Rows):
    """A vector of real values for each image, in the data's own units."""

    description = "{} real values"
    stored_dtype = "<f4"

    def encode(self, labels: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        """Standardised to about unit length."""
        return (labels.to(mean.dtype).reshape(-1, len(self.names)) - mean) * scale

    def prediction_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs - y).square().sum(1).mean()

    def overview(self, prior: ConditionPrior, most: int) -> list[Subset]:
        """From the lowest to the highest first component."""
        rows = self.rows_of(prior)
        shown = rows[rows[:, 0].argsort(kind="stable")][spread(len(rows), most)]
        return [self.named_row(row) for row in np.unique(shown, axis=0)]

    def select(self, prior: ConditionPrior, classes: Sequence[str], values: Sequence[str]) -> list[Subset]:
        if classes:
            raise UserError(f"This model takes values, not classes. Use --values, such as {self.names[0]}=1.5.")
        return super().select(prior, classes, values)

    def named_row(self, row: np.ndarray) -> Subset:
        first = (f"{name}={value:.4g}" for name, value in zip(self.names[:3], row.tolist(), strict=False))
        return Subset(",".join(first) + ",…" * (len(row) > 3), row[None])


def shrink(images: Tensor) -> Tensor:
    from torch.nn.functional import interpolate

    return interpolate(images, scale_factor=1 / FACTOR, mode="bilinear", antialias=True)


def bicubic(small: Tensor) -> Tensor:
    from torch.nn.functional import interpolate

    return interpolate(small, scale_factor=FACTOR, mode="bicubic")


class SmallImage(Kind):
    """The condition of super-resolution: the image at a quarter of its side."""

    spatial = True
    description = "a smaller image"

    def blank(self, spec: DataSpec, count: int) -> Tensor:
        import torch

        return torch.zeros(count, spec.channels, spec.size // FACTOR, spec.size // FACTOR)

    def of_images(self, images: Tensor, stored: Tensor) -> Tensor:
        return shrink(images)

    def select(self, prior: ConditionPrior, classes: Sequence[str], values: Sequence[str]) -> list[Subset]:
        raise UserError("This is a super-resolution model, which needs images. Use `distgan enlarge`.")
