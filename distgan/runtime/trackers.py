"""TensorBoard and Weights & Biases, through Accelerate's trackers."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from distgan.core.credentials import without_credentials_in
from distgan.core.errors import UserError, notify

# W&B would upload the command line, SLURM's variables, the console, and git's remote and diff. Any can hold a secret.
_WANDB_PRIVACY = {"x_disable_meta": True, "console": "off", "disable_git": True, "save_code": False}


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
                config=without_credentials_in(config),
                settings={key: off for key, off in _WANDB_PRIVACY.items() if f"WANDB_{key.upper()}" not in os.environ},
            ),
        }
        self._trackers = {name: available[name] for name in names}
        self._each(_start)

    def log(self, values: dict[str, float], step: int) -> None:
        self._each(lambda tracker: _log(tracker, values, step))

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())

    def _each(self, call: Callable[[Any], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                call(tracker)
            except Exception as error:
                del self._trackers[name]
                notify(f"warning: {name} failed, and the run goes on without it: {error}")


def _start(tracker: Any) -> None:
    tracker.start()
    if tracker.name == "wandb":  # its own counter cannot go back to a checkpoint's step, so ours is the axis
        tracker.tracker.define_metric("step")
        tracker.tracker.define_metric("*", step_metric="step")


def _log(tracker: Any, values: dict[str, float], step: int) -> None:
    if tracker.name == "wandb":
        tracker.log(values | {"step": step})
    else:
        tracker.log(values, step=step)
