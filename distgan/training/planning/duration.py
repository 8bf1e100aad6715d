"""How long a run would take here."""

import time
from datetime import timedelta

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.config.loading import with_values
from distgan.config.plugin_code import plugin_names
from distgan.config.settings import Settings
from distgan.data.loading.prior import ConditionPrior
from distgan.data.loading.stream import blank_images
from distgan.runtime.ranks import Runtime
from distgan.runtime.speed import planning_rate
from distgan.runtime.tuning import wait_for_device
from distgan.training.inputs import blank_pixels
from distgan.training.planning.arithmetic import step_flops
from distgan.training.trainer import Trainer

SHARE_OF_THE_LIMIT = 0.5  # of the matrix rate, which a large step reaches
LONGEST_TRIAL_STEP, TRIAL_SECONDS = 2, 1


def describe_duration(settings: Settings, spec: DataSpec, runtime: Runtime, by_time: bool) -> str:
    """Collective. A short step is timed. A long one is bound by its arithmetic, so that is counted."""
    seconds = 0.0 if plugin_names(settings) else runtime.on_main(lambda: _counted_step(settings, spec, runtime))
    method = "by its arithmetic"
    if seconds < LONGEST_TRIAL_STEP:
        seconds, method = _timed_step(settings, spec, runtime), "as timed without compiling"
    train = settings.train
    steps = round(60 * train.minutes / seconds) if by_time and train.minutes else train.steps
    return (
        f"time: about {timedelta(seconds=round(steps * seconds))} for {steps:,} steps of {seconds:.3g} s on "
        f"{runtime.world_size} × {runtime.device.type}, {method}. Start-up and scores are left out."
    )


def _counted_step(settings: Settings, spec: DataSpec, runtime: Runtime) -> float:
    rate = planning_rate(runtime.device, settings.run.precision)
    return step_flops(settings, spec) / (SHARE_OF_THE_LIMIT * rate * runtime.world_size)


def _timed_step(settings: Settings, spec: DataSpec, runtime: Runtime) -> float:
    settings, device = with_values(settings, {"run.execution": "eager", "train.init_from": None}), runtime.device
    trainer = Trainer(settings, spec, ConditionPrior(), runtime)
    leading = settings.train.real_batches, trainer.plan.local
    conditions = kind_of(spec.condition).blank(spec, trainer.plan.local).to(device)
    batch = blank_images(spec, *leading).to(device), conditions.expand(leading[0], *conditions.shape)
    times: list[float] = []
    while runtime.gather(len(times) < 2 or times[-1] - times[0] < TRIAL_SECONDS)[0]:
        trainer.advance(*batch, blank_pixels(settings, spec, device, *leading))
        wait_for_device(device)
        times.append(time.monotonic())
    return (times[-1] - times[0]) / (len(times) - 1)
