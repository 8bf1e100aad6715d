import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from distgan.core.errors import UserError
from distgan.data.images import fitting as images
from distgan.data.images import png
from distgan.data.images.fitting import decode, fit
from distgan.data.packing.pack import pack
from distgan.data.sources.items import DamagedImage, InMemory, Item
from distgan.data.sources.registry import open_source
from tests.data.making import encoded, write_files

COLOUR = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GREY = COLOUR[..., :1].copy()


def pixels(data, *options):
    return decode(Item("a.b.JPEG", 0, InMemory(data)), *options)


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


SAME_PIXELS = {
    "png": (encoded(COLOUR), COLOUR),
    "fast png": (encoded(COLOUR, compress_level=1), COLOUR),
    "bmp": (encoded(COLOUR, "BMP"), COLOUR),
    "webp": (encoded(COLOUR, "WEBP", lossless=True), COLOUR),
    "lzw tiff": (encoded(COLOUR, "TIFF", compression="tiff_lzw"), COLOUR),
    "cmyk tiff": (encoded(Image.fromarray(COLOUR).convert("CMYK"), "TIFF"), COLOUR),
    "opaque rgba": (encoded(Image.fromarray(COLOUR).convert("RGBA")), COLOUR),
    "rgba tiff": (encoded(Image.fromarray(COLOUR).convert("RGBA"), "TIFF"), COLOUR),
    "grey": (encoded(GREY[..., 0]), GREY),
    "grey palette": (encoded(Image.fromarray(GREY[..., 0]).convert("P")), GREY),
    "grey gif": (encoded(GREY[..., 0], "GIF"), GREY),
    "grey with alpha": (encoded(Image.fromarray(GREY[..., 0]).convert("LA")), GREY),
    "one bit": (encoded(GREY[..., 0] > 127), (GREY > 127) * 255),
    "16-bit grey png": (encoded(GREY[..., 0] * np.uint16(257)), GREY),
    "16-bit pgm": (encoded(GREY[..., 0] * np.uint16(257), "PPM"), GREY),
    "16-bit colour png": (bytes(imagecodecs.png_encode(COLOUR * np.uint16(257))), COLOUR),
    "16-bit big-endian tiff": (tiff(COLOUR * np.uint16(257), byteorder=">", photometric="rgb"), COLOUR),
    "16-bit inverted tiff": (tiff(65535 - GREY[..., 0] * np.uint16(257), photometric="miniswhite"), GREY),
    "dark 16-bit": (encoded(GREY[..., 0] // 32 * np.uint16(257)), GREY // 32),
}


@pytest.mark.parametrize("kind", SAME_PIXELS)
def test_formats_give_the_same_pixels(kind):
    data, expected = SAME_PIXELS[kind]
    assert pixels(data).dtype == np.uint8
    np.testing.assert_array_equal(pixels(data), expected)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {}), ("RGB", {"progressive": True}), ("L", {}), ("CMYK", {}), ("CMYK", {"icc_profile": b"broken"})],
)
def test_jpeg_equals_pillow(mode, options):
    data = encoded(Image.fromarray(COLOUR).convert(mode), "JPEG", **options)
    expected = Image.open(io.BytesIO(data)).convert("L" if mode == "L" else "RGB")
    np.testing.assert_array_equal(pixels(data), np.atleast_3d(expected))


@pytest.mark.parametrize("extra", [b"\xff\xff", b"stray"])
def test_bytes_between_the_segments_of_a_jpeg_change_nothing(extra):
    data = encoded(COLOUR, "JPEG")
    np.testing.assert_array_equal(pixels(data[:20] + extra + data[20:]), pixels(data))


def test_transparency_lies_over_white():
    image = Image.fromarray(np.dstack([COLOUR, COLOUR[::-1, :, 0]]))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    np.testing.assert_allclose(pixels(encoded(image)), np.asarray(expected).astype(int), atol=1)
    palette = Image.fromarray(COLOUR).quantize(8)
    assert (pixels(encoded(palette, transparency=3))[np.asarray(palette) == 3] == 255).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(COLOUR, kind, exif=exif)
    np.testing.assert_array_equal(pixels(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "own"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.9])
