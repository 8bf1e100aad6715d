"""What a file's values mean, against libvips and against values worked out from the formats' definitions."""

import io
import struct
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import pyvips
from PIL import Image, ImageCms, PngImagePlugin

from distgan.core.errors import UserError
from distgan.data.images import colour
from distgan.data.images.fitting import fit
from distgan.data.sources.items import DamagedImage
from tests.data.images.test_images import COLOUR, GREY, pixels, tiff
from tests.data.making import encoded

ALPHA = COLOUR[::-1, :, :1]
RGBA = np.dstack([COLOUR, ALPHA])
INKS = np.dstack([COLOUR, ALPHA // 2])


def wide(values):
    return values * np.uint16(257)


def vips_profile(name):
    return pyvips.Image.new_from_array(COLOUR, interpretation="srgb").icc_transform(name).get("icc-profile-data")


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
P3, PRESS = vips_profile("p3"), vips_profile("cmyk")
LINEAR_GREY = imagecodecs.cms_profile("gray", gamma=1.0)


def with_chunk(png, kind, body):
    return png[:33] + struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) + png[33:]


def deep_png(values, profile):
    return with_chunk(bytes(imagecodecs.png_encode(wide(values))), b"iCCP", b"p\0\0" + zlib.compress(profile))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def by_libvips(data):
    image = pyvips.Image.new_from_buffer(data, "").autorot()
    if image.get_typeof("icc-profile-data"):
        image = image.icc_transform("srgb", embedded=True, intent="perceptual", depth=8)
    else:
        image = image.colourspace("srgb")
    return (image.flatten(background=255) if image.hasalpha() else image).numpy().astype(int)


FILES = {
    "png with a profile": encoded(COLOUR, icc_profile=P3),
    "jpeg with a profile": encoded(COLOUR, "JPEG", icc_profile=P3, subsampling=0),
    "turned jpeg with a profile": encoded(COLOUR, "JPEG", icc_profile=P3, subsampling=0, exif=exif(6)),
    "jpeg with a profile in parts": encoded(COLOUR, "JPEG", icc_profile=P3.ljust(150_000, b"\0"), subsampling=0),
    "webp with a profile": encoded(COLOUR, "WEBP", lossless=True, icc_profile=P3),
    "tiff with a profile": tiff(COLOUR, photometric="rgb", iccprofile=P3),
    "palette with a profile": encoded(Image.fromarray(COLOUR).quantize(64), icc_profile=P3),
    "rgba with a profile": encoded(RGBA, icc_profile=P3),
    "cmyk jpeg with a profile": encoded(Image.frombytes("CMYK", (40, 24), INKS.tobytes()), "JPEG", icc_profile=PRESS),
    "cmyk tiff with a profile": tiff(INKS, photometric="separated", iccprofile=PRESS),
    "16-bit cmyk with a profile": tiff(wide(INKS), photometric="separated", iccprofile=PRESS),
    "rgba tiff": tiff(RGBA, photometric="rgb", extrasamples=["unassalpha"]),
    "16-bit rgba png": bytes(imagecodecs.png_encode(wide(RGBA))),
    "grey with alpha": encoded(np.dstack([GREY, ALPHA])),
    "palette with alpha": encoded(Image.fromarray(RGBA).quantize(64)),
    "palette tiff": encoded(Image.fromarray(COLOUR).quantize(64), "TIFF"),
    "white is zero": tiff(GREY[..., 0], photometric="miniswhite"),
    "white is zero in one bit": tiff(GREY[..., 0] > 99, photometric="miniswhite"),
    "white is zero in two bits": tiff(GREY[..., 0] >> 6, photometric="miniswhite", bitspersample=2),
    "four bits": tiff(GREY[..., 0] >> 4, bitspersample=4),
    "fax": encoded(GREY[..., 0] > 99, "TIFF", compression="group4"),
    "planar tiff": tiff(COLOUR.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "jpeg in tiff": tiff(COLOUR, photometric="rgb", compression="jpeg", subsampling=(1, 1)),
    "rgb jpeg in tiff": encoded(COLOUR, "TIFF", compression="jpeg"),
    "turned 16-bit tiff": tiff(wide(COLOUR), photometric="rgb", extratags=[(274, "H", 1, 7)]),
}


@pytest.mark.parametrize("kind", FILES)
def test_colours_equal_those_of_libvips(kind):
    assert np.abs(pixels(FILES[kind]) - by_libvips(FILES[kind])).max() <= 2


def netpbm(values, maximum, plain=False):
    magic = {1: 5, 3: 6}[values.shape[2]] - 3 * plain
    body = b" # note\n".join(b"%d" % v for v in values.ravel()) if plain else values.astype(">u2").tobytes()
    return b"P%d\n# made by a camera\n40 24\n%d\n" % (magic, maximum) + body


def jp2(values, bits, **options):
    return imagecodecs.jpeg2k_encode(values, bitspersample=bits, reversible=True, **options)


def up_to(maximum, values=COLOUR):
    return (values / 255 * maximum).round().astype(np.uint16)


def srgb_curve(light):
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


FROM_P3 = by_libvips(FILES["png with a profile"])  # in 16 bits and in grey, libvips is off by 10 in the shadows
OVER_WHITE = 255 + (COLOUR - 255.0) * ALPHA / 255
PREMULTIPLIED = np.dstack([COLOUR / 255 * ALPHA, ALPHA]) / 255
INKED = (255 - INKS[..., :3]) * (1 - INKS[..., 3:] / 255)
ASSOCIATED = {"photometric": "rgb", "extrasamples": ["assocalpha"]}
LOOKUP = np.random.default_rng(3).integers(0, 256, (3, 65536), np.uint8)
DEFINED = {
    "linear grey": (encoded(GREY[..., 0], icc_profile=LINEAR_GREY), None, srgb_curve(GREY / 255)),
    "16-bit linear grey": (tiff(GREY[..., 0] * np.uint16(9), iccprofile=LINEAR_GREY), None, srgb_curve(GREY / 7282)),
    "16-bit png with a profile": (deep_png(COLOUR, P3), None, FROM_P3),
    "16-bit tiff with a profile": (tiff(wide(COLOUR), photometric="rgb", iccprofile=P3), None, FROM_P3),
    "premultiplied": (tiff(up_to(255, PREMULTIPLIED * 255).astype(np.uint8), **ASSOCIATED), None, OVER_WHITE),
    "16-bit premultiplied": (tiff(up_to(65535, PREMULTIPLIED * 255), **ASSOCIATED), None, OVER_WHITE),
    "float premultiplied": (tiff(PREMULTIPLIED.astype("f4"), **ASSOCIATED), (0, 1), OVER_WHITE),
    "float white is zero": (tiff(GREY[..., 0] / np.float32(2.55), photometric="miniswhite"), (0, 100), 255 - GREY),
    "signed white is zero": (tiff(GREY[..., 0] - np.int16(9), photometric="miniswhite"), (-9, 246), 255 - GREY),
    "12 of 16 bits, white is zero": (tiff(up_to(4095, GREY[..., 0]), photometric="miniswhite"), (0, 4095), 255 - GREY),
    "12 bits, white is zero": (tiff(up_to(4095, GREY[..., 0]), photometric=0, bitspersample=12), None, 255 - GREY),
    "no word on polarity": (tiff(GREY[..., 0]).replace(b"\6\1\3\0", b"\7\1\3\0", 1), None, GREY),
    "16-bit cmyk": (tiff(wide(INKS), photometric="separated"), None, INKED),
    "float cmyk": (tiff(INKS / np.float32(255), photometric="separated"), (0, 1), INKED),
    "cmyk with alpha": (
        tiff(np.dstack([INKS, ALPHA]), photometric="separated", planarconfig="contig", extrasamples=["unassalpha"]),
        None,
        255 + (INKED - 255) * ALPHA / 255,
    ),
    "16-bit palette": (
        tiff(wide(GREY[..., 0]), photometric="palette", colormap=wide(LOOKUP)),
        None,
        LOOKUP.T[wide(GREY[..., 0])],
    ),
    "ppm of 12 in 16 bits": (netpbm(up_to(4095), 65535), (0, 4095), COLOUR),
    "ppm up to 1000": (netpbm(up_to(1000), 1000), None, COLOUR),
    "plain ppm": (netpbm(up_to(1023), 1023, plain=True), None, COLOUR),
    "pgm with a range in its own units": (netpbm(up_to(2000, GREY), 4095), (0, 2000), GREY),
    "8-bit jpeg 2000": (jp2(COLOUR, 8), None, COLOUR),
    "4-bit jpeg 2000": (jp2(GREY[..., 0] >> 4, 4), None, (GREY >> 4) * 17),
    "10-bit grey jpeg 2000": (jp2(up_to(1023, GREY[..., 0]), 10), None, GREY),
    "12-bit jpeg 2000": (jp2(up_to(4095), 12), None, COLOUR),
    "12-bit jpeg 2000 with a range": (jp2(up_to(2000), 12, codecformat="j2k"), (0, 2000), COLOUR),
    "16-bit jpeg 2000 with alpha": (jp2(wide(RGBA), 16), None, OVER_WHITE),
    "signed jpeg 2000": (jp2(GREY[..., 0] - np.int16(99), 12), (-99, 156), GREY),
    **{
        f"{name} tiff": (tiff(COLOUR, photometric="rgb", compression=name, compressionargs=options), None, COLOUR)
        for name, options in {"webp": {"lossless": True}, "zstd": {}, "png": {}, "lerc": {}}.items()
    },
}


@pytest.mark.parametrize("kind", DEFINED)
def test_values_mean_what_the_format_defines(kind):
    data, bounds, expected = DEFINED[kind]
    np.testing.assert_allclose(pixels(data, bounds), expected.astype(float), atol=1.3)
    assert pixels(data, bounds).shape == expected.shape


@pytest.mark.parametrize("kind", ["ppm up to 1000", "plain ppm", "12-bit jpeg 2000", "8-bit jpeg 2000", "zstd tiff"])
def test_a_cut_file_is_damaged(kind):
    with pytest.raises(DamagedImage):
        pixels(DEFINED[kind][0][:-300])


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize(
    "profile",
    [SRGB, vips_profile("srgb"), SRGB.ljust(2**21, b"\0"), b"broken", LINEAR_GREY, PRESS],
    ids=["sRGB", "compact sRGB", "large", "broken", "for grey", "for inks"],
)
def test_srgb_and_unfit_profiles_change_no_value(kind, profile):
    np.testing.assert_array_equal(pixels(encoded(COLOUR, kind, icc_profile=profile)), pixels(encoded(COLOUR, kind)))


def test_a_long_history_is_no_damage():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<edit/>" * 400_000, zip=True)
    np.testing.assert_array_equal(pixels(encoded(COLOUR, pnginfo=notes)), COLOUR)


@pytest.mark.parametrize(
    "data",
    [tiff(RGBA, photometric="rgb"), tiff(RGBA, **ASSOCIATED), tiff(wide(RGBA), photometric="rgb"), encoded(RGBA)],
    ids=["tiff", "marked as premultiplied", "16 bits", "png"],
)
def test_a_band_that_is_marked_as_alpha_can_be_chosen(data):
    np.testing.assert_array_equal(pixels(data, None, (0, 1, 2)), COLOUR)
    np.testing.assert_array_equal(pixels(data, None, (3, 0, 1)), RGBA[..., [3, 0, 1]])
    with pytest.raises(UserError, match="has 4 band"):
        pixels(data, None, (4,))


@pytest.mark.parametrize("bits", [8, 16])
def test_bands_of_inks_are_red_green_and_blue(bits):
    data = tiff(INKS if bits == 8 else wide(INKS), photometric="separated")
    np.testing.assert_allclose(pixels(data, None, (2, 1, 0)), INKED[..., ::-1], atol=1)


@pytest.mark.parametrize("kind", ["rgba with a profile", "palette with alpha", "16-bit cmyk with a profile"])
def test_strips_change_no_value(kind, monkeypatch):
    whole = pixels(FILES[kind])
    fitted = fit(whole, 9, 3)
    monkeypatch.setattr(colour, "_STRIP_PIXELS", 200)
    np.testing.assert_array_equal(pixels(FILES[kind]), whole)
    np.testing.assert_array_equal(fit(whole, 9, 3), fitted)


def test_a_large_image_needs_under_twice_its_size(monkeypatch):
    monkeypatch.setattr(colour, "_STRIP_PIXELS", 2**13)
    Image.new("RGBA", (1000, 1000), (200, 100, 50, 128)).save(file := io.BytesIO(), "PNG")
    tracemalloc.start()
    fit(pixels(file.getvalue()), 8, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 4e6


def test_tiff_pages_that_link_in_a_circle_come_to_an_end():
    data = bytearray(encoded(np.full((8, 8), 99, np.uint8), "TIFF"))
    (first,) = struct.unpack_from("<I", data, 4)
    (tags,) = struct.unpack_from("<H", data, first)
    struct.pack_into("<I", data, first + 2 + 12 * tags, first)
    assert (pixels(bytes(data)) == 99).all()
