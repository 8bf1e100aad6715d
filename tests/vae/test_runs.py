"""Training in latents, and getting pixels from it."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import distgan
from distgan.bench.inputs import write_random_vae
from distgan.core.errors import UserError
from distgan.data.packing.latents import pack_latents
from distgan.sampling.exporting import export_generator
from distgan.sampling.generation import to_uint8
from distgan.sampling.request import SampleRequest, write_samples
from distgan.snapshots.snapshot import open_snapshot
from tests.latents import TOLERANCE, diffusers_vae, latent_spec, write_images
from tests.networks import CPU, advanced, batch_for, make_trainer

SMALL = {"generator.width": 4, "discriminator.width": 4, "train.batch_size": 8, "run.precision": "fp32"}
SMALL |= {"snapshot.standing_batches": 2, "log.trackers": [], "data.workers": 0}


def train(data, folder, steps=2, **more):
    """Keys have __ for their dot."""
    modules = {name: more.pop(name, None) for name in ("generator", "discriminator")}
    settings = SMALL | {"train.steps": steps} | {key.replace("__", "."): value for key, value in more.items()}
    if modules["generator"]:
        settings = {key: value for key, value in settings.items() if not key.endswith(".width")}
    return distgan.train("tiny", str(data), folder, settings, **modules).dir


def inputs_of(generator):
    return torch.randn(3, generator.z_dim, generator=torch.Generator().manual_seed(0)), torch.arange(3)


@pytest.fixture(scope="module")
def model(latents, tmp_path_factory):
    return train(latents, tmp_path_factory.mktemp("runs") / "a", 4, augment__flip=True)


def test_each_read_draws_a_fresh_latent_of_the_image_or_of_its_mirror_image():
    trainer = make_trainer("augment.flip=true", "train.batch_size=64", spec=latent_spec())
    moments, labels = batch_for(trainer)
    moments[:, :, 0, ..., :4], moments[:, :, 1, ..., :4], moments[..., 4:] = -100, 100, 3
    pixels = torch.arange(16, dtype=torch.uint8)[:, None].expand(1, 64, 16, 16, 3)
    first, again, second = (trainer.make_inputs(step, moments, labels, pixels).reals for step in (0, 0, 1))
    flipped = first.images[0, :, 0, 0, 0] > 0
    assert 16 < flipped.sum() < 48 and first.pixels[0, :, 0, 0, 0].tolist() == (15 * flipped).tolist()
    noises = [(each.images - 100 * each.images.sign()).flatten() / 3 for each in (first, second)]
    assert_close(torch.cov(torch.stack(noises)), torch.eye(2), rtol=0, atol=0.05)
    assert torch.equal(first.images, again.images)


@pytest.mark.parametrize("family", ["resnet", "deep", "r3gan", "r3gan2", "transformer"])
@pytest.mark.parametrize("size, channels", [(4, 32), (12, 4)])
def test_each_family_trains_in_latents(family, size, channels):
    networks = [f"{network}.{setting}" for network in ("generator", "discriminator") for setting in (
        f"architecture={family}", "width=16", f"depth={4 if family == 'transformer' else 1}", "group_width=8"
    )]  # fmt: skip
    trainer = advanced(make_trainer(*networks, spec=latent_spec(size, channels)))
    assert all(map(np.isfinite, trainer.take_metrics().values())) and not trainer.generator.bounded
    assert trainer.generator(*inputs_of(trainer.generator)).shape == (3, channels, size, size)


def test_a_loaded_generator_gives_what_diffusers_decodes(model, vae):
    generator, stored = (
        distgan.load_generator(model),
        json.loads(next(model.glob("snapshots/*/config.json")).read_text()),
    )
    latents, inputs = stored["data"]["latents"], inputs_of(generator)
    assert (stored["version"], stored["data"]["size"], latents["vae"]) == (2, 16, str(vae))
    assert latents["revision"].removeprefix("sha256:") in (open_snapshot(model).folder / "README.md").read_text()
    mean, std = (torch.tensor(latents[name])[:, None, None] for name in ("mean", "std"))
    expected = diffusers_vae(vae).decode(generator.latent(*inputs) / 0.5 * std + mean).sample
    assert_close(generator(*inputs), expected.clamp(-1, 1), rtol=0, atol=1e-4)


def test_a_loaded_discriminator_takes_pixels_or_latents(model, vae):
    discriminator, latents = distgan.load_discriminator(model), open_snapshot(model).config.data.latents
    pixels, labels = torch.rand(3, 3, 16, 16) * 2 - 1, torch.arange(3)
    mean, std = (torch.tensor(values)[:, None, None] for values in (latents.mean, latents.std))
    encoded = (diffusers_vae(vae).encode(pixels).latent_dist.mean - mean) / std * 0.5
    assert_close(discriminator(pixels, labels), discriminator(encoded, labels), rtol=1e-3, atol=1e-4)
    assert_close(discriminator.features(pixels), discriminator.latent.features(encoded), rtol=1e-3, atol=1e-4)


def test_samples_and_exports_are_of_pixels(model, tmp_path):
    for count in (3, 5):
        write_samples(SampleRequest(str(model), tmp_path / f"{count}.npz", count=count), CPU)
    few, more = (next(iter(np.load(tmp_path / f"{count}.npz").values())) for count in (3, 5))
    assert few.shape == (3, 16, 16, 3) and np.array_equal(few, more[:3])
    assert Image.open(next((model / "samples").iterdir())).width > 64

    generator = distgan.load_generator(model)
    inputs = inputs_of(generator)
    for name in ("g.pt2", "folder"):
        export_generator(str(model), tmp_path / name)
    for exported in (torch.export.load(tmp_path / "g.pt2").module(), distgan.load_generator(tmp_path / "folder")):
        assert (to_uint8(exported(*inputs)).int() - to_uint8(generator(*inputs))).abs().max() <= 1


def test_a_score_compares_decoded_samples_with_the_original_pixels(latents, tmp_path, inception_weights, monkeypatch):
    monkeypatch.setenv("DISTGAN_INCEPTION_WEIGHTS", str(inception_weights))
    run = train(latents, tmp_path / "a", eval__every=2, eval__count=3, eval__real_count=3, eval__metrics=["fid"])
    result = json.loads(next(run.glob("eval/*.json")).read_text())
    assert result["size"] == 16 and result["fid"] > 0


def test_a_resumed_run_ends_as_one_that_never_stopped(model, latents, tmp_path):
    for steps in (2, 4):
        resumed = train(latents, tmp_path / "b", steps, augment__flip=True)
    assert_close(*(open_snapshot(run).weights("generator") for run in (resumed, model)), rtol=0, atol=0)


def test_fine_tuning_keeps_the_normalisation_also_after_its_source_is_gone(model, vae, tmp_path):
    np.savez(tmp_path / "dark.npz", np.full((8, 16, 16, 3), (9, 0, 4), np.uint8), np.arange(8) % 3)
    own = pack_latents(tmp_path / "dark.npz", tmp_path / "dark", 16, str(vae)).spec.latents
    source, first = shutil.copytree(model, tmp_path / "source"), open_snapshot(model).config.data.latents
    assert np.abs(np.subtract(own.mean, first.mean)).max() > TOLERANCE / 10
    for steps in (1, 2):
        tuned = train(tmp_path / "dark", tmp_path / "b", steps, train__init_from=str(source))
        assert open_snapshot(tuned).config.data.latents == first
        shutil.rmtree(source, ignore_errors=True)


def test_another_vae_or_pixels_never_pass(model, latents, images, tmp_path):
    write_random_vae(tmp_path / "vae", channels=5, factor=2, seed=1)
    pack_latents(images, other := tmp_path / "other", 16, str(tmp_path / "vae"), flips=False)
    for data, folder, settings, message in (
        (other, shutil.copytree(model, tmp_path / "a"), {"steps": 5}, "VAE: .* before"),
        (other, tmp_path / "b", {"train__init_from": str(model)}, "Pack the data with --latents"),
        (latents, tmp_path / "b", {"train__init_from": str(model), "data__latents": False}, "this run is on pixels"),
        (other, tmp_path / "b", {"augment__flip": True}, "--no-flips"),
        (latents, tmp_path / "b", {"augment__dequantise": True}, "augment.dequantise=false"),
        (latents, tmp_path / "b", {"generator__architecture": "superres"}, "data.latents=false"),
    ):
        with pytest.raises(UserError, match=message):
            train(data, folder, **settings)


def test_a_vae_that_has_changed_or_moved_is_named_before_training(model, latents, vae, tmp_path, monkeypatch):
    write_random_vae(tmp_path / "other", channels=5, factor=2, seed=1)
    for folder, message in (("other", "has been changed"), ("absent", "no folder")):
        monkeypatch.setenv("DISTGAN_VAE", str(tmp_path / folder))
        for use in (lambda: distgan.load_generator(model), lambda: train(latents, tmp_path / "b")):
            with pytest.raises(UserError, match=f"{message}.*DISTGAN_VAE"):
                use()
    assert not (tmp_path / "b").exists()
    monkeypatch.setenv("DISTGAN_VAE", str(shutil.copytree(vae, tmp_path / "moved")))
    assert distgan.load_generator(model).spec.size == 16


class Plain(nn.Linear):
    z_dim = 6

    def forward(self, x, labels):
        return super().forward(x.flatten(1)).view(len(x), *(5, 8, 8) * (self.out_features > 1))


def test_plain_modules_see_latents_and_grey_images_come_back_grey(vae, tmp_path):
    pack_latents(write_images(tmp_path / "grey.npz", channels=1), tmp_path / "grey", 16, str(vae))
    run = train(tmp_path / "grey", tmp_path / "a", generator=Plain(6, 320), discriminator=Plain(320, 1))
    generator = distgan.load_generator(run, Plain(6, 320))
    assert generator(*inputs_of(generator)).shape == (3, 1, 16, 16)
