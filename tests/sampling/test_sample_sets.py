"""Samples to a folder and to an .npz."""

import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from distgan import load_generator
from distgan.core.errors import UserError
from distgan.data.sources.registry import open_source
from distgan.sampling.generation import noise, noise_indices
from distgan.sampling.plans import Plan
from distgan.sampling.writers import folder_names
from tests.cluster.warm import fail
from tests.helpers import distgan, refusal
from tests.snapshots.making import ANIMALS, arrays, files_in, make_snapshot, sample


def test_the_npz_holds_the_generators_images(model, tmp_path):
    images, labels = arrays(model, tmp_path, count=10, seed=3)
    assert (images.dtype, images.shape, labels.dtype) == (np.uint8, (10, 16, 16, 3), np.int64)
    assert labels.tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    labels = torch.from_numpy(labels)
    expected = load_generator(model)(noise(3, noise_indices(labels, torch.arange(10) // 4), (12,)), labels)
    assert np.abs((expected.permute(0, 2, 3, 1).numpy() + 1) * 127.5 - images).max() < 0.501
    assert images.std(axis=0).mean() > 10


def test_an_npz_of_some_classes_reads_back_with_their_names(tmp_path):
    model = make_snapshot(tmp_path / "model", names=("1", "2", "3"))
    source = open_source(sample(model, tmp_path / "some.npz", classes="2", count=2))
    assert [source.condition.names[item.condition] for item in source.items()] == ["2", "2"]


def test_samples_replace_samples_but_never_a_data_set(model, tmp_path):
    arrays(model, tmp_path, count=2)
    np.savez(tmp_path / "data.npz", *arrays(model, tmp_path, count=3))
    with pytest.raises(UserError, match="would overwrite"):
        sample(model, tmp_path / "data.npz", count=2)
    assert len(np.load(tmp_path / "data.npz")["arr_0"]) == 3


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("settings", [{"width": 7, "attention": (16,)}, {"width": 5, "architecture": "deep"}])
def test_a_seed_and_class_give_the_same_bits_in_any_company(tmp_path, settings, precision):
    model = make_snapshot(tmp_path / "model", size=32, **settings)
    many, labels = arrays(model, tmp_path, count=150, precision=precision)
    for options in ({"count": 1}, {"count": 37, "batch_size": 1}, {"count": 37, "batch_size": 64}):
        few, _ = arrays(model, tmp_path, classes=["fox"], precision=precision, **options)
        assert np.array_equal(few, many[labels == 2][: len(few)])
    assert not np.array_equal(arrays(model, tmp_path, count=150, seed=1, precision=precision)[0], many)


def test_a_folder_holds_the_same_images_by_class(model, tmp_path):
    images, _ = arrays(model, tmp_path, classes=["3,dog"], count=3)
    files = files_in(sample(model, tmp_path / "out", classes=["3,dog"], count=3))
    assert list(files) == ["dog/000000.png", "owl/000000.png", "owl/000001.png"]
    assert np.array_equal(list(files.values()), images[[1, 0, 2]])
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["dog", "owl"]


def test_a_set_follows_the_class_frequencies_of_the_training_data(tmp_path):
    model = make_snapshot(tmp_path / "model", weights=[0.7, 0.2, 0.1, 0.0])
    assert np.bincount(arrays(model, tmp_path, count=50)[1]).tolist() == [35, 10, 5]


def test_a_grey_unconditional_model(tmp_path):
    model = make_snapshot(tmp_path / "model", kind="none", channels=1, size=12)
    images, labels = arrays(model, tmp_path, count=3)
    assert images.shape == (3, 12, 12, 1) and not labels.any()
    files = files_in(sample(model, tmp_path / "out", count=3))
    assert np.array_equal(files["000002.png"], images[2, ..., 0])


def test_truncation_lowers_variety(model, tmp_path):
    spreads = [arrays(model, tmp_path, classes=["0"], count=30, truncation=t)[0].std(0).mean() for t in (0, 0.5, None)]
    assert 0 == spreads[0] < spreads[1] < spreads[2]


def test_a_folder_with_samples_is_refused_and_left_alone(model, tmp_path):
    out = sample(model, tmp_path / "out", count=4)
    before = files_in(out)
    assert "is not empty" in refusal("sample", model, "--out", out, "--count", 8, "--seed", 1)
    assert np.array_equal(list(files_in(out).values()), list(before.values()))


def test_what_a_killed_command_left_never_shows(model, tmp_path):
    (tmp_path / "out/.partial-0123abcd-samples/cat").mkdir(parents=True)
    (tmp_path / "out/.partial-0123abcd-samples/cat/000900.png").touch()
    assert len(files_in(sample(model, tmp_path / "out", count=4))) == 4


@pytest.mark.parametrize("out", ["out", "out.npz", "out.png"])
def test_a_failed_write_names_its_path(model, tmp_path, out):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400))"
    assert f"'{tmp_path / out}': File too large" in fail("sample", model, "--out", tmp_path / out, prelude=full)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_second_command_into_the_same_folder_is_refused_and_costs_the_first_nothing(model, tmp_path, monkeypatch):
    make, refusals = Plan.images, []

    def make_beside_a_rival(part, render):
        with pytest.raises(UserError, match="Another `distgan sample` is writing") as refusal:
            sample(model, tmp_path / "out", count=4)
        refusals.append(refusal)
        return make(part, render)

    monkeypatch.setattr(Plan, "images", make_beside_a_rival)
    assert len(files_in(sample(model, tmp_path / "out", count=200, batch_size=1))) == 200
    assert len(refusals) > 1 and not list((tmp_path / "out").glob(".*"))


@pytest.mark.parametrize("out", ["out", "out.npz", "out.png"])
def test_a_diverged_generator_writes_nothing(tmp_path, out):
    model = make_snapshot(tmp_path / "model")
    weights = {key: value.clone() for key, value in load_file(model / "generator.safetensors").items()}
    weights["stem.bias"][0] = torch.nan
    save_file(weights, model / "generator.safetensors")
    with pytest.raises(UserError, match="not finite"):
        sample(model, tmp_path / "new" / out, count=4)
    assert not [path for path in tmp_path.glob("new/**/*") if path.is_file()]


def test_class_names_stay_harmless(tmp_path):
    names = ("../../up", "/root", "..", ".hidden", "a/b", "a%2Fb", "<b>", "猫", "st. bernard", "", "é" * 300, "x", "x")
    out = sample(make_snapshot(tmp_path / "model", names=names), tmp_path / "deep/er/out", count=len(names))
    folders = [path.parent for path in tmp_path.rglob("*.png")]
    assert len(set(folders)) == len(names)
    assert all(folder.parent == out and not folder.name.startswith(".") for folder in folders)
    assert (out / "猫").is_dir() and (out / "st. bernard").is_dir()
    assert folder_names(ANIMALS) == list(ANIMALS)


def test_memory_does_not_hold_the_set(tmp_path):
    model = make_snapshot(tmp_path / "model", size=32, width=1)
    tracemalloc.start()
    out = sample(model, tmp_path / "many.npz", count=5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.stat().st_size / 3


@pytest.mark.parametrize(("out", "count"), [("out.npz", 301), ("out", 21)])
def test_two_ranks_write_what_one_does(model, tmp_path, out, count):
    distgan("sample", model, "--out", tmp_path / out, "--count", count, "--batch-size", 64, ranks=2)
    alone = sample(model, tmp_path / "alone" / out, count=count)

    def content(path):
        return path.read_bytes() if path.is_file() else {name: x.tobytes() for name, x in files_in(path).items()}

    assert content(tmp_path / out) == content(alone)