def test_a_cut_file_is_named(kind, kept):
    data = png.encode(COLOUR) if kind == "own" else encoded(COLOUR, kind)
    with pytest.raises(DamagedImage, match=r"a\.b\.JPEG"):
        pixels(data[: int(len(data) * kept)])


def test_a_jpeg_that_lost_its_middle_is_named():
    data = encoded(COLOUR, "JPEG", quality=95)
    with pytest.raises(DamagedImage):
        pixels(data[: len(data) * 2 // 3] + data[-2:])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = encoded(COLOUR)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(DamagedImage, match="limit of 160,000,000 pixels"):
        pixels(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("shape", [(1, 1, 1), (8, 8, 3), (53, 53, 3), (100, 100, 1), (128, 128, 3)])
@pytest.mark.parametrize("compress", [False, True])
def test_own_png_is_standard(shape, compress):
    values = np.random.default_rng(1).integers(0, 256, shape, np.uint8)
    data = png.encode(values, compress)
    Image.open(io.BytesIO(data)).verify()
    np.testing.assert_array_equal(np.atleast_3d(Image.open(io.BytesIO(data))), values)
    np.testing.assert_array_equal(png.decode(data, 10**6), values)


@pytest.mark.parametrize("simd", [False, images._HAS_SIMD_RESIZER])
@pytest.mark.parametrize(("source", "size"), [(COLOUR, 8), (COLOUR, 24), (COLOUR, 50), (GREY.swapaxes(0, 1), 10)])
def test_fit_is_pillows_bicubic_of_the_centre(monkeypatch, simd, source, size):
    monkeypatch.setattr(images, "_HAS_SIMD_RESIZER", simd)
    centre = source[:, 8:32] if source.shape[0] == 24 else source[8:32]
    expected = Image.fromarray(centre.squeeze()).resize((size, size), Image.Resampling.BICUBIC).convert("RGB")
    np.testing.assert_allclose(fit(source, size, 3), np.asarray(expected).astype(int), atol=2)


TWELVE_BITS = np.random.default_rng(2).integers(0, 4096, (16, 16, 5), np.uint16)


@pytest.mark.parametrize(
    ("data", "option"),
    [
        (encoded(TWELVE_BITS[..., 0]), "--intensity-range 0,4095"),
        (tiff(TWELVE_BITS[..., 0] * 4), "--intensity-range 0,16383"),
        (bytes(imagecodecs.png_encode(TWELVE_BITS[..., :3].copy())), "--intensity-range 0,4095"),
        (tiff(TWELVE_BITS[..., 0].astype(np.float32)), "--intensity-range"),
        (tiff(TWELVE_BITS[..., 0].astype(np.int16)), "--intensity-range"),
        (tiff(TWELVE_BITS, photometric="minisblack", planarconfig="contig"), "--bands"),
        (tiff(TWELVE_BITS[..., :4].astype(np.uint8), photometric="rgb", extrasamples=["unspecified"]), "--bands"),
    ],
    ids=["12 bits", "14 bits", "12-bit colour", "float", "signed", "five bands", "infrared"],
)
def test_scientific_images_are_not_flattened(tmp_path, data, option):
    with pytest.raises(UserError, match=option):
        pack(write_files(tmp_path / "in", {"a.tif": data}), tmp_path / "out", 16)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("layout", ["contig", "separate", "pages"])
def test_range_and_bands_are_recorded_and_applied_once(tmp_path, layout):
    values = TWELVE_BITS if layout == "contig" else TWELVE_BITS.transpose(2, 0, 1)
    data = tiff(values, photometric="minisblack", planarconfig=None if layout == "pages" else layout, compression="lzw")
    pack(
        write_files(tmp_path / "in", {"a.tif": data}),
        tmp_path / "out",
        16,
        intensity_range=(1000, 3000),
        bands=(4, 0, 2),
    )
    source = open_source(tmp_path / "out")
    assert (source.spec.intensity_range, source.spec.bands) == ((1000, 3000), (4, 0, 2))
    expected = ((TWELVE_BITS[..., [4, 0, 2]] - 1000.0) * 255 / 2000).clip(0, 255)
    np.testing.assert_allclose(decode(next(source.items()), (1000, 3000), (4, 0, 2)), expected, atol=0.501)
    np.testing.assert_allclose(pixels(data, (1000, 3000), (4, 0, 2)), expected, atol=0.501)
