"""Small inputs."""

import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from distgan.config.data import Condition, DataSpec
from distgan.config.loading import load_settings
from distgan.config.model import GeneratorSettings
from distgan.data.loading.prior import ConditionPrior
from distgan.data.packing.pack import pack
from distgan.evaluation.monitor import Monitor
from distgan.models.build import build_generator
from distgan.runtime.ranks import Runtime
from distgan.snapshots.snapshot import save_snapshot

ALONE = Runtime(torch.device("cpu"))
CLASSES = Condition(kind="class", names=("ant", "bee", "cat"))


def pixels(count, seed=0, shape=(32, 32), channels=3):
    """Blocks of colour, which survive a resize."""
    coarse = np.random.default_rng(seed).integers(256, size=(count, 8, 8, channels), dtype=np.uint8)
    return coarse.repeat(shape[0] // 8, 1).repeat(shape[1] // 8, 2)


def write(folder, images, classes=None, suffix="png"):
    for index, image in enumerate(images):
        path = Path(folder, classes[index] if classes else "", f"{index:03}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(path)
    return str(folder)


def snapshot(folder, condition=CLASSES, prior=None, step=0, architecture="resnet", origin=None, **spec):
    settings = GeneratorSettings(architecture=architecture, width=4, z_dim=8, embedding=4, spectral_norm=False)
    spec = DataSpec(**{"size": 32, "channels": 3, "condition": condition} | spec)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(step)
        generator = build_generator(settings, spec).eval()
    prior = prior or ConditionPrior.uniform(len(condition.names) if condition.kind == "class" else 0)
    shutil.rmtree(folder, ignore_errors=True)
    save_snapshot(Path(folder), generator, settings, spec, prior, step, origin=origin)
    return str(folder)


def notes(result):
    return " ".join(result["notes"])


def monitor(*overrides):
    if not Path("shards").exists():
        pack(write("real", pixels(24), CLASSES.names * 8), Path("shards"), 32, workers=0)
    settings = load_settings("tiny", ["data.path=shards", "run.dir=run", "eval.every=1", "eval.count=9", *overrides])
    return Monitor(settings, ALONE)
