"""The codecs, the resizer and the checksum of `distgan.data`, each beside its best alternative.

Prints the table in docs/packing.md: microseconds of CPU time for one image.
"""

import io
import tempfile
import time
import timeit
import zlib
from collections.abc import Callable
from pathlib import Path

import imagecodecs
import numpy as np
import xxhash
from PIL import Image, ImageOps

from distgan.bench.data import make_photos
from distgan.data.images import decoding
from distgan.data.images.fitting import fit
from distgan.data.packing.staging import encode

Work = Callable[[], object]


def jobs(photo: np.ndarray, size: int) -> dict[str, tuple[Work, Work]]:
    pixels, picture = np.ascontiguousarray(fit(photo, size, 3)), Image.fromarray(photo)
    raw, png, jpg = encode(pixels, "raw"), encode(pixels, "png"), encode(pixels, "jpg")

    def reading(data: bytes) -> Work:
        return lambda: np.ascontiguousarray(decoding.read(data).values)

    return {
        "reading raw; libspng": (reading(raw), lambda: imagecodecs.spng_decode(raw)),
        "reading png; libspng": (reading(png), lambda: imagecodecs.spng_decode(png)),
        "writing png; libpng": (
            lambda: encode(pixels, "png"),
            lambda: imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.UP),
        ),
        "reading jpg; Pillow": (reading(jpg), lambda: np.asarray(Image.open(io.BytesIO(jpg)))),
        "resizing; Pillow": (lambda: fit(photo, size, 3), lambda: ImageOps.fit(picture, (size, size))),
        "checksum; CRC-32": (lambda: xxhash.xxh3_64_intdigest(raw), lambda: zlib.crc32(raw)),
    }


def microseconds(work: Work) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=50, repeat=5)) / 50 * 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        photo = decoding.read(next(make_photos(Path(folder), 1).glob("*/*")).read_bytes()).values
    for size in (32, 128, 256):
        for name, (ours, theirs) in jobs(photo, size).items():
            print(f"{size:4} {name:22} {microseconds(ours):8,.1f} {microseconds(theirs):8,.1f}")
