"""What a run has scored, how it has failed, and taking it back to an earlier step."""

import json
import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from distgan.core.errors import UserError
from distgan.core.files import remove_partials, write_json
from distgan.runs.claim import Claim
from distgan.runs.folder import NUMBER, RunFolder, newest_records, numbered
from distgan.runs.ledger import Ledger


def scored_records(folder: RunFolder) -> list[dict[str, Any]]:
    if not folder.metrics.exists():
        return []
    with folder.metrics.open("rb") as lines:
        return [json.loads(line) for line in lines if b'"best_step"' in line and line.endswith(b"\n")]


def note_failure(folder: RunFolder, rank: int, cause: str) -> None:
    """For `distgan status`. A rank's first note stays, since what goes wrong as it leaves is not the cause."""
    with suppress(OSError):
        folder.failure(rank).parent.mkdir(parents=True, exist_ok=True)
        with folder.failure(rank).open("x", encoding="utf-8") as note:
            note.write(f"rank {rank} on {socket.gethostname()}: {cause}")


def rewind(folder: RunFolder, step: int, keep_later: bool) -> Path | None:
    """Take out what the run wrote after `step`. With `keep_later` it moves to the folder returned."""
    refuge = folder.abandoned / str(max(numbered(folder.abandoned), default=0) + 1) if keep_later else None
    ledger = Ledger(folder)
    remove_partials(folder.root, f"{folder.status.name}|{folder.config.name}|{folder.attempts.name}")
    remove_partials(folder.frozen, ".*")
    for parent in (folder.checkpoints, folder.snapshots, folder.averages, folder.samples):
        remove_partials(parent, rf"({NUMBER})(\.png|\.safetensors)?")
    for note in folder.failures():
        note.unlink(missing_ok=True)
    for path in _outputs_after(folder, step, ledger):
        if refuge:
            (refuge / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.move(path, refuge / path.parent.name / path.name)
        else:
            ledger.clear(path)
    if refuge:
        refuge.mkdir(parents=True, exist_ok=True)
        for path in filter(Path.exists, (folder.metrics, folder.config)):
            shutil.copy(path, refuge)
    for log in filter(Path.exists, (folder.metrics, folder.attempts)):
        ends = (end for end, record in newest_records(log) if log == folder.attempts or record["step"] <= step)
        os.truncate(log, next(ends, 0))
    return refuge


def _outputs_after(folder: RunFolder, step: int, ledger: Ledger) -> list[Path]:
    """All that would be taken for the run's work. A user's picture with a number that the run never reached is not."""
    stored = [*reversed(folder.checkpoint_folders().items()), *reversed(folder.snapshot_folders().items())]
    reach = max((number for number, _ in stored), default=0)
    for files in (folder.grids(), folder.results(), folder.memorisation_pictures()):
        stored += [(number, path) for number, path in files.items() if number <= reach or ledger.owns(path)]
    return [path for number, path in (*stored, *folder.average_files().items()) if number > step]


def roll_back(folder: RunFolder, step: int) -> Path | None:
    """Make the checkpoint of `step` the newest, and let the next start change the recipe."""
    claim = Claim(folder)
    claim.wait_until_free()
    steps = list(folder.checkpoint_folders())
    if step not in steps:
        remedy = f"Choose one of {steps}." if steps else "It has none at all; check the path."
        raise UserError(f"{folder.root} has no checkpoint of step {step}. {remedy}")
    with claim.hold():
        write_json(folder.status, {"state": "preempted", "step": step, "checkpoint": step, "rolled_back": True})
        return rewind(folder, step, keep_later=True)
