"""Small networks and trainers, in the test's own process."""

from contextlib import contextmanager

import torch

from distgan.conditions import kind_of
from distgan.config.data import Condition, DataSpec
from distgan.config.loading import with_values
from distgan.config.python_objects import provide
from distgan.data.loading.prior import ConditionPrior
from distgan.runs.resuming import load_for_run
from distgan.runtime.ranks import Runtime
from distgan.training.inputs import blank_pixels
from distgan.training.trainer import Trainer

CPU = Runtime(torch.device("cpu"))
NARROW = ("generator.width=4", "discriminator.width=4", "train.batch_size=8", "run.precision=fp32", "train.steps=20")


def spec_of(kind="class", size=16, channels=3, width=3):
    names = tuple(map(str, range(width))) if kind in ("class", "multilabel", "vector") else ()
    moments = {"mean": (0.5,) * width, "std": (0.3,) * width} if kind == "vector" else {}
    return DataSpec(size=size, channels=channels, condition=Condition(kind=kind, names=names, **moments))


def make_trainer(*overrides, config="tiny", spec=None, runtime=CPU, recorded=None, objects=None):
    """`objects` are by setting, as `distgan.train` takes them."""
    spec = spec or spec_of()
    if spec.condition.kind in ("multilabel", "vector"):
        prior = ConditionPrior(rows=kind_of(spec.condition).blank(spec, 4) + 1)
    else:
        prior = ConditionPrior.uniform(len(spec.condition.names))
    taken = set()
    names = {key: provide(value, taken) for key, value in (objects or {}).items()}
    return Trainer(with_values(load_for_run(config, [*NARROW, *overrides]), names), spec, prior, runtime, recorded)


def batch_for(trainer):
    """This rank's share of a random global batch that depends on the step alone."""
    random, train, spec = torch.Generator().manual_seed(trainer.step), trainer.settings.train, trainer.spec
    shape, width = (train.real_batches, train.batch_size), len(spec.condition.names)
    images = torch.randint(256, (*shape, spec.size, spec.size, spec.channels), generator=random, dtype=torch.uint8)
    if spec.latents:
        images = torch.randn(*shape, *spec.latents.stored_shape, generator=random)
    conditions = torch.randint(width or 1, shape, generator=random)
    if spec.condition.kind in ("multilabel", "vector"):
        conditions = torch.rand(*shape, width, generator=random).round()
    runtime, parts = trainer.runtime, [images, conditions]
    if (pixels := blank_pixels(trainer.settings, spec, CPU.device, *shape)) is not None:
        parts.append(pixels.random_(generator=random))
    return [part.chunk(runtime.world_size, 1)[runtime.rank].to(runtime.device) for part in parts]


def advanced(trainer, steps=1):
    for _ in range(steps):
        trainer.advance(*batch_for(trainer))
    return trainer


@contextmanager
def float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)
