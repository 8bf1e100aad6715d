"""Packing latents, and reading them."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from distgan.bench.inputs import write_random_vae
from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.data.labels.columns import LabelChoice
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.stream import Stream
from distgan.data.packing.latents import pack_latents
from distgan.data.packing.pack import pack
from distgan.data.shards.inspection import inspect
from distgan.vae.networks import Encoder
from tests.data.servers import Files, serving
from tests.helpers import distgan
from tests.latents import TOLERANCE, as_input, diffusers_vae
from tests.networks import CPU


def epoch(path, **settings):
    """The latents, labels and pixels of all 40 images."""
    settings = DataSettings(**{"path": str(path), "workers": 0, **settings})
    with Stream(open_dataset(settings), settings, CPU, seed=0, batch_size=40, pixels=True) as stream:
        return [part[0] for part in next(stream)]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_stream_has_diffusers_latents_of_each_image_and_its_mirror_image_normalised(latents, vae, images):
    moments, labels, pixels = epoch(latents, latent_std=2)
    source = {image.tobytes(): label for image, label in zip(*np.load(images).values(), strict=True)}
    assert [source.pop(image.numpy().tobytes()) for image in pixels] == labels.tolist()
    both = torch.stack([as_input(pixels), as_input(pixels).flip(3)], 1).flatten(0, 1)
    oracle = diffusers_vae(vae).encode(both).latent_dist
    variance, centre = torch.var_mean(oracle.mean, (0, 2, 3), correction=0, keepdim=True)
    unit = (variance + oracle.var.mean((0, 2, 3), keepdim=True)).sqrt() / 2
    expected = torch.cat([(oracle.mean - centre) / unit, oracle.std / unit], 1)
    assert_close(moments.flatten(0, 1).permute(0, 3, 1, 2), expected, rtol=0, atol=TOLERANCE)


def test_resident_streamed_and_remote_latents_are_the_same(latents):
    held = epoch(latents, resident=True)
    assert_close(epoch(latents, resident=False, workers=1), held, rtol=0, atol=0)
    with serving(Files, folder=latents, token="", fail_every=0, ranges=True) as server:
        settings = DataSettings(path=f"{server.url}/", resident=False, workers=0)
        with Stream(open_dataset(settings), settings, CPU, seed=0, batch_size=40) as stream:
            assert_close([part[0] for part in next(stream)], held[:2], rtol=0, atol=0)
    assert "000002.npy" in server.log and "shard-000000.tar" not in server.log


def test_two_ranks_write_what_one_does(latents, vae, images, tmp_path):
    done = distgan("pack", images, tmp_path / "two", "--size", 16, "--latents", vae, ranks=2)
    assert done.stdout.count("latents    8x8 with 5 channels") == 1
    (tmp_path / "two/contact-sheet.png").unlink()
    assert contents(tmp_path / "two") == contents(latents)


def test_an_interrupted_pack_goes_on_with_the_same_vae_only(latents, vae, images, tmp_path, monkeypatch):
    out, encode, seen = tmp_path / "set", Encoder.__call__, []

    def counted(self, batch):
        seen.extend(batch)
        if len(seen) == 64:  # in the second file
            raise KeyboardInterrupt
        return encode(self, batch)

    monkeypatch.setattr(Encoder, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        pack_latents(images, out, 16, str(vae))
    write_random_vae(tmp_path / "other", factor=2)
    with pytest.raises(UserError, match="another VAE"):
        pack_latents(images, out, 16, str(tmp_path / "other"))
    with pytest.raises(UserError, match="interrupted `pack --latents`"):
        pack(images, out, 16)
    with pytest.raises(UserError, match="pack"):
        epoch(out)
    seen.clear()
    for _ in range(2):
        pack_latents(images, out, 16, str(vae))
    assert len(seen) == 2 * (40 - 16) and contents(out) == contents(latents)


def test_a_set_is_replaced_only_on_request(latents, vae, images, tmp_path):
    out = shutil.copytree(latents, tmp_path / "set")
    for again in (lambda: pack(images, out, 16), lambda: pack_latents(images, out, 16, str(vae), flips=False)):
        with pytest.raises(UserError, match=r"holds a set with latents of.*--overwrite"):
            again()
    pack(out, out, 16, overwrite=True)
    manifest = json.loads((out / "manifest.json").read_text())
    assert manifest["version"] == 1 and "latents" not in {*manifest, *manifest["spec"]}
    assert not (out / "latents").exists()
    with pytest.raises(UserError, match="--latents stabilityai"):
        epoch(out, latents=True)
    assert pack_latents(out, out, 16, str(vae), flips=False, overwrite=True).version == 2
    assert epoch(out)[0].shape == (40, 1, 8, 8, 10)


@pytest.mark.parametrize("size, nearest", [(18, 16), (8, 16), (23, 24)])
def test_a_size_that_the_vae_cannot_take_is_refused_before_any_work(images, tmp_path, size, nearest):
    write_random_vae(tmp_path / "vae", factor=4)
    with pytest.raises(UserError, match=f"multiple of 4.*--size {nearest}"):
        pack_latents(images, tmp_path / "set", size, str(tmp_path / "vae"))
    assert not (tmp_path / "set").exists()


def test_changed_latents_are_found(latents, tmp_path):
    out = shutil.copytree(latents, tmp_path / "set")
    np.save(out / "latents/000001.npy", -np.load(out / "latents/000001.npy"))
    assert "000001.npy was changed" in inspect(str(out), LabelChoice()).damage[0]
    with pytest.raises(UserError, match=r"000001\.npy was cut or changed"):
        epoch(out)


def test_the_pixels_serve_at_any_size_and_the_latents_at_their_own(latents):
    assert epoch(latents, latents=False, size=8)[0].shape == (40, 8, 8, 3)
    with pytest.raises(UserError, match=r"data\.size=16"):
        epoch(latents, size=8)
