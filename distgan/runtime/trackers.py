"""TensorBoard and Weights & Biases, through Accelerate's trackers."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from distgan.core.credentials import without_credentials_in
from distgan.core.errors import UserError, notify
from distgan.runtime.accelerators import new_accelerator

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
        wandb = {
            "name": os.environ.get("WANDB_NAME", run_name),
            "id": run_id,
            "resume": "allow",
            "reinit": "create_new",  # the user's script may have a run of its own
            "dir": logs,
            "config": without_credentials_in(config),
            "settings": {key: off for key, off in _WANDB_PRIVACY.items() if f"WANDB_{key.upper()}" not in os.environ},
        }
        # purge_step hides what a killed attempt logged beyond its last checkpoint.
        options = {"tensorboard": {"purge_step": first_step}, "wandb": wandb}
        # One each, so that the failure of one leaves the other.
        self._accelerators = {name: new_accelerator(log_with=name, project_dir=logs) for name in names}
        self._each(_start, options)

    def log(self, values: dict[str, float], step: int) -> None:
        self._each(_log, values, step)

    def close(self) -> None:
        self._each(lambda name, accelerator: accelerator.get_tracker(name).finish())  # `end_training` ends the ranks

    def _each(self, call: Callable[..., None], *arguments: Any) -> None:
        for name, accelerator in list(self._accelerators.items()):
            try:
                call(name, accelerator, *arguments)
            except Exception as error:
                del self._accelerators[name]
                notify(f"warning: {name} failed, and the run goes on without it: {error}")


def _start(name: str, accelerator: Any, options: dict[str, Any]) -> None:
    project = os.environ.get("WANDB_PROJECT", "distgan") if name == "wandb" else name  # TensorBoard's is its folder
    accelerator.init_trackers(project, init_kwargs=options)
    if name == "wandb":  # its own counter cannot go back to a checkpoint's step, so ours is the axis
        run = accelerator.get_tracker(name, unwrap=True)
        run.define_metric("step")
        run.define_metric("*", step_metric="step")


def _log(name: str, accelerator: Any, values: dict[str, float], step: int) -> None:
    if name == "wandb":
        accelerator.log(values | {"step": step})
    else:
        accelerator.log(values, step)
