"""From a stored image to the pixels that are scored. Workers import this, so it imports no torch."""

import itertools
from dataclasses import dataclass

import numpy as np

from distgan.core.errors import UserError
from distgan.data.images.fitting import fit, with_channels
from distgan.data.images.survey import Reading, Traits
from distgan.data.sources.items import Item


@dataclass(frozen=True)
class Preprocessing:
    """What is done to an image before the protocol's own resize."""

    size: int | None = None
    channels: int | None = None
    intensity_range: tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None
    any_size: bool = False

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if self.size:
            return fit(pixels, self.size, self.channels or pixels.shape[2])
        return with_channels(pixels, 1) if self.channels == 1 else pixels


def decode(set_name: str, reading: Reading, item: Item) -> tuple[np.ndarray, Traits]:
    try:
        return reading(item)
    except UserError as error:  # two sets are open, and an item's name is relative
        raise type(error)(f"In '{set_name}': {error}") from None


def decode_batch(
    set_name: str, reading: Reading, preprocessing: Preprocessing, usual_shape: object, items: list[Item]
) -> tuple[list[np.ndarray], list[str], list[Traits]]:
    """Images in groups of equal shape, the names of those whose size was not the usual one, and traits."""
    images, odd, traits = [], [], []
    for item in items:
        pixels, own = decode(set_name, reading, item)
        traits.append(own)
        if usual_shape and pixels.shape[:2] != usual_shape:
            if not preprocessing.size and not preprocessing.any_size:
                raise UserError(
                    f"'{item.name}' in '{set_name}' is {size_text(pixels.shape[:2])}, but the set's first images are "
                    f"{size_text(usual_shape)}. Remove it if it is a stray, or bring all to one size with --size."
                )
            odd.append(item.name)
        images.append(preprocessing(pixels))
    return [np.stack(list(group)) for _, group in itertools.groupby(images, np.shape)], odd, traits


def size_text(shape: object) -> str:
    return f"{shape[1]}×{shape[0]}" if isinstance(shape, tuple) else "of mixed sizes"
