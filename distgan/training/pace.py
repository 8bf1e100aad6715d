"""From `train.minutes` to a number of steps.

The first steps are timed at a steady rate, and the rate falls only after them. So they are the very steps that a run
with the recorded `train.steps` and `optim.decay_start` begins with.
"""

import time
from typing import Any, NamedTuple

from distgan.config.settings import Settings
from distgan.runtime.ranks import Runtime
from distgan.runtime.tuning import wait_for_device
from distgan.training.outputs.telemetry import Meter

UNTIL_TIMED = {"train.steps": 10**9, "optim.decay_start": 10**9}
TIMED_SHARE = 0.3  # of the time that is left after start-up and compiling
MOST_TIMED_SECONDS, LEAST_TIMED_SECONDS = 120, 5
CLOSING_SECONDS = 2  # for the last checkpoint, and Python's exit


class Costs(NamedTuple):
    """In seconds."""

    step: float
    snapshot: float = 0
    score: float = 0

    def of_each_step(self, settings: Settings) -> float:
        periods = (settings.snapshot.every, self.snapshot), (settings.eval.every, self.snapshot + self.score)
        return self.step + sum(seconds / every for every, seconds in periods if every)

    @property
    def of_the_end(self) -> float:
        return self.snapshot + self.score + CLOSING_SECONDS


class Pace:
    """`asked` are the settings before any timing, and `began` is when the user's command did, by `time.monotonic`."""

    def __init__(self, asked: Settings, began: float, meter: Meter, runtime: Runtime) -> None:
        self._asked, self._meter, self._runtime = asked, meter, runtime
        self._deadline = began + 60 * (asked.train.minutes or 0)
        self._steps, self._since, self._enough = 0, meter.seconds, float(MOST_TIMED_SECONDS)

    def count_step(self, warming_up: bool) -> None:
        self._steps += 1
        if warming_up:
            wait_for_device(self._runtime.device)
            self._steps, self._since = 0, self._meter.seconds
            self._enough = min(MOST_TIMED_SECONDS, TIMED_SHARE * self._seconds_left)

    @property
    def has_timed_enough(self) -> bool:
        return self._has_timed(self._enough)

    def can_tell(self, urgent: bool) -> bool:
        """Collective. A checkpoint that is due waits a few seconds for this, and a stop takes what there is."""
        least = 0 if urgent else min(LEAST_TIMED_SECONDS, self._enough)
        return any(self._runtime.gather(self._has_timed(least)))

    def seconds_of_a_step(self) -> float:
        wait_for_device(self._runtime.device)
        return (self._meter.seconds - self._since) / max(1, self._steps)

    def settle(self, step: int, costs: Costs) -> dict[str, Any]:
        """The settings that end the run in time. A fall of the rate begins at the same share of the steps."""
        train, optim = self._asked.train, self._asked.optim
        steps = step + round(max(0, self._seconds_left - costs.of_the_end) / costs.of_each_step(self._asked))
        decay_start = max(step, round(steps * optim.decay_start / train.steps))
        values = {"train.steps": steps, "optim.decay_start": decay_start}
        return values | ({"optim.decay_start": optim.decay_start} if optim.schedule == "constant" else {})

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _has_timed(self, seconds: float) -> bool:
        return self._seconds_left <= 0 or (self._steps > 0 and self._meter.seconds - self._since >= seconds)
