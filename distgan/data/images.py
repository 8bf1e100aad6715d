"""An item's pixels as a viewer shows them, and the crop and resize that all training data gets."""

import importlib.util
from collections.abc import Sequence

import numpy as np
from PIL import Image

from distgan.data.decoding import stored_values
from distgan.data.items import DamagedImage, Item
from distgan.errors import UserError

READING_VERSION = 2
"""Part of the key of whatever is cached or resumed. It rises when any file starts to give other pixels."""
Range = tuple[float, float]
_HAS_SIMD_RESIZER = importlib.util.find_spec("cykooz_resizer") is not None  # it has no wheel for Linux on Arm


def decode(item: Item, intensity_range: Range | None = None, bands: Sequence[int] | None = None) -> np.ndarray:
    """uint8 HWC with one or three channels. The range applies to images of more than 8 bits."""
    values = load(item, bands)
    if intensity_range is None and values.dtype == np.uint16 and values.max() < 2**12 and (values % 257).any():
        raise flattened(item.name, int(values.max()))
    return to_eight_bits(values, intensity_range, item.name)


def load(item: Item, bands: Sequence[int] | None = None) -> np.ndarray:
    """HWC with one or three channels, at the stored depth."""
    try:
        payload = item.read()
        values = np.atleast_3d(payload) if isinstance(payload, np.ndarray) else stored_values(payload)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # decoders raise every kind of error on a damaged file
        raise DamagedImage(f"{item.name} cannot be read as an image: {str(error).rstrip('.')}.") from None
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    count = values.shape[2]
    if bands is not None and not item.packed:
        if max(bands) >= count:
            raise UserError(f"{item.name} has {count} band(s), counted from 0, so --bands cannot name {max(bands)}.")
        return values[..., list(bands)]
    if count not in (1, 3):
        raise UserError(f"{item.name} has {count} bands. Choose one or three with --bands, such as `--bands 0`.")
    return values


def to_eight_bits(values: np.ndarray, intensity_range: Range | None, name: str) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.bool_:
        return values * np.uint8(255)
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise DamagedImage(f"{name} cannot be read as an image: it has values that are not numbers (NaN).")
    if intensity_range is None and values.dtype != np.uint16:
        raise UserError(
            f"{name} holds {values.dtype} values from {values.min():g} to {values.max():g}. Say which values of the "
            "whole set are black and white with `--intensity-range LOW,HIGH`."
        )
    low, high = intensity_range or (0, 65535)
    scaled = np.subtract(values, low, dtype=np.float32 if values.itemsize <= 2 else np.float64)
    scaled *= 255 / (high - low)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def flattened(name: str, peak: int) -> UserError:
    return UserError(
        f"The 16-bit values of {name} reach only {peak} of 65535, so they would come out nearly black. Say which "
        f"values are black and white, such as `--intensity-range 0,{2 ** max(peak.bit_length(), 8) - 1}`, "
        "or `--intensity-range 0,65535` if the darkness is real."
    )


def fit(pixels: np.ndarray, size: int, channels: int) -> np.ndarray:
    """The central square, resized with an antialiased bicubic filter."""
    height, width = pixels.shape[:2]
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    pixels = pixels[top : top + side, left : left + side]
    return with_channels(pixels if side == size else _resize(pixels, size), channels)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    if pixels.shape[2] == channels:
        return pixels
    return pixels.repeat(3, axis=2) if channels == 3 else np.asarray(Image.fromarray(pixels).convert("L"))[..., None]


def _resize(square: np.ndarray, size: int) -> np.ndarray:
    side, _, channels = square.shape
    if not _HAS_SIMD_RESIZER:
        image = Image.fromarray(square if channels == 3 else square[..., 0])
        return np.atleast_3d(np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)))
    import cykooz_resizer as simd

    kind = simd.PixelType.U8x3 if channels == 3 else simd.PixelType.U8
    bicubic = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.catmull_rom))
    image = simd.ImageData(side, side, kind, np.ascontiguousarray(square).tobytes())
    for height in (side, size):  # across first, as Pillow does: then 99.7% of the values are equal to Pillow's
        image, source = simd.ImageData(size, height, kind), image
        simd.Resizer().resize(source, image, bicubic)
    return np.frombuffer(image.get_buffer(), np.uint8).reshape(size, size, channels)
