"""Synthetic inputs for the benchmarks."""

from pathlib import Path

import numpy as np
import torch

from distgan.config import data
from distgan.config.data import DataSpec
from distgan.config.loading import with_values
from distgan.config.settings import Settings
from distgan.data.loading.prior import ConditionPrior
from distgan.runtime.ranks import Runtime
from distgan.training.trainer import Trainer


def assumed_spec(settings: Settings, classes: int | None = None) -> DataSpec:
    """What the settings leave open. Without `classes`, ImageNet's from 128 pixels on, and CIFAR-10's below."""
    return data.assumed_spec(
        settings.data, classes or (1000 if data.assumed_spec(settings.data, 1).size >= 128 else 10)
    )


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


def write_random_vae(folder: Path, channels: int = 4, factor: int = 8, width: int | None = 8, seed: int = 0) -> None:
    """An AutoencoderKL for where the weights do not matter. With no `width`, it costs what Stable Diffusion's does."""
    from diffusers import AutoencoderKL

    stages = factor.bit_length()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * stages,
            up_block_types=("UpDecoderBlock2D",) * stages,
            block_out_channels=[width or min(128 << stage, 512) for stage in range(stages)],
            layers_per_block=1 if width else 2,
            latent_channels=channels,
            norm_num_groups=2 if width else 32,
        ).save_pretrained(folder)
