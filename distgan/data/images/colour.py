"""From the values that a file stores to the 8-bit grey or sRGB picture that they mean."""

import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import imagecodecs
import numpy as np
from PIL import Image, ImageCms

Range = tuple[float, float]
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_STRIP_PIXELS = 2**20
_SRGB_TOLERANCE = 3  # the many copies of sRGB round its curve differently


@dataclass(slots=True)
class Stored:
    """HWC values at their own depth, and what the file says they mean."""

    values: np.ndarray
    ink: Literal["black", "cmyk"] | None = None
    """The values are amounts of ink, so zero is white."""
    alpha: Literal["straight", "premultiplied"] | None = None
    """Of the last channel."""
    profile: bytes | None = None
    maximum: int | None = None
    """The full value, where the file declares one below that of the values' type."""

    @property
    def colours(self) -> np.ndarray:
        return self.values[..., :-1] if self.alpha else self.values

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the picture that is shown."""
        height, width, count = self.colours.shape
        return height, width, 3 if self.ink == "cmyk" else count

    @property
    def full(self) -> int:
        return self.maximum or (int(np.iinfo(self.values.dtype).max) if self.values.dtype.kind in "ui" else 1)

    @property
    def is_plain(self) -> bool:
        """Whether the values are the picture, as in nearly all files."""
        values = self.values
        if self.ink or self.alpha or self.maximum or values.dtype.char != "B" or values.shape[2] not in (1, 3):
            return False
        return not (self.profile and _transform(self.profile, values.shape[2]))

    @property
    def has_own_colours(self) -> bool:
        """Whether a profile makes the picture differ from its values."""
        return changes_colours(self.profile, self.colours.shape[2])


def changes_colours(profile: bytes | None, channels: int) -> bool:
    return bool(profile and _transform(profile, channels))


def shown(stored: Stored, bounds: Range | None) -> np.ndarray:
    """uint8 with one or three channels, over white. `bounds` are the values that stand for none and for full."""
    pixels = np.empty(stored.shape, np.uint8)
    for rows in strips(*pixels.shape[:2]):
        pixels[rows] = np.atleast_3d(_strip(stored, rows, bounds or (0, stored.full)))
    return pixels


def strips(height: int, width: int) -> Iterator[slice]:
    """Work on a large image goes a few rows at a time, so that its copies stay small."""
    step = max(1, _STRIP_PIXELS // width)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def _strip(stored: Stored, rows: slice, bounds: Range) -> np.ndarray:
    colours, alpha = stored.colours[rows], stored.values[rows, :, -1:]
    if stored.alpha == "premultiplied":
        colours = colours / np.where(alpha > 0, alpha / stored.full, 1)
    # A profile of light can stretch the shadows, so it gets all the bits that there are.
    deep = stored.values.itemsize > 1 and stored.ink != "cmyk" and stored.has_own_colours
    colours = _scaled(colours, bounds, np.uint16 if deep else np.uint8)
    image = _in_srgb(~colours if stored.ink == "black" else colours, stored.profile)
    if stored.alpha:
        image.paste("white", mask=_image(~_scaled(alpha, (0, stored.full), np.uint8)))
    return np.asarray(image)


def _scaled(values: np.ndarray, bounds: Range, kind: type[np.uint8 | np.uint16]) -> np.ndarray:
    (low, high), full = bounds, np.iinfo(kind).max
    if values.dtype == kind and (low, high) == (0, full):
        return values
    scaled = np.subtract(values, low, dtype=np.float32 if values.itemsize <= 2 else np.float64)
    scaled *= full / (high - low)
    return scaled.clip(0, full, out=scaled).round(out=scaled).astype(kind)


def _in_srgb(colours: np.ndarray, profile: bytes | None) -> Image.Image:
    count = colours.shape[2]
    if not profile or not (transform := _transform(profile, count)):
        image = _image(colours)
    elif colours.dtype == np.uint8:
        image = transform.apply(_image(colours))
    else:  # Pillow has no colours of 16 bits
        converted = imagecodecs.cms_transform(
            np.ascontiguousarray(colours[..., 0] if count == 1 else colours),
            profile,
            imagecodecs.cms_profile("srgb"),
            colorspace="gray" if count == 1 else "rgb",
            outcolorspace="rgb",
            outdtype=np.uint8,
            intent=imagecodecs.CMS.INTENT.PERCEPTUAL,
            flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE,  # its tables are too coarse in the shadows
        )
        image = _image(converted)
    return image.convert("L" if count == 1 else "RGB")


@functools.lru_cache(16)
def _transform(profile: bytes, channels: int) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB, and for a profile that is broken or does not fit the image, which viewers ignore too."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            _MODES[channels],
            "RGB",
            flags=ImageCms.Flags.NOOPTIMIZE if channels == 1 else ImageCms.Flags.NONE,
        )
    except (ImageCms.PyCMSError, KeyError):
        return None
    if channels == 4:
        return transform
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    probe = np.stack(np.meshgrid(*[levels] * channels), axis=-1).reshape(1, -1, channels)
    change = np.abs(np.asarray(transform.apply(_image(probe)), int) - probe).max()
    return transform if change > _SRGB_TOLERANCE else None


def _image(pixels: np.ndarray) -> Image.Image:
    height, width, channels = pixels.shape
    return Image.frombytes(_MODES[channels], (width, height), np.ascontiguousarray(pixels).data)
