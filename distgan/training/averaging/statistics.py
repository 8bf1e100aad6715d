"""Spectral vectors and BN statistics for averaged weights, on which no step has run."""

from collections.abc import Iterator

import torch
from torch import Tensor

from distgan.config.settings import Settings
from distgan.data.loading.prior import ConditionPrior
from distgan.models.generator import Generator
from distgan.models.normalisation import take_standing_statistics
from distgan.models.plain import PlainGenerator, torch_statistics_retaken
from distgan.models.spectral import converge_spectral_vectors
from distgan.runtime.ranks import Runtime
from distgan.training.inputs import stream_seed

MAX_STANDING_BATCH = 64

Conditions = ConditionPrior | Tensor
"""Super-resolution has no prior, so it gives real small images."""


def refit(
    generator: Generator, settings: Settings, conditions: Conditions, runtime: Runtime, stale: bool = True
) -> None:
    """It freezes the generator. Unless they are `stale`, torch's own layers keep their statistics."""
    converge_spectral_vectors(generator)
    with runtime.autocast(), torch_statistics_retaken(generator, stale):
        take_standing_statistics(generator, _batches(generator, settings, conditions, runtime.device))


def _batches(
    generator: Generator, settings: Settings, source: Conditions, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    random, train = torch.Generator().manual_seed(stream_seed(settings.run.seed, "standing")), settings.train
    group = None if isinstance(generator, PlainGenerator) else train.bn_group
    count = min(group or train.batch_size, train.batch_size, MAX_STANDING_BATCH)
    for _ in range(settings.snapshot.standing_batches):
        if isinstance(source, ConditionPrior):
            conditions = source.draw(count, random)
        else:
            conditions = source[torch.randperm(len(source), generator=random)[:count]]
        z = torch.randn(len(conditions), *generator.noise_shape(conditions), generator=random)
        yield z.to(device), conditions.to(device)
