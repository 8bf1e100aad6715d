"""Which settings may change when a run goes on, and the refusal of those that may not."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from distgan.config.credentials import write_guarded
from distgan.config.data import READING_KEYS
from distgan.config.loading import flatten, load_settings, to_yaml, with_values
from distgan.config.settings import Settings
from distgan.errors import UserError, notify
from distgan.files import check_writable
from distgan.run_folder import RunFolder, read_object, step_folders

# These leave the mathematics alone. The data is compared by its content, not by its path.
FREE = (
    *("checkpoint.", "snapshot.", "log.", "eval."),
    *(f"data.{key}" for key in (*READING_KEYS, "size", "channels", "classes")),
    *("run.dir", "run.precision", "run.execution", "run.deterministic", "run.hang_minutes"),
    *("train.steps", "train.micro_batch", "train.recompute", "train.max_loss"),
)
# These may change after a rollback or a divergence. All others make another run.
RECIPE = ("optim.", "loss.", "augment.", "train.d_steps", "train.g_batch_multiple", "train.ema_", "train.fake_")
LOCATIONS = ("data.path", "eval.reference")  # a URL may hold a token, so these stay out of logs and checkpoints
CONFIG_HEADER = "# The settings of this run, as distgan resolved them. `distgan train` takes this file.\n"
ORIGIN_MARK = "# origin: "


class RepeatsDivergence(UserError):
    """The run diverged, and nothing has been changed since."""


@dataclass(frozen=True)
class Origin:
    """What the user chose, as against what a preset or a default of this release filled in."""

    preset: str | None
    given: tuple[str, ...]


def load_for_run(config: str, overrides: Sequence[str]) -> Settings:
    """A run's own config.yaml means the folder that it lies in, even if that has been moved or copied."""
    beside = RunFolder(Path(config).parent)
    is_own = Path(config) == beside.config and _is_resolved(beside.config) and beside.attempts.exists()
    return load_settings(config, [f"run.dir={beside.root.absolute()}", *overrides] if is_own else overrides)


def find_origin(config: str, overrides: Sequence[str]) -> Origin | None:
    """Of a config that `load_settings` has accepted. A run's own config.yaml has none: it spells out every value."""
    if _is_resolved(Path(config)):
        return None
    given = {override.partition("=")[0] for override in overrides}
    name: str | None = config
    folder = Path()
    while name and (path := folder / Path(name).expanduser()).is_file():
        tree = yaml.safe_load(path.read_bytes()) or {}
        parent = tree.pop("extends", None)
        name, folder = parent and str(parent), path.parent
        for section, content in tree.items():
            given.update([f"{section}.{key}" for key in content] if isinstance(content, dict) else [section])
    return Origin(name, tuple(sorted(given)))


def run_folder_of(settings: Settings) -> RunFolder:
    if not settings.run.dir:
        raise UserError("No run folder is set. Add run.dir=runs/NAME.")
    folder = RunFolder(settings.run.dir)
    if folder.root.exists() and not folder.root.is_dir():
        raise UserError(f"run.dir={folder.root} is a file. Name a folder.")
    return folder


def with_absolute_paths(settings: Settings) -> Settings:
    """So that the run's config.yaml means the same in any working directory."""
    if not settings.data.path:
        raise UserError("No data is set. Add data.path=SHARDS, a folder that `distgan pack` wrote.")
    paths = {"run.dir": settings.run.dir}
    if ":" not in settings.data.path or os.path.exists(settings.data.path):
        paths["data.path"] = settings.data.path
    return with_values(
        settings, {key: os.path.abspath(os.path.expanduser(path)) for key, path in paths.items() if path}
    )


def recorded_settings(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in flatten(settings).items() if key not in LOCATIONS}


def write_config(settings: Settings, origin: Origin | None) -> None:
    folder = run_folder_of(settings)
    origin = origin or _stored_origin(folder)
    note = f"{ORIGIN_MARK}{json.dumps(vars(origin))}\n" if origin else ""
    write_guarded(folder.config, CONFIG_HEADER + to_yaml(settings) + note)


