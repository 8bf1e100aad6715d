"""Grids, strips and animations."""

import numpy as np
import pytest
import torch
from PIL import Image

from distgan.conditions import kind_of
from distgan.conditions.base import Subset
from distgan.core.errors import UserError
from distgan.sampling import sweeps
from distgan.sampling.grids import draw_sheet, save_sample_grid
from distgan.sampling.plans import make_plan
from distgan.snapshots.snapshot import load_snapshot
from tests.snapshots.making import arrays, make_snapshot, sample


def cells(path, rows, columns):
    """The 16-pixel images of a sheet, which are shown four times as large, counted from its far corner."""
    sheet = np.array(Image.open(path).convert("RGB"))[-66 * rows :, -66 * columns :]
    return sheet.reshape(rows, 66, columns, 66, 3)[:, :64:4, :, :64:4].swapaxes(1, 2)


def test_a_grid_has_a_row_for_each_class(model, tmp_path):
    images, _ = arrays(model, tmp_path, classes=["fox,cat"], count=6)
    grid = cells(sample(model, tmp_path / "grid.png", classes=["fox,cat"], count=6), 2, 3)
    assert np.array_equal(grid.swapaxes(0, 1).reshape(images.shape), images)


def test_trainings_grid_is_the_default_grid_and_draws_no_random_numbers(model, tmp_path):
    state = torch.get_rng_state()
    snapshot = load_snapshot(model)
    save_sample_grid(snapshot.generator, snapshot.spec, snapshot.prior, tmp_path / "training.png")
    assert torch.equal(state, torch.get_rng_state())
    assert (tmp_path / "training.png").read_bytes() == sample(model, tmp_path / "grid.png").read_bytes()


def test_captions_are_drawn_whatever_they_hold():
    images = np.full((2, 8, 8, 1), 255, np.uint8)
    captions = ["", "cat", "dog", "кошка", "a\nb\x00<i>", "long " * 500]
    sheets = [draw_sheet([(caption, images)]) for caption in captions]
    assert len({sheet.tobytes() for sheet in sheets}) == len(captions)
    assert [np.array(sheet).min() < 128 for sheet in sheets] == [False] + [True] * 5
    assert sheets[-1].width < 400


@pytest.mark.parametrize("kind", ["class", "none", "multilabel", "vector"])
@pytest.mark.parametrize("options", [{}, {"count": 1}, {"count": 33}, {"walk": True}, {"sweep": "truncation"}])
def test_every_kind_of_model_makes_pictures(tmp_path, kind, options):
    picture = Image.open(sample(make_snapshot(tmp_path / "model", kind, size=8), tmp_path / "out.png", **options))
    assert np.array(picture)[-40:-4].std() > 5


def test_a_grid_of_a_thousand_classes_keeps_a_usable_shape(tmp_path):
    model = make_snapshot(tmp_path / "model", names=tuple(f"class {index}" for index in range(1000)), size=8)
    for options in ({}, {"classes": ["0-999"], "count": 1000}):
        width, height = Image.open(sample(model, tmp_path / "grid.png", **options)).size
        assert 0.4 < width / height < 2.5


def test_a_morph_goes_between_the_classes_with_z_held(model, tmp_path):
    strip = cells(sample(model, tmp_path / "m.png", morph=True, classes=["cat,dog,cat"], count=2, frames=5), 2, 5)
    assert np.abs(strip[:, 0].astype(int) - arrays(model, tmp_path, classes=["cat"], count=2)[0]).max() <= 1
    distances = np.abs(strip.astype(int) - strip[:, :1]).mean((0, 2, 3, 4))
    assert (np.diff(distances) > 0).all()


def test_a_morph_mixes_every_gain_and_bias_linearly(model):
    snapshot = load_snapshot(model)
    kind = kind_of(snapshot.spec.condition)
    stops = kind.select(snapshot.prior, ["0,3"], [])
    morph = sweeps.morph(make_plan(stops[:1], 2), (12,), kind, stops, loop=False)
    seen = []
    for name, layer in snapshot.generator.named_modules():
        if name.endswith(("gain", "bias")):
            layer.register_forward_hook(lambda layer, inputs, output: seen.append(output.flatten()))
    _, z, mixed = morph.at(0, 0.25)
    for conditions in (torch.tensor([0, 0]), torch.tensor([3, 3]), mixed):
        snapshot.generator(z, conditions)
    first, last, between = torch.cat(seen).chunk(3)
    torch.testing.assert_close(between, 0.75 * first + 0.25 * last)


def test_a_walk_keeps_z_normal_and_closes(model):
    plan = make_plan([Subset("", np.array([0]))], 50)
    path = torch.stack([z for _, z, _ in sweeps.walk(plan, (200,), loop=True).points(5)])
    assert (path.std((1, 2)) - 1).abs().max() < 0.03
    strides = (path - path.roll(1, 0)).std((1, 2))
    assert len(path) == 16 and strides.max() / strides.min() < 1.1


def test_sweeps_show_the_images_of_their_values(tmp_path):
    model = make_snapshot(tmp_path / "model", kind="vector", names=("age", "angle"))
    for sweep, middle in (("age=20:80", {"values": ["age=50"]}), ("truncation=1.5:0.5", {"truncation": 1.0})):
        strip = cells(sample(model, tmp_path / "strip.png", sweep=sweep, count=2, frames=3), 2, 3)
        assert np.array_equal(strip[:, 1], arrays(model, tmp_path, count=2, **middle)[0])
        assert not np.array_equal(strip[:, 0], strip[:, 2])


@pytest.mark.parametrize("suffix", ["gif", "webp"])
@pytest.mark.parametrize(
    ("options", "length"), [({"walk": True}, 12), ({"morph": True}, 12), ({"sweep": "truncation"}, 6)]
)
def test_animations(model, tmp_path, suffix, options, length):
    assert Image.open(sample(model, tmp_path / f"out.{suffix}", frames=4, count=2, **options)).n_frames == length


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a.gif", {}, "Add --walk"),
        ("a.npz", {"walk": True}, "strip or an animation"),
        ("a.png", {"walk": True, "morph": True}, "Choose one"),
        ("a.png", {"morph": True, "classes": ["cat"]}, "two or more"),
        ("a.png", {"sweep": "age"}, "no value 'age'"),
        ("a.png", {"sweep": "truncation=1"}, "FROM:TO"),
        ("a.png", {"count": 50_000}, "folder or an .npz"),
        ("a.npy", {}, "Cannot write '.npy'"),
    ],
)
def test_mistakes(model, tmp_path, out, options, message):
    with pytest.raises(UserError, match=message):
        sample(model, tmp_path / out, **options)
    assert not list(tmp_path.iterdir())
