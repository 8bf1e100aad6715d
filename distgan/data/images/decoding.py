"""A file's bytes to the values that it stores, upright and at their own depth, with what it says they mean."""

import functools
import io
import math
import re
import struct
import warnings
from typing import Any

import imagecodecs
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from distgan.data.images import png
from distgan.data.images.colour import Stored, changes_colours, strips

MAX_PIXELS = 160_000_000
_JPEG = b"\xff\xd8\xff"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_DATA_LOSS = ("premature end", "bad huffman code", "bad arithmetic code")
_JPEG_PROFILE = b"ICC_PROFILE\0"
_SCAN, _APP1, _APP2 = 0xDA, 0xE1, 0xE2
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_TIFF_ALPHA: dict[tuple[int, ...], Any] = {(1,): "premultiplied", (2,): "straight"}

# MAX_PIXELS takes the place of Pillow's warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Editors leave profiles and histories of many megabytes, and Pillow's limit for each is one.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def read(data: bytes) -> Stored:
    """Any exception means damage."""
    if data.startswith(_TIFF):
        stored = _tiff(data)
    elif data.startswith(_JPEG):
        stored = _jpeg(data)
    else:
        values = png.decode(data, MAX_PIXELS)
        stored = None if values is None else Stored(values)
    return stored or _through_pillow(data)


def size_of(data: bytes) -> tuple[int, int]:
    """Height and width as they are stored, from the header where Pillow knows it."""
    return read(data).shape[:2] if data.startswith(_TIFF) else _open(data).size[::-1]


def from_pillow(image: Image.Image) -> Stored:
    """An image that someone else has opened."""
    stored = Stored(np.atleast_3d(np.asarray(image))) if image.mode.startswith("I") else _loaded(image)
    stored.profile = image.info.get("icc_profile")
    return stored


