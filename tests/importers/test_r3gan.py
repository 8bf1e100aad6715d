"""R3GAN's pickles give their maker's numbers, and nothing in one is ever run."""

import io
import os
import pickle
import shutil
import struct

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

from distgan import load_discriminator, load_generator
from distgan.core.errors import UserError
from distgan.importers.conversion import import_checkpoint
from distgan.importers.records import read_records, state_dict
from distgan.snapshots.snapshot import open_snapshot
from tests.importers.test_numbers import gradient_norm

NAME = "network-snapshot-000000001.pkl"


@pytest.fixture
def peer(shared):
    return shared / "peers/r3gan-32"


def text(word):
    """As a pickle holds it."""
    return pickle.SHORT_BINUNICODE + bytes([len(word)]) + word.encode()


def rewritten(peer, path, words):
    content = (peer / NAME).read_bytes()
    for old, new in words.items():
        assert text(old) in content
        content = content.replace(text(old), text(new))
    path.write_bytes(content)
    return path


def assert_makes_the_images(folder, peer):
    expected = load_file(peer / "expected.safetensors")
    assert_close(load_generator(folder)(expected["z"], expected["labels"]), expected["images"], atol=1e-4, rtol=0)


def test_the_newest_snapshot_of_a_run_gives_its_images_and_logits(peer, tmp_path):
    (tmp_path / "network-snapshot-000000000.pkl").touch()
    shutil.copyfile(peer / NAME, tmp_path / NAME)
    import_checkpoint(tmp_path, out := tmp_path / "out")
    assert_makes_the_images(out, peer)
    expected = load_file(peer / "expected.safetensors")
    logits = load_discriminator(out)(expected["real_images"], expected["real_labels"])
    assert_close(logits, expected["real_logits"], atol=1e-4, rtol=0)
    assert open_snapshot(out).config.networks == ("generator", "raw_generator", "discriminator")


def test_the_older_names_and_a_file_with_only_the_average(peer, tmp_path):
    words = {f"R3GAN.{part}": f"BaselineGAN.{part}" for part in ("Networks", "Resamplers", "FusedOperators")}
    words |= {"training.networks": "training.networks_baseline", "G": "gone", "D": "lost"}
    import_checkpoint(rewritten(peer, tmp_path / "cifar10.pkl", words), tmp_path / "out")
    assert_makes_the_images(tmp_path / "out", peer)
    assert open_snapshot(tmp_path / "out").config.networks == ("generator",)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickled_module_gives_its_state_dict(protocol):
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3).half())
    module.to(memory_format=torch.channels_last)
    record = read_records(io.BytesIO(pickle.dumps(module, protocol)))
    assert_close(state_dict(record), dict(module.state_dict()), rtol=0, atol=0)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        import_checkpoint(path, path.parent / "out")
    assert not (path.parent / "out").exists()


def test_pickled_code_never_runs_even_inside_a_tensor(tmp_path):
    code = Calls(os.mkdir, str(tmp_path / "ran"))
    for content in (code, Calls(torch.storage._load_from_bytes, pickle.dumps(code))):
        refused(tmp_path / NAME, pickle.dumps({"G_ema": content}), "mkdir.*never runs pickled code")
    assert not (tmp_path / "ran").exists()


def test_damage_and_absurd_claims_are_refused(peer, tmp_path):
    whole = (peer / NAME).read_bytes()
    for content in (whole[: len(whole) // 2], b"", b"\x80\x04" + pickle.BINBYTES8 + struct.pack("<Q", 2**50)):
        refused(tmp_path / NAME, content, "truncated, damaged")
    refused(tmp_path / NAME, pickle.dumps({"G_ema": torch.zeros(1).expand(10**6, 10**6)}), "truncated, damaged")
    refused(tmp_path / NAME, pickle.dumps([1, 2]), "no module G_ema")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ({"GenerativeBasis": "GenerativeHead"}, "pickle of R3GAN2"),
        ({"training.networks": "torch_utils.persistence"}, "pickle of StyleGAN"),
        ({"AggregationLayer": "Other"}, "'Model.Other.Layer.weight' is extra"),
    ],
)
def test_other_models_are_named(peer, tmp_path, words, message):
    path = rewritten(peer, tmp_path / NAME, words)
    refused(path, path.read_bytes(), message)


def test_losses_and_gradient_norms_are_those_of_its_trainer(peer, tmp_path):
    """R3GAN's own code gave these numbers for the fixture's z and real images, with γ = 0.05, in float32."""
    import_checkpoint(peer, tmp_path)
    g, d = load_generator(tmp_path).train(), load_discriminator(tmp_path).requires_grad_(True)
    g.load_state_dict(open_snapshot(tmp_path).weights("raw_generator"))
    inputs = load_file(peer / "expected.safetensors")
    images = [inputs["real_images"].requires_grad_(), g(inputs["z"], inputs["real_labels"])]
    real, fake = (d(each, inputs["real_labels"]) for each in images)
    slopes = torch.autograd.grad((real + fake).sum(), images, create_graph=True)
    d_loss = F.softplus(fake - real).mean() + 0.025 * sum(slope.square().sum() / len(slope) for slope in slopes)
    g_loss = F.softplus(real - fake).mean()
    numbers = [d_loss, gradient_norm(d_loss, d), g_loss, gradient_norm(g_loss, g)]
    assert [each.item() for each in numbers] == pytest.approx([0.4425104, 1.0992699, 1.0697149, 1.8207700], rel=1e-4)
