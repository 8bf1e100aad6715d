"""`pack`, `train` and `eval` take or refuse the same sets, and see the same pixels."""

import imagecodecs
import numpy as np
import pytest

from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.data.images.fitting import decode
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.reader import Batches, Reader
from distgan.data.packing.pack import pack
from distgan.data.sources.registry import open_source
from distgan.evaluation import score
from tests.data.images.test_colour import P3
from tests.data.making import encoded, write_files, write_tar

pytestmark = pytest.mark.usefixtures("stand_in")
NOISE = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
GREY = NOISE[..., 0]


def deep(images, factor):
    return [bytes(imagecodecs.png_encode(image * np.uint16(factor))) for image in images]


def icons(level, images=GREY):
    return [encoded(np.dstack([np.full((8, 8, 3), level, np.uint8), image])) for image in images]


def shard(tmp_path, files):
    return write_tar(tmp_path / "in/data-0000.tar", {f"{n:04}.png": data for n, data in enumerate(files)}).parent


def sorted_images(images):
    return sorted(image.tobytes() for image in images)


ORDINARY = {
    "one dark frame": deep(GREY[:1], 3) + deep(GREY[1:], 250),
    "dark frames first": deep(GREY[:26], 3) + deep(GREY[26:], 250),
    "one dark 8-bit frame": [encoded(GREY[0] // 128), *map(encoded, GREY[1:])],
    "dark icons": icons(0),
    "a few white icons": icons(255, GREY[:3]) + icons(90, GREY[3:]),
    "profiles": [encoded(image, icc_profile=P3) for image in NOISE],
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_all_commands_see_the_same_pixels(tmp_path, kind):
    path = shard(tmp_path, ORDINARY[kind])
    pack(path, "out", 8)
    dataset = open_dataset(DataSettings(path=str(path)))
    trained, _ = Batches(Reader(dataset.shards), 8, dataset.spec.channels)(np.arange(len(NOISE)))
    assert sorted_images(trained) == sorted_images(map(decode, open_source("out").items()))
    result = score(path, "out")
    assert result["fid"] == pytest.approx(0, abs=1e-4)
    assert any("colour profiles" in note for note in result["notes"]) == (kind == "profiles")


FLATTENED = {
    "12 bits": (deep(GREY, 16), "--intensity-range 0,4095"),
    "14 bits and a black frame": (deep(GREY[:1], 0) + deep(GREY[1:], 64), "--intensity-range 0,16383"),
    "12 bits after 8": ([*map(encoded, GREY[:28]), *deep(GREY[28:], 16)], r"--intensity-range 0,4095"),
    "zeros and ones": (list(map(encoded, GREY // 128)), "--intensity-range 0,1`"),
    "four bits": (list(map(encoded, NOISE // 16)), "--intensity-range 0,15`"),
    "white icons": (icons(255), "transparency.*--bands 3"),
    "pale grey icons": ([encoded(np.dstack([GREY[0] // 64 + 245, image])) for image in GREY], "--bands 1"),
}


@pytest.mark.parametrize("kind", FLATTENED)
def test_all_commands_refuse_a_set_that_would_be_flattened(tmp_path, kind):
    files, remedy = FLATTENED[kind]
    path = shard(tmp_path, files)
    for command in (
        lambda: pack(path, "out", 8),
        lambda: open_dataset(DataSettings(path=str(path))),
        lambda: score(GREY[..., None], path),
    ):
        with pytest.raises(UserError, match=remedy):
            command()


def test_zeros_and_ones_take_a_range_that_leaves_other_images_alone():
    np.savez("in.npz", imgs=GREY // 128)
    expected = GREY[..., None] // 128 * np.uint8(255)
    pack("in.npz", "out", 8, intensity_range=(0, 1))
    assert sorted_images(map(decode, open_source("out").items())) == sorted_images(expected)
    assert score(expected, "in.npz", intensity_range=(0, 1))["fid"] == pytest.approx(0, abs=1e-4)
    assert score(GREY[..., None], GREY[..., None] / 255, intensity_range=(0, 1))["fid"] == pytest.approx(0, abs=1e-4)
    pack("in.npz", "dark", 8, intensity_range=(0, 255))
    assert score("dark", "in.npz", real_range=(0, 255))["fid"] == pytest.approx(0, abs=1e-4)


def test_the_shape_in_the_transparency_can_be_packed(tmp_path):
    pack(shard(tmp_path, icons(255)), "out", 8, bands=(3,))
    assert sorted_images(map(decode, open_source("out").items())) == sorted_images(GREY)


@pytest.mark.parametrize(("name", "count"), [("ingrid.jpg", 7), ("power-grid.jpg", 7), ("grid.png", 6)])
def test_a_photograph_with_grid_in_its_name_counts(tmp_path, name, count):
    names = [*(f"{letter}.png" for letter in "abcdef"), name]
    photos = write_files(tmp_path / "in", {name: encoded(NOISE[n].repeat(n + 1, 0)) for n, name in enumerate(names)})
    assert score(photos, NOISE, size=8)["count"] == count
