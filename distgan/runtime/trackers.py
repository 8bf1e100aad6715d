"""TensorBoard and Weights & Biases, through Accelerate's trackers."""

import importlib.util
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from distgan.core.errors import UserError, notify
from distgan.runs.folder import RunFolder, numbered, read_records
from distgan.runtime.accelerators import new_accelerator

# W&B would upload the command line, SLURM's variables, the console, and git's remote and diff. Any can hold a secret.
_WANDB_PRIVACY = {"x_disable_meta": True, "console": "off", "disable_git": True, "save_code": False}


def check_trackers_installed(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"log.trackers names {name}, which is not installed. Run `pip install {name}`.")


class Trackers:
    """`metrics.jsonl` is the record, so a tracker that fails is dropped with a message, and training goes on."""

    def __init__(self, names: Sequence[str], folder: RunFolder, first_step: int, config: dict[str, Any]) -> None:
        # After a rollback the steps repeat with other values, which Weights & Biases takes only as a new run.
        identity = f"{next(read_records(folder.attempts))} {len(numbered(folder.abandoned))}"
        wandb = {
            "name": os.environ.get("WANDB_NAME", folder.root.name),
            "id": f"{zlib.crc32(identity.encode()):08x}",
            "resume": "allow",
            "reinit": "create_new",  # the user's script may have a run of its own
            "dir": folder.logs,
            "config": config,
            "settings": {key: off for key, off in _WANDB_PRIVACY.items() if f"WANDB_{key.upper()}" not in os.environ},
        }
        # purge_step hides what a killed attempt logged beyond its last checkpoint.
        self._options = {"tensorboard": {"purge_step": first_step}, "wandb": wandb}
        # One each, so that the failure of one leaves the other.
        self._accelerators = {name: new_accelerator(log_with=name, project_dir=folder.logs) for name in names}
        self._each(self._start)

    def log(self, values: dict[str, float], step: int) -> None:
        arguments = {"tensorboard": (values, step), "wandb": (values | {"step": step},)}
        self._each(lambda name, accelerator: accelerator.log(*arguments[name]))

    def close(self) -> None:
        self._each(lambda name, accelerator: accelerator.get_tracker(name).finish())  # `end_training` ends the ranks

    def _start(self, name: str, accelerator: Any) -> None:
        project = os.environ.get("WANDB_PROJECT", "distgan") if name == "wandb" else name  # TensorBoard's is its folder
        accelerator.init_trackers(project, init_kwargs=self._options)
        if name == "wandb":  # its own counter cannot go back to a checkpoint's step, so ours is the axis
            run = accelerator.get_tracker(name, unwrap=True)
            run.define_metric("step")
            run.define_metric("*", step_metric="step")

    def _each(self, call: Callable[[str, Any], None]) -> None:
        for name, accelerator in list(self._accelerators.items()):
            try:
                call(name, accelerator)
            except Exception as error:
                del self._accelerators[name]
                notify(f"warning: {name} failed, and the run goes on without it: {error}")
