"""What can be told only from a whole set: whether its images would come out black, blank or cut.

One dark frame is no sign of 12 bits in a 16-bit file, but a whole dark set is. So each image gives its `Traits`, and
every command judges those with `objection`.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distgan.data.images.colour import Range, Stored
from distgan.data.images.fitting import CHOOSE_BANDS, GIVE_RANGE, is_deep, load, needs_range, render
from distgan.data.sources.items import DamagedImage, Item

_DARK_8_BITS = 16
_DARK_16_BITS, _DARK_BESIDE_8_BITS = 2**14, 2**12
_MOST_HOT_PIXELS = 0.02
_NEARLY_WHITE = 232
_ENOUGH_FOR_A_RANGE = 2000


class Traits(NamedTuple):
    height: int = 0
    width: int = 0
    channels: int = 0
    least: float = 0
    peak: float = 255
    """The highest stored value. An 8-bit image that is plainly not dark is not searched for it."""
    deep: bool = False
    is_clear: bool = True
    """Whether its format or its values rule out that the set is too dark."""
    suspect: bool = False
    """If its values are low, that may be for want of bits: it is neither flat nor widened from 8 bits."""
    needs_range: bool = False
    profiled: bool = False
    alpha_band: int = 0
    """Zero for an opaque image."""
    vanishes: bool = False
    """Its shape is in its transparency, and does not show over white."""


_FIELD_TYPES = {int: "<u4", float: "<f8", bool: "?"}
TRAITS = np.dtype([(name, _FIELD_TYPES[kind]) for name, kind in Traits.__annotations__.items()])


@dataclass(frozen=True)
class Reading:
    """How the images of one set are read."""

    intensity_range: Range | None = None
    bands: tuple[int, ...] | None = None
    scales_8_bits: bool = False

    @classmethod
    def of(cls, items: Iterable[Item], intensity_range: Range | None, bands: tuple[int, ...] | None) -> "Reading":
        """A range is for deep images. It is for 8-bit ones only in a set of those that stays within a low range."""
        if not intensity_range:
            return cls(None, bands)
        low, high = intensity_range
        fits = low >= 0 and high < 128 and _stay_below(high, itertools.islice(items, _ENOUGH_FOR_A_RANGE), bands)
        return cls(intensity_range, bands, fits or (low, high) == (0, 255))

    def __call__(self, item: Item) -> tuple[np.ndarray, Traits]:
        stored = load(item, self.bands)
        if not self.scales_8_bits and (_is_ordinary(stored) or (item.packed and stored.is_plain)):
            return stored.values, _plain_traits(stored.values.shape)
        scaled = is_deep(stored) or (self.scales_8_bits and stored.values.dtype == np.uint8)
        pixels = render(stored, self.intensity_range if scaled and not item.packed else None, item.name)
        return pixels, Traits(*pixels.shape) if item.packed else _traits(stored, pixels)

    def examine(self, item: Item) -> Traits:
        """Of an image that lacks a range or bands, too: `objection` then asks for them."""
        stored = load(item, self.bands)
        if _is_ordinary(stored):
            return _plain_traits(stored.values.shape)
        if stored.shape[2] not in (1, 3):
            return Traits(*stored.shape)
        return _traits(
            stored, render(stored, self.intensity_range or ((0, 1) if needs_range(stored) else None), item.name)
        )


def table(traits: Iterable[Traits]) -> np.ndarray:
    return np.fromiter(traits, TRAITS)


def objection(traits: np.ndarray, name_of: Callable[[int], str], reading: Reading | None = None) -> str | None:
    """Why the set cannot be read in this way, and the option that mends that."""
    reading = reading or Reading()
    if (many := ~np.isin(traits["channels"], (1, 3))).any():
        first = int(many.argmax())
        return f"{name_of(first)} has {traits['channels'][first]} bands. {CHOOSE_BANDS}"
    if not reading.intensity_range and (unscaled := traits["needs_range"]).any():
        return f"{name_of(int(unscaled.argmax()))} holds floats, or signed or 32-bit integers. {GIVE_RANGE}"
    if 2 * traits["vanishes"].sum() > len(traits):
        return f"{_vanishing(traits, name_of)} Or save them over a dark ground."
    deep = traits["deep"]
    if deep.any() and not reading.intensity_range:
        return _darkness(traits, deep, name_of, 16, _DARK_16_BITS if deep.all() else _DARK_BESIDE_8_BITS)
    if not deep.any() and not reading.scales_8_bits:
        return _darkness(traits, ~deep, name_of, 8, _DARK_8_BITS + 1)
    return None


def remarks(traits: np.ndarray, name_of: Callable[[int], str]) -> list[str]:
    """What reading did to the images, beyond resizing them."""
    sentences = list(filter(None, [cropping(sizes(traits))]))
    if len(deep := traits[traits["deep"]]):
        sentences.append(f"The stored values run from {deep['least'].min():g} to {deep['peak'].max():g}.")
    if count := traits["profiled"].sum():
        sentences.append(f"{count:,} image(s) were converted from their colour profile to sRGB.")
    if count := np.count_nonzero(traits["alpha_band"]):
        band = traits["alpha_band"].max()
        sentences.append(
            f"{count:,} image(s) have transparency, and were laid over white. If band {band} is no opacity, "
            f"choose the bands, as with `--bands {'0' if band == 1 else '0,1,2'}`."
        )
    if traits["vanishes"].any():
        sentences.append(_vanishing(traits, name_of))
    return sentences


def sizes(traits: np.ndarray) -> dict[str, int]:
    """How many images have each WIDTHxHEIGHT, the commonest first."""
    counts = Counter(zip(traits["width"].tolist(), traits["height"].tolist(), strict=True))
    return {f"{width}x{height}": times for (width, height), times in counts.most_common()}


def cropping(sizes: Mapping[str, int]) -> str | None:
    """What the central square cuts off."""
    sides = np.array([size.split("x") for size in sizes], int).reshape(-1, 2)
    shares = np.repeat(1 - sides.min(axis=1) / sides.max(axis=1), list(sizes.values()))
    if not len(cut := shares[shares > 0]):
        return None
    return (
        f"{len(cut):,} of the {len(shares):,} images are not square. The central square is kept, which cuts off "
        f"{max(cut.mean(), 0.01):.0%} of them on average and {max(cut.max(), 0.01):.0%} at most."
    )


def _is_ordinary(stored: Stored) -> bool:
    """Nearly all images are, and need no search through their values."""
    return stored.is_plain and stored.values.item(0) > _DARK_8_BITS


@functools.lru_cache(64)
def _plain_traits(shape: tuple[int, int, int]) -> Traits:
    return Traits(*shape)


def _traits(stored: Stored, pixels: np.ndarray) -> Traits:
    values, band, vanishes = stored.colours, 0, False
    if stored.alpha and (least := (alpha := stored.values[..., -1]).min()) < stored.full:
        band, vanishes = values.shape[2], bool(least < alpha.max() and pixels.min() >= _NEARLY_WHITE)
    deep = is_deep(stored)
    height, width, channels = pixels.shape
    traits = Traits(
        height, width, channels, deep=deep, profiled=stored.has_own_colours, alpha_band=band, vanishes=vanishes
    )
    in_doubt = not stored.maximum and stored.ink != "cmyk"
    if deep:
        peak = float(values.max())
        if in_doubt and peak == 65535 and (hot := values == 65535).mean() <= _MOST_HOT_PIXELS:
            # A sensor's dead pixels say nothing about its range.
            peak = rest if 0 < (rest := float(values.max(where=~hot, initial=0))) < _DARK_16_BITS else peak
        dark = in_doubt and values.dtype == np.uint16 and peak < _DARK_16_BITS
        suspect = dark and bool((values % 257).any())  # multiples of 257 are 8-bit values, widened
        return traits._replace(
            least=float(values.min()), peak=peak, is_clear=not dark, suspect=suspect, needs_range=needs_range(stored)
        )
    if in_doubt and not band and values.dtype == np.uint8 and (peak := int(values.max())) <= _DARK_8_BITS:
        return traits._replace(peak=peak, is_clear=False, suspect=bool((values != values[0, 0]).any()))
    return traits


def _stay_below(high: float, items: Iterable[Item], bands: Sequence[int] | None) -> bool:
    for item in items:
        with suppress(DamagedImage):
            values = load(item, bands).colours
            if item.packed or values.dtype != np.uint8 or values.max() > high:
                return False
    return True


def _darkness(
    traits: np.ndarray, among: np.ndarray, name_of: Callable[[int], str], bits: int, limit: int
) -> str | None:
    peaks = np.where(among, traits["peak"], -1)
    if peaks.max(initial=0) >= limit or traits["is_clear"][among].any() or not traits["suspect"][among].any():
        return None
    peak, full = int(peaks.max()), 2**bits - 1
    likely = peak if peak <= _DARK_8_BITS else 2 ** max(peak.bit_length(), 8) - 1
    return (
        f"The {bits}-bit values of {name_of(int(peaks.argmax()))} and the rest of the set reach only {peak} of {full}, "
        f"so they would come out nearly black. Say which values are black and white, such as "
        f"`--intensity-range 0,{likely}`, or `--intensity-range 0,{full}` if the darkness is real."
    )


def _vanishing(traits: np.ndarray, name_of: Callable[[int], str]) -> str:
    first = int(traits["vanishes"].argmax())
    band = traits["alpha_band"][first]
    return (
        f"{traits['vanishes'].sum():,} image(s), such as {name_of(first)}, come out blank: transparency is laid over "
        f"white, and nothing else shows their shape. `--bands {band}` takes the transparency (alpha) as a grey "
        f"picture, and `--bands {'0' if band == 1 else '0,1,2'}` ignores it."
    )
