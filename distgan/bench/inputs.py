"""Synthetic inputs for the benchmarks."""

from pathlib import Path

import numpy as np

from distgan.config.data import Condition, DataSpec
from distgan.config.loading import with_values
from distgan.config.settings import Settings
from distgan.data.loading.prior import ConditionPrior
from distgan.runtime.ranks import Runtime
from distgan.training.trainer import Trainer


def assumed_spec(settings: Settings, classes: int | None = None) -> DataSpec:
    """What the settings leave open. Without `classes`, ImageNet's from 128 pixels on, and CIFAR-10's below."""
    size = settings.data.size or 32
    names = tuple(map(str, range(settings.data.classes or classes or (1000 if size >= 128 else 10))))
    return DataSpec(size=size, channels=settings.data.channels or 3, condition=Condition(kind="class", names=names))


def pair_trainer(settings: Settings, runtime: Runtime) -> Trainer:
    """Eager, for a batch of two, and as on a resume, so that no time goes into the first weights."""
    spec, pair = assumed_spec(settings), {"run.execution": "eager", "train.batch_size": 2, "train.micro_batch": None}
    prior = ConditionPrior.uniform(len(spec.condition.names))
    return Trainer(with_values(settings, pair), spec, prior, runtime, recorded={})


def write_random_set(path: Path, size: int, channels: int, classes: int) -> None:
    """An .npz of smooth random images, which compress about as photographs do."""
    random, count = np.random.default_rng(0), max(classes, 2**23 // size**2)
    coarse = random.integers(0, 248, (count, -(-size // 4), -(-size // 4), channels), np.uint8)
    images = coarse.repeat(4, 1).repeat(4, 2)[:, :size, :size]
    np.savez(path, images + random.integers(0, 8, images.shape, np.uint8), np.arange(count) % classes)