def _open(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
    except UnidentifiedImageError:
        raise ValueError("its format is not recognised" if data else "the file is empty") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
    _check_size(image.height, image.width)
    return image


@functools.cache
def _formats() -> tuple[str, ...]:
    """Raster formats only: Pillow would hand a PostScript file to an interpreter."""
    Image.init()
    wanted = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000", "TGA")
    return tuple(name for name in wanted if name in Image.OPEN)


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")


def _jpeg(data: bytes) -> Stored | None:
    """None leaves the file to Pillow. Asking a library for the header takes as long as decoding a small file."""
    at, height, width, channels, has_metadata, parts = 2, 0, 0, 0, False, []
    while at + 10 <= len(data) and data[at] == 0xFF and (marker := data[at + 1]) != _SCAN:
        start, at = at + 4, at + (1 if marker == 0xFF else 2 + (data[at + 2] << 8 | data[at + 3]))
        if marker in _FRAMES:
            height, width, channels = struct.unpack_from(">xHHB", data, start)
        elif marker == _APP1:  # the home of EXIF and XMP
            has_metadata = True
        elif marker == _APP2 and data.startswith(_JPEG_PROFILE, start):
            parts.append((data[start + 12], data[start + 14 : at]))  # its number and its content
    if channels not in (1, 3) or height * width > MAX_PIXELS:
        return None
    try:
        values = simplejpeg.decode_jpeg(data, "GRAY" if channels == 1 else "RGB")
    except (ValueError, KeyError) as error:
        # Pillow would fill in what is lost. Other complaints, such as stray bytes between segments, cost no pixels.
        if any(sign in str(error).lower() for sign in _JPEG_DATA_LOSS):
            raise
        return None
    profile = b"".join([part for _, part in sorted(parts)]) if parts else None
    return Stored(_upright(values, _orientation(_open(data))) if has_metadata else values, profile=profile)


def _tiff(data: bytes) -> Stored | None:
    """Pillow drops bits and bands and knows fewer compressions. It gets the colour models that only it converts."""
    import tifffile

    model = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        len(tiff.pages)  # only when it counts them does tifffile notice pages that link in a circle
        series = tiff.series[0]
        page = series.keyframe
        _check_size(page.imagelength, page.imagewidth)
        bands = math.prod(series.shape) // (page.imagelength * page.imagewidth)
        has_luma = page.photometric in (model.YCBCR, model.CIELAB, model.ICCLAB, model.ITULAB)
        colours = 3 if has_luma or page.photometric == model.RGB else 4 if page.photometric == model.SEPARATED else 1
        alpha = _TIFF_ALPHA.get(tuple(page.extrasamples)) if bands == colours + 1 else None
        is_picture = bands == colours + bool(alpha)
        is_indexed = page.photometric == model.PALETTE or page.bitspersample == 1
        if is_picture and (has_luma or is_indexed) and page.bitspersample <= 8:
            return None
        if has_luma and page.compression != tifffile.COMPRESSION.JPEG:
            raise ValueError(f"it is {model(page.photometric).name} of several pages or over 8 bits. Save it as RGB")
        if series.dtype.kind not in "biuf":
            raise ValueError(f"it holds {series.dtype} values. Save real numbers")
        if math.prod(series.shape) > 4 * MAX_PIXELS:
            raise ValueError(f"its {bands} bands are over the limit of {4 * MAX_PIXELS:,} values")
        values = np.moveaxis(series.asarray(), (series.axes.index("Y"), series.axes.index("X")), (0, 1))
        values = _upright(values.reshape(*values.shape[:2], bands), page.tags.valueof("Orientation", 1))
        if is_indexed and bands == 1 and page.colormap is not None:
            return Stored(page.colormap.T[values[..., 0]], profile=page.iccprofile)
        inks: dict[int, Any] = {model.MINISWHITE: "black", model.SEPARATED: "cmyk" if is_picture else None}
        # Where the tag is absent, `page.photometric` is MINISWHITE, which such a file's writer did not mean.
        stored = Stored(values, inks.get(page.tags.valueof("PhotometricInterpretation")), alpha, page.iccprofile)
        bits = page.bitspersample
        return _declare(stored, 2**bits - 1) if isinstance(bits, int) and bits < 64 else stored


def _through_pillow(data: bytes) -> Stored:
    """Of PNG, Netpbm and JPEG 2000 files of more than 8 bits it reads only the header, as it would drop the rest."""
    image = _open(data)
    if image.format == "JPEG2000" and image.mode not in ("P", "PA"):
        return _jpeg_2000(image, data)
    if image.format == "PPM" and (deep := _deep_netpbm(image, data)):
        return deep
    stored = _with_alpha(imagecodecs.png_decode(data)) if image.format == "PNG" and data[24] == 16 else _loaded(image)
    # Pillow turns a TIFF file as it loads it, and then forgets the tag.
    stored.values = _upright(stored.values, _orientation(image))
    stored.profile = image.info.get("icc_profile")
    return stored


def _loaded(image: Image.Image) -> Stored:
    if image.mode in ("CMYK", "F"):
        mode = image.mode
    else:
        mode = ("L" if _is_grey(image) else "RGB") + "A" * image.has_transparency_data
    if len(parts := list(strips(image.height, image.width))) == 1:
        values = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    else:
        values = np.empty((image.height, image.width, Image.getmodebands(mode)), "f4" if mode == "F" else "u1")
        for rows in parts:
            values[rows] = np.atleast_3d(np.asarray(image.crop((0, rows.start, image.width, rows.stop)).convert(mode)))
    return Stored(values, ink="cmyk") if mode == "CMYK" else _with_alpha(values)


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3] and not changes_colours(image.info.get("icc_profile"), 3)
    return image.mode in ("1", "L", "LA")


def _deep_netpbm(image: Any, data: bytes) -> Stored | None:
    ((decoder, _, start, arguments),) = image.tile
    maximum = 65535 if arguments == "I;16B" else arguments[-1]
    if not isinstance(maximum, int) or maximum <= 255:
        return None
    shape = (image.height, image.width, len(image.getbands()))
    if decoder == "ppm_plain":
        values = np.fromstring(re.sub(rb"#.*", b"", data[start:]), np.uint16, sep=" ")[: math.prod(shape)]
    else:
        values = np.frombuffer(data, ">u2", math.prod(shape), start).astype(np.uint16)
    return _declare(Stored(values.reshape(shape)), maximum)


def _jpeg_2000(image: Image.Image, data: bytes) -> Stored:
    values = imagecodecs.jpeg2k_decode(data)  # it applies a profile itself
    start = 0 if data.startswith(_JPEG_2000_START) else data.index(b"jp2c")
    bits = data[data.index(_JPEG_2000_START, start) + 42] % 128 + 1  # the first component's, in the SIZ segment
    return _declare(Stored(values, ink="cmyk") if image.mode == "CMYK" else _with_alpha(values), 2**bits - 1)


def _with_alpha(values: np.ndarray) -> Stored:
    values = np.atleast_3d(values)
    return Stored(values, alpha="straight" if values.shape[2] in (2, 4) else None)


def _declare(stored: Stored, maximum: int) -> Stored:
    if stored.values.dtype.kind == "u" and maximum < stored.full:
        stored.maximum = maximum
    return stored


def _orientation(image: Image.Image) -> int:
    if not any("exif" in key or "xmp" in key for key in map(str, image.info)):  # asking Pillow is slow
        return 1
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1  # viewers show an image with broken EXIF as it is stored


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values
