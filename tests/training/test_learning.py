"""Short real runs, judged by what their samples show."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

import distgan as package
from distgan.config.data import Condition, DataSpec
from distgan.config.loading import load_settings
from distgan.data.loading.prior import ConditionPrior
from distgan.training.trainer import Trainer
from tests.helpers import distgan
from tests.networks import CPU


def test_the_demo_learns_its_classes(tmp_path):
    distgan("demo", "train.steps=500", cwd=tmp_path)
    folder = tmp_path / "distgan-demo"
    assert (folder / "grid.png").exists() and (folder / "run/report.html").exists()
    real = torch.tensor(np.stack([Image.open(path) for path in sorted(folder.glob("photos/*/*.png"))])) / 127.5 - 1
    generator, labels = package.load_generator(folder / "run"), torch.arange(10).repeat_interleave(30)
    samples = generator(torch.randn(300, generator.z_dim, generator=torch.Generator().manual_seed(0)), labels)
    nearest = torch.cdist(samples.flatten(1), real.flatten(1)).argmin(1) // 400
    assert (nearest == labels).float().mean() > 0.5
    assert (samples.view(10, 30, -1).std(1).mean(1) > 0.25 * real.view(10, 400, -1).std(1).mean(1)).all()


def disc(radius):
    image = Image.new("L", (128, 128))
    ImageDraw.Draw(image).circle((64, 64), 8 * radius, 255)
    return np.asarray(image.reduce(8))


def test_samples_follow_a_continuous_condition():
    torch.manual_seed(0)
    radii = torch.linspace(2, 7, 256)[:, None]
    images = torch.tensor(np.stack([disc(radius.item()) for radius in radii]))[..., None]
    condition = Condition(kind="vector", names=("radius",), mean=(4.5,), std=(1.45,))
    settings = load_settings("tiny", ["generator.width=8", "discriminator.width=8", "run.precision=fp32"])
    trainer = Trainer(settings, DataSpec(size=16, channels=1, condition=condition), ConditionPrior(rows=radii), CPU)
    for chosen in torch.randint(256, (500, 1, 32)):
        trainer.advance(images[chosen], radii[chosen])
    asked = torch.linspace(2.5, 6.5, 64)[:, None]
    samples = trainer.averaged_generator()(torch.randn(64, trainer.generator.z_dim), asked)
    measured = ((samples + 1).sum((2, 3)) / 2 / torch.pi).sqrt()
    assert F.l1_loss(measured, asked) < 0.3
