"""Generators of plain torch layers, as users write them."""

import numpy as np
import pytest
import torch
from torch import nn

from distgan.core.errors import UserError
from distgan.nn import Embedding
from distgan.report.page import write_report
from distgan.sampling.exporting import export_generator
from distgan.sampling.generation import noise, noise_indices, to_uint8
from distgan.snapshots.snapshot import load_snapshot
from tests.helpers import REPOSITORY
from tests.report.runs import make_run
from tests.sampling.test_export import open_export
from tests.snapshots.making import arrays, make_snapshot, sample


class Plain(nn.Module):
    z_dim = 5

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 5)
        self.layers = nn.Sequential(nn.ConvTranspose2d(5, 4, 16), nn.ReLU(), nn.Conv2d(4, 3, 1), nn.Tanh())

    def forward(self, z, labels):
        return self.layers((z + self.embedding(labels)).view(len(z), 5, 1, 1))


class Mixing(Plain):
    def __init__(self):
        super().__init__()
        self.embedding = Embedding(4, 5)


class Noisy(Plain):
    def forward(self, z, labels):
        return super().forward(z + torch.randn_like(z), labels)


class Branching(Plain):
    def forward(self, z, labels):
        return super().forward(z if z.sum() > 0 else -z, labels)


@pytest.fixture
def snapshot_of(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "DISTGAN_PLUGINS", ",".join(f"{__name__}:{c.__name__}" for c in (Plain, Mixing, Noisy, Branching))
    )
    return lambda module, at="model": make_snapshot(tmp_path / at, architecture=f"{__name__}:{module.__name__}")


def test_samples_are_the_module_s_images(snapshot_of, tmp_path):
    model = snapshot_of(Plain)
    images, labels = arrays(model, tmp_path, classes=["fox"], count=3)
    z = noise(0, noise_indices(torch.tensor(2), torch.arange(3)), (5,))
    expected = to_uint8(load_snapshot(model).generator.module(z, torch.from_numpy(labels))).permute(0, 2, 3, 1)
    assert np.abs(images - expected.numpy().astype(int)).max() <= 1


def test_a_module_s_own_noise_follows_the_seed(snapshot_of, tmp_path):
    model = snapshot_of(Noisy)
    assert np.array_equal(arrays(model, tmp_path, count=4)[0], arrays(model, tmp_path, count=4)[0])


def test_a_morph_needs_a_module_that_mixes_classes(snapshot_of, tmp_path):
    with pytest.raises(UserError, match=r"--morph mixes labels.*distgan\.nn\.Embedding"):
        sample(snapshot_of(Plain), tmp_path / "morph.png", morph=True)
    assert sample(snapshot_of(Mixing, "other"), tmp_path / "morph.png", morph=True).exists()


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_takes_any_batch_size_and_names_no_source_file(snapshot_of, tmp_path, suffix):
    if suffix == ".onnx":
        pytest.importorskip("onnxscript")
    model, out = snapshot_of(Plain), tmp_path / f"generator{suffix}"
    export_generator(str(model), out)
    z, labels = torch.randn(3, 5), torch.arange(3)
    torch.testing.assert_close(open_export(out)(z, labels), load_snapshot(model).generator(z, labels))
    assert str(REPOSITORY).encode() not in out.read_bytes()


def test_a_module_that_cannot_be_traced_gets_a_message(snapshot_of, tmp_path):
    with pytest.raises(UserError, match="cannot trace this generator"):
        export_generator(str(snapshot_of(Branching)), tmp_path / "generator.pt2")


def test_the_report_shows_a_module_s_classes(snapshot_of, tmp_path):
    run = make_run(tmp_path / "run")
    (run / "snapshots/200").rename(tmp_path / "replaced")
    snapshot_of(Plain, "run/snapshots/200")
    assert write_report([run]).read_text().count('alt="Samples of') == 4
