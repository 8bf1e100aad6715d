from importlib import resources

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from distgan import load_generator, train
from distgan.conditions.kinds import shrink
from distgan.models.families.superres import MOST_BLOCKS
from distgan.sampling import enlarging
from distgan.sampling.generation import to_uint8
from tests.helpers import distgan, refusal
from tests.networks import advanced, batch_for, make_trainer, spec_of

NARROW = ("generator.width=2", "generator.z_dim=2", "discriminator.width=2", "train.d_steps=1", "train.batch_size=4")


def test_the_condition_is_pillow_s_bilinear_reduction():
    values = np.random.default_rng(0).random((32, 32), np.float32)
    expected = np.asarray(Image.fromarray(values).resize((8, 8), Image.Resampling.BILINEAR))
    assert shrink(torch.tensor(values)[None, None])[0, 0].numpy() == pytest.approx(expected, abs=1e-6)


def light(*more, size=32):
    return make_trainer("discriminator.backbone=null", *more, config="light-superres", spec=spec_of(size=size))


@pytest.mark.parametrize("preset", ["superres-imagenet128", "light-superres"])
def test_tiles_give_the_image_of_one_pass(preset, monkeypatch):
    deepest = ("discriminator.backbone=null", f"generator.depth={MOST_BLOCKS}", "optim.g_lr=0.1") * ("light" in preset)
    generator = advanced(make_trainer(*NARROW, *deepest, config=preset, spec=spec_of(size=32))).averaged_generator()
    pixels = np.random.default_rng(0).integers(0, 256, (75, 50, 3), np.uint8)
    small = torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    draws = [generator(enlarging.noise_map(5, draw, 0, 0, generator.noise_shape(small)), small) for draw in (0, 1)]
    expected = to_uint8(sum(draws) / 2)[0].permute(1, 2, 0).numpy()
    monkeypatch.setattr(enlarging, "TILE", 32)
    assert np.abs(enlarging.enlarge(generator, pixels, seed=5, noises=2).astype(int) - expected).max() <= 1
    assert not torch.equal(*draws)


def test_the_reconstruction_is_each_fake_s_distance_from_its_own_original():
    """An untrained light generator is bicubic."""
    trainer = light("loss.reconstruction=7", "train.g_reals=own", "train.g_batch_multiple=2", "train.reuse_fakes=false")
    real = batch_for(trainer)[0][-1].permute(0, 3, 1, 2) / 127.5 - 1
    expected = 7 * (F.interpolate(shrink(real), scale_factor=4, mode="bicubic") - real).square().mean()
    assert advanced(trainer).take_metrics()["reconstruction"] == pytest.approx(expected.item(), rel=1e-4)


def test_the_light_generator_learns_under_spectral_norm_too():
    trainer = advanced(light("generator.spectral_norm=true"), 2)
    assert trainer.core.g.flat.isfinite().all() and trainer.core.g.gradient.any()


def test_each_place_of_a_light_discriminator_projects_the_colour_under_it():
    discriminator = light(size=64).discriminator.eval()
    images, small = torch.randn(1, 3, 64, 64), torch.zeros(1, 3, 16, 16)
    spot = small.clone()
    spot[..., 4:6, 10:12] = 1
    plain, once, twice = (discriminator(images, y).view(8, 8) for y in (small, spot, 2 * spot))
    assert (once != plain).nonzero().tolist() == [[2, 5]]
    torch.testing.assert_close(twice - once, once - plain, atol=1e-5, rtol=0)


def test_the_light_generator_beats_bicubic_on_images_that_it_has_not_seen(tmp_path):
    with (resources.files("distgan.demo") / "fashion-mnist.npz").open("rb") as file:
        pixels = np.pad(np.concatenate(list(np.load(file).values())), ((0, 0), (2, 2), (2, 2)))[..., None]
    data = {"data.size": 32, "discriminator.backbone": None, "generator.width": 8, "run.precision": "fp32"}
    settings = data | {"train.steps": 150, "log.trackers": [], "optim.decay_start": 75, "data.workers": 0}
    generator = load_generator(train("light-superres", (pixels[1::8], None), tmp_path / "run", settings))
    real = torch.tensor(pixels[::40]).permute(0, 3, 1, 2) / 127.5 - 1
    small = shrink(real)
    ours = generator(torch.randn(len(small), *generator.noise_shape(small)), small)
    assert F.mse_loss(ours, real) < 0.9 * F.mse_loss(F.interpolate(small, scale_factor=4, mode="bicubic"), real)


def test_train_resume_enlarge_and_score(demo_shards, tmp_path):
    words = ["train", "superres-imagenet128", f"data.path={demo_shards}", "run.dir=run", "data.size=32", *NARROW]
    distgan(*words, "train.steps=2", cwd=tmp_path)
    distgan(*words, "train.steps=4", "eval.every=4", "eval.metrics=psnr,ms_ssim", "eval.count=16", cwd=tmp_path)
    assert (tmp_path / "run/samples/4.png").exists() and "bicubic" in (tmp_path / "run/eval/4.json").read_text()
    (tmp_path / "mine/inner").mkdir(parents=True)
    Image.new("RGB", (13, 5), "red").save(tmp_path / "mine/inner/a.jpg")
    distgan("enlarge", "run", "mine", "--out", "large", "--noises", "2", cwd=tmp_path)
    assert Image.open(tmp_path / "large/inner/a.jpg.png").size == (52, 20)
    assert "exists already" in refusal("enlarge", "run", "mine", "--out", "large", cwd=tmp_path)
