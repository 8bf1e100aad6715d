"""TensorBoard and Weights & Biases, through Accelerate's trackers."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from distgan.errors import UserError, notify


def check_trackers_installed(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"log.trackers names {name}, which is not installed. Run `pip install {name}`.")


class Trackers:
    """`metrics.jsonl` is the record, so a tracker that fails is dropped with a message, and training goes on."""

    def __init__(
        self, names: Sequence[str], logs: Path, run_name: str, run_id: str, first_step: int, config: dict[str, Any]
    ) -> None:
        from accelerate.tracking import TensorBoardTracker, WandBTracker

        available = {
            # purge_step hides what a killed attempt logged beyond its last checkpoint.
            "tensorboard": TensorBoardTracker("tensorboard", logs, purge_step=first_step),
            "wandb": WandBTracker(
                os.environ.get("WANDB_PROJECT", "distgan"),
                name=os.environ.get("WANDB_NAME", run_name),
                id=run_id,
                resume="allow",
                dir=logs,
                config=config,
            ),
        }
        self._trackers = {name: available[name] for name in names}
        self._each(lambda tracker: tracker.start())

    def log(self, values: dict[str, float], step: int) -> None:
        self._each(lambda tracker: tracker.log(values, step=step))

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())

    def _each(self, call: Callable[[Any], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                call(tracker)
            except Exception as error:
                del self._trackers[name]
                notify(f"warning: {name} failed, and the run goes on without it: {error}")
