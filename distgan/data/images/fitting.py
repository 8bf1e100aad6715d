"""An item's pixels as a viewer shows them, and the crop and resize that all training data gets."""

import importlib.util
from collections.abc import Sequence

import numpy as np
from PIL import Image

from distgan.core.errors import UserError
from distgan.data.images import decoding
from distgan.data.images.colour import Range, Stored, shown, strips
from distgan.data.sources.items import DamagedImage, Item

READING_VERSION = 2
"""Part of the key of whatever is cached or resumed. It rises when any file starts to give other pixels."""
CHOOSE_BANDS = "Choose one or three with --bands, such as `--bands 0`."
GIVE_RANGE = "Say which values of the whole set are black and white with `--intensity-range LOW,HIGH`."
_HAS_SIMD_RESIZER = importlib.util.find_spec("cykooz_resizer") is not None  # it has no wheel for Linux on Arm


def decode(item: Item, intensity_range: Range | None = None, bands: Sequence[int] | None = None) -> np.ndarray:
    """uint8 HWC with one or three channels. The range applies to images of more than 8 bits."""
    stored = load(item, bands)
    return render(stored, intensity_range if intensity_range and is_deep(stored) else None, item.name)


def load(item: Item, bands: Sequence[int] | None = None) -> Stored:
    """The values at their own depth. Chosen bands are measurements: neither alpha nor a profile applies to them."""
    try:
        payload = item.read()
        stored = Stored(np.atleast_3d(payload)) if isinstance(payload, np.ndarray) else decoding.read(payload)
        if not stored.values.size:
            raise ValueError("it has no pixels")
    except (UserError, MemoryError):
        raise
    except Exception as error:  # decoders raise every kind of error on a damaged file
        raise DamagedImage(f"{item.name} cannot be read as an image: {str(error).rstrip('.')}.") from None
    if not stored.values.dtype.isnative:
        stored.values = stored.values.astype(stored.values.dtype.newbyteorder("="))
    if bands is None or item.packed:
        return stored
    if stored.ink == "cmyk":
        stored = Stored(shown(stored, None))
    if max(bands) >= (count := stored.values.shape[2]):
        raise UserError(f"{item.name} has {count} band(s), counted from 0, so --bands cannot name {max(bands)}.")
    return Stored(stored.values[..., list(bands)], stored.ink, maximum=stored.maximum)


def is_deep(stored: Stored) -> bool:
    return stored.values.itemsize > 1 or stored.values.dtype.kind == "i"


def needs_range(stored: Stored) -> bool:
    """Floats and signed or very large integers have no usual black and white."""
    return stored.values.dtype.char not in "B?H" and not stored.maximum


def render(stored: Stored, bounds: Range | None, name: str) -> np.ndarray:
    values = stored.values
    if bounds is None and stored.is_plain:
        return values
    if (count := stored.shape[2]) not in (1, 3):
        raise UserError(f"{name} has {count} bands. {CHOOSE_BANDS}")
    if needs_range(stored):
        if values.dtype.kind == "f" and np.isnan(values.min()):
            raise DamagedImage(f"{name} cannot be read as an image: it has values that are not numbers (NaN).")
        if bounds is None:
            raise UserError(
                f"{name} holds {values.dtype} values from {values.min():g} to {values.max():g}. {GIVE_RANGE}"
            )
    return shown(stored, bounds)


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
    if len(parts := list(strips(len(square), len(square)))) > 1:
        square = np.concatenate([_bicubic(square[rows], rows.stop - rows.start, size) for rows in parts])
    return _bicubic(square, size, size)


def _bicubic(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Across first, as Pillow does: then 99.7% of the SIMD resizer's values are equal to Pillow's."""
    rows, columns, channels = pixels.shape
    if not _HAS_SIMD_RESIZER:
        image = Image.fromarray(pixels if channels == 3 else pixels[..., 0])
        return np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)))
    import cykooz_resizer as simd

    kind = simd.PixelType.U8x3 if channels == 3 else simd.PixelType.U8
    bicubic = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.catmull_rom))
    image = simd.ImageData(columns, rows, kind, np.ascontiguousarray(pixels).tobytes())
    for step in (rows, height):
        image, source = simd.ImageData(width, step, kind), image
        simd.Resizer().resize(source, image, bicubic)
    return np.frombuffer(image.get_buffer(), np.uint8).reshape(height, width, channels)
