"""A file's bytes to the values that it stores, upright and at their own depth."""

import functools
import io
import math
import struct
import warnings
from contextlib import suppress

import imagecodecs
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from distgan.data import png

MAX_PIXELS = 160_000_000
_JPEG = b"\xff\xd8\xff"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_DATA_LOSS = ("premature end", "bad huffman code", "bad arithmetic code")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")

# MAX_PIXELS takes the place of Pillow's warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def stored_values(data: bytes) -> np.ndarray:
    """HWC. Transparency is laid over white, so more than three channels are bands. Any exception means damage."""
    if data.startswith(_TIFF):
        values = _scientific_tiff(data)
    elif data.startswith(_JPEG):
        values = _jpeg(data)
    else:
        values = png.decode(data, MAX_PIXELS)
    return _through_pillow(data) if values is None else values


def over_white(values: np.ndarray) -> np.ndarray:
    """Drop the last channel, which is alpha."""
    white = np.iinfo(values.dtype).max if values.dtype.kind == "u" else 1.0
    colour, alpha = values[..., :-1], values[..., -1:]
    if alpha.min() == white:
        return colour
    blend = white + (colour.astype(np.float32) - white) * (alpha / np.float32(white))
    return (blend.round() if values.dtype.kind == "u" else blend).astype(values.dtype)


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


def _jpeg(data: bytes) -> np.ndarray | None:
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours in ("CMYK", "YCCK") or height * width > MAX_PIXELS:
            return None
        values = simplejpeg.decode_jpeg(data, "GRAY" if colours == "Gray" else "RGB")
    except (ValueError, KeyError) as error:
        # Pillow would fill in what is lost. Other complaints, such as stray bytes between segments, cost no pixels.
        if any(sign in str(error).lower() for sign in _JPEG_DATA_LOSS):
            raise
        return None
    return _upright(values, _orientation(_open(data))) if _has_metadata(data) else values


def _has_metadata(jpeg: bytes) -> bool:
    """Whether an APP1 segment, the home of EXIF and XMP, comes before the pixels."""
    at = 2
    while jpeg[at] == 0xFF and jpeg[at + 1] not in (0xE1, 0xDA, 0xFF):
        at += 2 + struct.unpack_from(">H", jpeg, at + 2)[0]
    return jpeg[at + 1] != 0xDA


def _scientific_tiff(data: bytes) -> np.ndarray | None:
    """Pillow drops bits and bands, so it gets only the ordinary TIFF files."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        series, page = tiff.series[0], tiff.pages.first
        _check_size(page.imagelength, page.imagewidth)
        has_alpha = tuple(page.extrasamples) in ((1,), (2,))
        bands = math.prod(series.shape) // (page.imagelength * page.imagewidth)
        colours = {0: 1, 1: 1, 3: 1, 5: 4}.get(page.photometric, 3)
        if page.bitspersample <= 8 and page.sampleformat == 1 and bands == colours + has_alpha:
            return None
        if math.prod(series.shape) > 4 * MAX_PIXELS:
            raise ValueError(f"its {bands} bands are over the limit of {4 * MAX_PIXELS:,} values")
        values = np.moveaxis(series.asarray(), (series.axes.index("Y"), series.axes.index("X")), (0, 1))
        values = values.reshape(page.imagelength, page.imagewidth, bands)
        if page.photometric == 0 and values.dtype.kind == "u":
            values = 2**page.bitspersample - 1 - values
        values = over_white(values) if has_alpha and bands in (2, 4) else values
        return _upright(values, page.tags.valueof("Orientation", 1))


def _through_pillow(data: bytes) -> np.ndarray:
    image = _open(data)
    if image.format == "PNG" and data[24] == 16:
        values = np.atleast_3d(imagecodecs.png_decode(data))  # Pillow keeps 8 bits of each colour
        values = over_white(values) if values.shape[2] in (2, 4) else values
    elif image.mode in _DEEP_MODES:
        values = np.atleast_3d(np.asarray(image))
        values = values.astype(np.uint16) if image.format == "PPM" and image.mode == "I" else values
    else:
        values = _eight_bits(image)
    # Pillow turns a TIFF file as it loads it, and then forgets the tag.
    return _upright(values, _orientation(image))


def _eight_bits(image: Image.Image) -> np.ndarray:
    mode = "L" if _is_grey(image) else "RGB"
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that does not fit
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode=mode) or image
    if image.has_transparency_data:
        return over_white(np.asarray(image.convert(mode + "A")))
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return image.mode in ("1", "L", "LA", *_DEEP_MODES)


def _orientation(image: Image.Image) -> int:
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
