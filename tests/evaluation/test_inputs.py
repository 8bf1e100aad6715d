"""Images as users have them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from distgan.core.errors import UserError
from distgan.data.packing.pack import pack
from distgan.evaluation import Sampler, score
from distgan.evaluation.tables import describe
from tests.evaluation.making import notes, pixels, write

pytestmark = pytest.mark.usefixtures("stand_in")

REAL = pixels(30, seed=9)
GREY = pixels(12, channels=1)


def fid(generated, real=REAL, **options):
    return score(generated, real, **options)["fid"]


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("{}.BMP", lambda image: image.convert("RGB")),
        ("{}.Tif", lambda image: image.convert("RGB")),
        ("{}.WEBP", lambda image: image.convert("RGB")),
        ("{}.png", lambda image: image.convert("RGBA")),
        ("{}.png", lambda image: image.convert("P")),
        ("{}.png", lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 257)),
        ("a [1]/b.c/é/{}.v1.PNG", lambda image: image),
    ],
)
def test_the_same_pixels_score_the_same(name, convert):
    for index, image in enumerate(GREY):
        path = Path("set", name.format(index))
        path.parent.mkdir(parents=True, exist_ok=True)
        convert(Image.fromarray(image[..., 0])).save(path, lossless=True)
    for spelling in ("set", "./set/", Path("set").resolve()):
        assert fid(spelling) == pytest.approx(fid(GREY), rel=1e-6)


def test_images_at_every_depth_all_count():
    write("set", GREY, classes=["", "a", "a/b", *["c"] * 9])
    result = score("set", REAL)
    assert (result["count"], result["fid"]) == (12, pytest.approx(fid(GREY)))


def test_every_container_gives_the_same_score():
    images, classes = pixels(12), ["ant", "bee"] * 6
    write("set", images, classes)
    pack("set", Path("shards"), 32, workers=0)
    np.savez("set.npz", images, np.arange(12) % 2)
    containers = ["set", "shards", "set.npz", *(shutil.make_archive("set", kind, "set") for kind in ("zip", "gztar"))]
    in_memory = [torch.from_numpy(images).permute(0, 3, 1, 2), (images, classes)]
    for container in containers + in_memory:
        assert fid(container) == pytest.approx(fid(images), rel=1e-6)
        assert fid(REAL, container) == pytest.approx(fid(images), rel=1e-6)


def test_worker_processes_give_the_same_score():
    pack(write("set", pixels(30)), Path("shards"), 32, workers=0)
    for container in ("set", "shards"):
        assert fid(container, workers=2) == fid(container)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_image_is_named(workers):
    path = Path(write("set", pixels(40)), "033.png")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=r"'set'.*033\.png"):
        fid("set", workers=workers)


def test_different_sizes_need_a_size_which_is_recorded():
    large = pixels(30, seed=9, shape=(64, 64))
    with pytest.raises(UserError, match=r"32×32.*64×64.*--size 32"):
        fid(pixels(12), large)
    with pytest.raises(UserError, match=r"mixed sizes.*--size 32"):
        fid(pixels(12), write("photos", [pixels(1, n, (32 + 8 * n, 64))[0] for n in range(5)]))
    assert score(pixels(12), large, size=32)["size"] == 32
    assert score(pixels(12), large, any_size=True)["size"] == "32 against 64"
    assert score(pixels(9, shape=(16, 64)), pixels(9, 1, shape=(16, 64)))["size"] == "64×16"


@pytest.mark.parametrize("where", ["grid.png", "ant/grid.png", "sheet.png"])
@pytest.mark.parametrize("size", [None, 32])
def test_a_stray_grid_is_reported_and_left_out(where, size):
    clean = score(write("set", pixels(12), ["ant", "bee"] * 6), REAL, size=size)
    Image.fromarray(pixels(1, shape=(64, 128))[0]).save(Path("set", where))
    result = score("set", REAL, size=size)
    assert (result["fid"], result["count"]) == (clean["fid"], 12)
    assert where in notes(result)


def test_a_name_with_the_letters_of_grid_is_an_image():
    photos = [pixels(1, n, (32 + n, 32))[0] for n in range(7)]
    write("set", photos[:6], ["ant", "bee"] * 3)
    Image.fromarray(photos[6]).save("set/ingrid.png")
    assert score("set", REAL, size=32)["count"] == 7


def test_any_other_odd_image_is_named():
    write("set", [*pixels(40), pixels(1, shape=(64, 128))[0]])
    with pytest.raises(UserError, match=r"040\.png.*128×64.*--size"):
        fid("set")
    assert "040.png" in notes(score("set", REAL, size=32))
    assert score("set", REAL, any_size=True)["size"] == "mixed against 32"


def test_pictures_of_grids_are_no_strays():
    for path in list(Path(write("set", pixels(12))).iterdir())[:5]:
        path.rename(path.with_stem(f"grid_{path.stem}"))
    assert score("set", REAL)["count"] == 12


def test_duplicates_and_copies_are_reported():
    images = pixels(12)
    images[7], images[9] = images[2], REAL[0]
    result = score(write("set", images), REAL)
    assert "1 duplicate(s) among its 12 images, all counted: '007.png' equals '002.png'" in notes(result)
    assert "1 of the generated images equal real ones" in notes(result)
    assert "biased" in notes(result)


def test_floats_need_their_range():
    images = pixels(12)
    np.savez("floats.npz", images / 127.5 - 1)
    for floats in ("floats.npz", torch.from_numpy(images / 127.5 - 1).float()):
        with pytest.raises(UserError, match="range"):
            fid(floats)
        assert fid(floats, intensity_range=(-1, 1)) == fid(images)
    assert "Check that the declared range" in notes(score(images / 255, REAL, intensity_range=(-1, 1)))
    assert "Check that the declared range" in notes(score(images / 1.0, REAL, intensity_range=(0, 1)))


def test_each_side_can_have_its_own_range_and_bands():
    images, deep = pixels(12), REAL[..., ::-1].astype(np.uint16) * 16
    with pytest.raises(UserError, match="--real-range"):
        fid(images / 255, deep, intensity_range=(0, 1))
    assert fid(images / 255, deep, intensity_range=(0, 1), real_range=(0, 4080), bands=(2, 1, 0)) == fid(images)


def test_a_count_takes_a_seeded_subset_of_all_classes():
    classes = ["ant"] * 20 + ["bee"] * 20
    generated, real = (pixels(40), classes), (pixels(40, 1), classes)
    first, again, other = (score(generated, real, count=20, seed=seed, metrics="fid,intra_fid") for seed in (0, 0, 1))
    assert first["fid"] == again["fid"] != other["fid"]
    assert (first["count"], first["real_count"]) == (20, 40)
    assert min(row["count"] for row in first["classes"]) > 5
    assert "only 40 images" in notes(score(generated, real, count=50))


def test_a_collapsed_and_a_swapped_class_stand_out():
    def images_of(colours, seed):
        return (pixels(len(colours), seed) // 4 + 190 * np.eye(3, dtype=np.uint8)[colours][:, None, None]).copy()

    names = ["ant"] * 20 + ["bee"] * 20 + ["\x1b[2Jcat"] * 20
    real = images_of([0] * 20 + [1] * 20 + [2] * 20, 0), names
    generated = images_of([0] * 20 + [1] * 20 + [0] * 20, 1)
    generated[:20] = generated[0]
    result = score((generated[::-1], names[::-1]), real, metrics="all")
    cat, ant, bee = result["classes"]
    assert ant["diversity"] < 0.01 and bee["diversity"] == pytest.approx(1, abs=0.2)
    assert (ant["agreement"], bee["agreement"], cat["agreement"]) == (1, 1, 0)
    assert result["agreement"] == pytest.approx(2 / 3)
    assert result["intra_fid"] == pytest.approx((ant["fid"] + bee["fid"] + cat["fid"]) / 3)
    assert bee["fid"] == pytest.approx(fid(generated[20:40], real[0][20:40]), rel=1e-4)
    assert "Collapsed, with under half the real images' diversity: 'ant'." in result["notes"]
    table = describe(result)
    assert table.index("cat ") < table.index("ant ") < table.index("bee ") and "\x1b" not in table


def test_class_metrics_refuse_sets_without_common_classes():
    labelled = (pixels(12), ["ant", "bee"] * 6)
    with pytest.raises(UserError, match="has no classes"):
        score(labelled, REAL, metrics="intra_fid")
    with pytest.raises(UserError, match="match by name"):
        score(labelled, (REAL, ["cat", "dog"] * 15), metrics="agreement")
    assert "Left out intra_fid, agreement" in notes(score(labelled, REAL, metrics="all"))
    assert "'bee', 'dog'" in notes(score(labelled, (REAL, ["ant", "bee", *["ant", "dog"] * 14]), metrics="intra_fid"))


def test_memorisation_finds_and_pictures_near_copies():
    generated = pixels(20)
    generated[[3, 11]] = REAL[[5, 20]] ^ 1
    result = score(write("a", generated), write("b", REAL), metrics="memorisation", picture="nearest.png")
    ratios = [pair["ratio"] for pair in result["closest"]]
    assert ratios[1] < 0.05 < 0.5 < ratios[2]
    assert result["memorisation"] == sum(ratio < 2 / 3 for ratio in ratios) / 20
    found = {(pair["sample"], pair["real"]) for pair in result["closest"][:2]}
    assert found == {("003.png", "005.png"), ("011.png", "020.png")}
    sheet = np.asarray(Image.open("nearest.png")).reshape(-1, 3)
    assert (sheet == REAL[20, 0, 0]).all(1).any() and (sheet == generated[11, 0, 0]).all(1).any()


def test_a_function_is_scored_as_its_saved_images_would_be():
    made = []

    def generator(z, labels):
        made.append((z.view(-1, 3, 32, 32).tanh(), labels))
        return made[-1][0]

    real = (REAL, ["bee"] * 20 + ["ant"] * 10)
    result = score(Sampler(generator, 3 * 32 * 32, ["ant", "bee"], (-1, 1)), real, count=21)
    images, labels = made[-1]
    assert labels.bincount().tolist() == [7, 14]
    assert result["fid"] == pytest.approx(fid((images * 127.5 + 127.5).round().to(torch.uint8)))
    assert score(Sampler(lambda count: pixels(count)), REAL, count=12)["fid"] == fid(pixels(12))
    with pytest.raises(UserError, match="intensity_range"):
        score(Sampler(generator, 3 * 32 * 32, 2), real)
    with pytest.raises(UserError, match="not finite"):
        score(Sampler(lambda count: torch.full((count, 3, 32, 32), torch.nan), intensity_range=(0, 1)), REAL)


@pytest.mark.parametrize(
    ("generated", "options", "message"),
    [
        (GREY[:1], {}, "at least 2"),
        (GREY[:4], {"metrics": "recall"}, "more than 5"),
        (GREY, {"metrics": "fdi"}, "no metric 'fdi'"),
        (GREY, {"protocol": "legacy-pytorch"}, "Did you mean 'legacy_pytorch'"),
        (GREY, {"count": 10**9}, "--count must be"),
        (GREY, {"metrics": "psnr"}, "super-resolution"),
        (GREY, {"truncation": 0.5}, "no model"),
        (GREY, {"device": "tpu"}, "no device"),
        (GREY[0], {}, "NCHW or NHWC"),
        ("missing", {}, "does not exist"),
    ],
)
def test_mistakes_are_refused_before_any_image_is_scored(generated, options, message, stand_in):
    with pytest.raises(UserError, match=message):
        score(generated, REAL, **options)
    assert stand_in.images_seen == 0
