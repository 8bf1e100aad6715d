"""What can be told only from a whole set: whether its images would come out black or blank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from distgan.data.decoding import stored_values
from distgan.data.images import decode, flattened
from distgan.data.items import DamagedImage, Item
from distgan.errors import UserError


class Traits(NamedTuple):
    height: int
    width: int
    channels: int
    peak: int
    needs_options: bool


def examine(item: Item) -> Traits:
    """Decodes the image. Raises only DamagedImage."""
    try:
        decode(item, (0, 1))
    except DamagedImage:
        raise
    except UserError:
        pass
    payload = item.read()
    values = np.atleast_3d(payload) if isinstance(payload, np.ndarray) else stored_values(payload)
    deep = values.dtype == np.uint16
    peak = -1 if not deep else int(values.max()) if (values % 257).any() else 65535
    odd = values.shape[2] not in (1, 3) or values.dtype not in (np.uint8, np.uint16, np.bool_)
    return Traits(*values.shape, peak, odd)


def table(traits: Sequence[Traits]) -> np.ndarray:
    return np.array(traits, list(Traits.__annotations__.items()))


def objection(traits: np.ndarray, name_of: Callable[[int], str]) -> str | None:
    """Why the set cannot be read with no options, and which of `pack`'s options mends that."""
    if traits["needs_options"].any():
        return f"{name_of(int(traits['needs_options'].argmax()))} needs `--intensity-range LOW,HIGH` or `--bands`."
    peaks = traits["peak"]
    if 0 <= peaks.max() < (2**14 if peaks.min() >= 0 else 2**12):
        return str(flattened(f"{name_of(int(peaks.argmax()))} and the rest of the set", int(peaks.max())))
    return None
