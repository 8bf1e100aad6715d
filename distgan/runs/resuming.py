"""Which settings may change when a run goes on, and the refusal of those that may not."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from distgan.config.data import READING_KEYS
from distgan.config.loading import (
    AUTO,
    Origin,
    Overrides,
    dotted,
    flatten,
    load_settings,
    parse_overrides,
    preset_names,
    read_config,
    setting_of,
    to_yaml,
    validate,
    with_values,
)
from distgan.config.plugin_code import code_digests, plugin_names
from distgan.config.settings import Settings
from distgan.core.credentials import without_credentials_in
from distgan.core.errors import UserError, notify
from distgan.core.files import check_writable
from distgan.core.pretrained import alignment_checksum
from distgan.runs.folder import RunFolder, numbered, read_object
from distgan.runs.ledger import Ledger
from distgan.runs.sources import RECIPE, fine_tuning_values

# These leave the mathematics alone. The data is compared by its content, not by its path.
FREE = (
    *("checkpoint.", "snapshot.", "log.", "eval."),
    *(f"data.{key}" for key in (*READING_KEYS, "size", "channels", "classes", "condition", "label")),
    *("run.dir", "run.precision", "run.execution", "run.deterministic", "run.hang_minutes"),
    *("train.steps", "train.minutes", "train.micro_batch", "train.recompute", "train.max_loss"),
)
# `RECIPE`, and the code of plug-ins, may change after a rollback or a divergence. All others make another run.
EDITED = "the code of "
TEACHER = "loss.alignment_network"
LOCATIONS = ("data.path", "eval.reference")  # a URL may hold a token, so these stay out of logs and checkpoints
CONFIG_HEADER = "# The settings of this run, as distgan resolved them. `distgan train` takes this file.\n"
ORIGIN_MARK = "# origin: "


class RepeatsDivergence(UserError):
    """The run diverged, and nothing has been changed since."""


def load_for_run(config: str | Path, overrides: Overrides = ()) -> Settings:
    """A run's own config.yaml means the folder that it lies in, even if that has been moved or copied."""
    if (inside := RunFolder(config).config).is_file() and str(config) not in preset_names():
        raise UserError(f"'{config}' is a folder. To go on with its run, name {inside}.")
    file, beside = read_config(str(config)), RunFolder(Path(config).parent)
    is_own = Path(config).expanduser() == beside.config and _is_resolved(beside.config)
    is_own = is_own and (beside.attempts.exists() or _shows_training(beside))
    own = file.own | ({"run.dir": str(beside.root.absolute())} if is_own else {}) | parse_overrides(overrides)
    return validate(fine_tuning_values(file.inherited, own) | own)


def find_origin(config: str | Path, overrides: Overrides = ()) -> Origin:
    """Of a config that `load_for_run` has accepted."""
    keys = dotted(overrides) if isinstance(overrides, Mapping) else (word.partition("=")[0] for word in overrides)
    file, typed = read_config(str(config)), frozenset(map(setting_of, keys))
    given = _stored_origin(Path(config)).get("given", map(setting_of, file.own))
    return Origin(_stored_preset(Path(config)) or file.preset, typed | set(given), typed)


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
    if os.path.exists(settings.eval.reference or ""):
        paths["eval.reference"] = settings.eval.reference
    if os.path.isdir(settings.loss.alignment_network):
        paths["loss.alignment_network"] = settings.loss.alignment_network
    if os.path.isdir(settings.discriminator.backbone or ""):
        paths["discriminator.backbone"] = settings.discriminator.backbone
    absolute = {key: os.path.abspath(os.path.expanduser(path)) for key, path in paths.items() if path}
    return with_values(settings, absolute)


def recorded_settings(settings: Settings) -> dict[str, Any]:
    return without_credentials_in({key: value for key, value in flatten(settings).items() if key not in LOCATIONS})


def write_config(settings: Settings, origin: Origin, settled: bool = True) -> None:
    """A config.yaml that the user wrote or edited stays, under another name.

    Until the run has settled what it chooses itself, the file also says which of its values the user gave.
    """
    folder = run_folder_of(settings)
    mark: dict[str, Any] = {"preset": origin.preset or _stored_preset(folder.config)}
    if not settled:
        mark["given"] = sorted(origin.given - ({"train.steps"} if origin.goes_by_time(settings) else set()))
    text = f"{CONFIG_HEADER}{to_yaml(settings)}{ORIGIN_MARK}{json.dumps(mark)}\n"
    if not (folder.config.exists() and folder.config.read_bytes() == text.encode()):
        Ledger(folder).write_text(folder.config, text)


def _shows_training(folder: RunFolder) -> bool:
    status, attempt = folder.read_status(), folder.last_attempt()
    logged = folder.metrics.exists() and folder.metrics.stat().st_size > 0
    stored = any(map(numbered, (folder.checkpoints, folder.snapshots, folder.abandoned)))
    results = folder.grids() or folder.results()
    noted = attempt.get("step") or status.get("checkpoint") or status.get("state") == "finished"
    return bool(logged or stored or noted or (results and (attempt or _is_resolved(folder.config))))