def earlier_start(folder: RunFolder) -> dict[str, Any]:
    """The record of the run's last start; empty if there is no work in the folder that a new run would spoil."""
    checkpoints = list(step_folders(folder.checkpoints).values())
    logged = folder.metrics.exists() and folder.metrics.stat().st_size > 0
    if not (checkpoints or logged or step_folders(folder.snapshots)):
        return {}
    stored = (read_object(path / "checkpoint.json").get("attempt") for path in reversed(checkpoints))
    attempt = folder.last_attempt() or next(filter(None, stored), {})
    if "settings" not in attempt:
        raise UserError(f"{folder.root} holds results that are not those of a distgan run. Use another run.dir.")
    return attempt


def settings_for_folder(settings: Settings, origin: Origin | None = None) -> Settings:
    """The settings to start or to resume with. Refuses a folder that holds another run, and writes nothing."""
    settings = with_absolute_paths(settings)
    folder = run_folder_of(settings)
    earlier = earlier_start(folder)
    if not earlier:
        _refuse_foreign_files(folder, settings)
        return settings
    settings = _keep_inherited(settings, origin, earlier["settings"], _stored_origin(folder))
    status = folder.read_status()
    diverged = status.get("state") == "diverged"
    changes = differences(earlier["settings"], flatten(settings))
    bound = [key for key in changes if not key.startswith(FREE)]
    fixed = [key for key in bound if not key.startswith(RECIPE)]
    checkpoint = max(step_folders(folder.checkpoints), default=None)
    if fixed or (bound and not diverged and not status.get("rolled_back")):
        listed = "".join(f"\n  {key}: {changes[key]}" for key in bound)
        remedy = f"Use another run.dir, or go on as before with `distgan train {folder.config}`."
        if not fixed and checkpoint:
            remedy += f" To go on with the new settings, first run `distgan rollback {folder.root} {checkpoint}`."
        raise UserError(f"{folder.root} holds another run. These settings differ:{listed}\n{remedy}")
    if diverged and not bound and not {"train.max_loss", "run.precision"} & set(changes):
        raise RepeatsDivergence(
            f"The run in {folder.root} diverged at step {status['step']}, and these settings would repeat that. Change "
            "one, such as optim.g_lr or optim.d_lr, or go back to an earlier checkpoint with `distgan rollback`."
        )
    return settings


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A key that only one side knows came or went with a release, and is no difference."""
    return {key: f"{before[key]!r} before, {now[key]!r} now" for key in now if before.get(key, now[key]) != now[key]}


def _keep_inherited(settings: Settings, origin: Origin | None, before: dict[str, Any], was: Origin | None) -> Settings:
    """A run keeps the values that it started with when a new release changes its preset or a default."""
    if not origin or not was or origin.preset != was.preset:
        return settings
    kept = [key for key in differences(before, flatten(settings)) if key not in (*origin.given, *was.given)]
    if kept:
        notify(f"The run keeps its {', '.join(kept)}, for which the preset or the defaults now have other values.")
    return with_values(settings, {key: before[key] for key in kept})


def _is_resolved(config: Path) -> bool:
    return config.is_file() and config.read_bytes().startswith(CONFIG_HEADER.encode())


def _stored_origin(folder: RunFolder) -> Origin | None:
    lines = folder.config.read_text("utf-8").splitlines() if _is_resolved(folder.config) else []
    notes = (json.loads(line.removeprefix(ORIGIN_MARK)) for line in lines if line.startswith(ORIGIN_MARK))
    return next((Origin(note["preset"], tuple(note["given"])) for note in notes), None)


def _refuse_foreign_files(folder: RunFolder, settings: Settings) -> None:
    check_writable(folder.root, "run.dir")
    if _is_resolved(folder.config):
        return
    # Other commands would take such a folder for the run, and score against its samples.
    for pattern, what in (("index.bin", "data"), ("*.tar", "data"), ("generator.safetensors", "a snapshot")):
        if any(folder.root.glob(pattern)):
            raise UserError(f"run.dir={folder.root} holds {what}. Give the run a folder of its own, such as runs/a.")
    clashes = [path for path in (folder.status, folder.attempts, folder.samples, folder.eval) if path.exists()]
    if folder.config.exists() and not _gives(folder.config, settings):
        clashes.append(folder.config)
    if clashes:
        raise UserError(f"The run would overwrite {clashes[0]}, which no run here wrote. Use another run.dir.")


def _gives(config: Path, settings: Settings) -> bool:
    try:
        changes = differences(flatten(load_settings(config)), flatten(settings))
    except UserError:
        return False
    return all(key.startswith(FREE) for key in changes)
