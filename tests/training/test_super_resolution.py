import numpy as np
import pytest
import torch
from PIL import Image

from distgan.conditions.kinds import shrink
from distgan.sampling import enlarging
from distgan.sampling.generation import to_uint8
from tests.helpers import distgan, refusal
from tests.networks import advanced, make_trainer, spec_of

NARROW = ("generator.width=2", "generator.z_dim=2", "discriminator.width=2", "train.d_steps=1", "train.batch_size=4")


def test_the_condition_is_pillow_s_bilinear_reduction():
    values = np.random.default_rng(0).random((32, 32), np.float32)
    expected = np.asarray(Image.fromarray(values).resize((8, 8), Image.Resampling.BILINEAR))
    assert shrink(torch.tensor(values)[None, None])[0, 0].numpy() == pytest.approx(expected, abs=1e-6)


def test_tiles_give_the_image_of_one_pass(monkeypatch):
    generator = advanced(
        make_trainer(*NARROW, config="superres-imagenet128", spec=spec_of(size=32))
    ).averaged_generator()
    pixels = np.random.default_rng(0).integers(0, 256, (75, 50, 3), np.uint8)
    small = torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    draws = [generator(enlarging.noise_map(5, draw, 0, 0, generator.noise_shape(small)), small) for draw in (0, 1)]
    expected = to_uint8(sum(draws) / 2)[0].permute(1, 2, 0).numpy()
    monkeypatch.setattr(enlarging, "TILE", 32)
    assert np.abs(enlarging.enlarge(generator, pixels, seed=5, noises=2).astype(int) - expected).max() <= 1
    assert not torch.equal(*draws)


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