def earlier_start(folder: RunFolder) -> dict[str, Any]:
    """The record of the run's last start; empty if the folder shows no trace of training."""
    if not _shows_training(folder):
        return {}
    checkpoints = reversed(folder.checkpoint_folders().values())
    kept = (read_object(path / "checkpoint.json").get("attempt") for path in checkpoints)
    attempt = folder.last_attempt() or next(filter(None, kept), {})
    if "settings" not in attempt:
        raise UserError(
            f"{folder.root} holds results, but no record of a distgan run that could go on. Use another run.dir."
        )
    return attempt


def settings_for_folder(settings: Settings, origin: Origin) -> Settings:
    """The settings to start or to resume with. Refuses a folder that holds another run, and writes nothing."""
    folder = run_folder_of(settings)
    earlier, status = earlier_start(folder), folder.read_status()
    diverged = status.get("state") == "diverged"
    if before := (earlier or folder.last_attempt()).get("settings"):
        if diverged and not earlier:  # there is no work to go on with, so the recipe that failed is not passed on
            before = {key: value for key, value in before.items() if not key.startswith(RECIPE)}
        settings = _inherit(settings, origin, before, folder)
    settings = with_absolute_paths(settings)
    if not earlier:
        _refuse_foreign_files(folder, settings)
        return settings
    changes = differences(without_credentials_in(earlier["settings"]), recorded_settings(settings))
    for key in differences(earlier.get("code", {}), code_digests(settings)).keys() - changes.keys():
        changes[f"{EDITED}{key}"] = f"{plugin_names(settings)[key]}, or what it imports, has been edited"
    if earlier.get("teacher") and settings.loss.alignment:  # it is known by its weights, as the data is
        changes.pop(TEACHER, None)
        if alignment_checksum(settings.loss.alignment_network) != earlier["teacher"]:
            changes[TEACHER] = f"the weights in '{settings.loss.alignment_network}' are not those of the last start"
    bound = [key for key in changes if not key.startswith(FREE)]
    fixed = [key for key in bound if not key.startswith((*RECIPE, EDITED))]
    checkpoint = max(folder.checkpoint_folders(), default=None)
    if fixed or (bound and not diverged and not status.get("rolled_back")):
        listed = "".join(f"\n  {key}: {changes[key]}" for key in bound)
        undo = "undo the edit and " if any(key.startswith(EDITED) for key in bound) else ""
        remedy = f"Use another run.dir, or {undo}go on as before with `distgan train {folder.config}`."
        if not fixed and checkpoint:
            remedy += f" To go on with the changes, first run `distgan rollback {folder.root} {checkpoint}`."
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


def _inherit(settings: Settings, origin: Origin, before: dict[str, Any], folder: RunFolder) -> Settings:
    """A run keeps each setting that it is not given again. To name another preset is to give its recipe."""
    if _is_resolved(folder.config):
        with suppress(UserError):
            stored = flatten(load_settings(folder.config))
            whole = (key for key in before.keys() & stored if without_credentials_in(stored[key]) == before[key])
            before = before | {key: stored[key] for key in (*LOCATIONS, *whole)}
    same_recipe = origin.preset == _stored_preset(folder.config)
    unsaid = differences(before, flatten(settings)).keys() - origin.given - {"run.dir"}
    kept = {key: before[key] for key in sorted(unsaid) if same_recipe or key.startswith(FREE)}
    settings = with_values(settings, kept)
    timed = _timed_values(settings, before, folder) if origin.goes_by_time(settings) else {}
    if (news := [key for key in kept if key not in timed]) and origin.preset != AUTO:
        notify(f"The run keeps its {', '.join(news)}, which this command does not set.")
    return with_values(settings, timed)


def _timed_values(settings: Settings, before: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """What an earlier start made of its minutes. Other minutes take as many more or fewer steps."""
    if not folder.checkpoint_folders():
        return {}
    if not before.get("train.minutes"):
        raise UserError(f"The run in {folder.root} counts steps, not minutes. To train it longer, raise train.steps.")
    steps = round(before["train.steps"] * settings.train.minutes / before["train.minutes"])
    return {"train.steps": max(steps, *folder.checkpoint_folders()), "optim.decay_start": before["optim.decay_start"]}


def _is_resolved(config: Path) -> bool:
    return config.is_file() and config.read_bytes().startswith(CONFIG_HEADER.encode())


def _stored_origin(config: Path) -> dict[str, Any]:
    lines = config.read_bytes().splitlines() if _is_resolved(config) else []
    mark = ORIGIN_MARK.encode()
    return next((json.loads(line.removeprefix(mark)) for line in lines if line.startswith(mark)), {})


def _stored_preset(config: Path) -> str | None:
    return _stored_origin(config).get("preset")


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
        changes = differences(flatten(load_for_run(config)), flatten(settings))
    except UserError:
        return False
    return all(key.startswith(FREE) for key in changes)
