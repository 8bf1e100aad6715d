"""Where a run goes on from. Nothing here writes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distgan.config.data import Latents
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.data.loading.dataset import Dataset
from distgan.runs.folder import RunFolder
from distgan.runs.resuming import earlier_start
from distgan.snapshots.snapshot import open_snapshot
from distgan.training.outputs.checkpoint import Position, find_damage, read_attempt, read_position


@dataclass(frozen=True)
class Start:
    position: Position = field(default_factory=Position)
    checkpoint: Path | None = None
    choices: dict[str, Any] | None = None
    turns_back: bool = False
    """What lies beyond this step may not come again, so it is set aside and not deleted."""
    finished: bool = False


def describe_data(dataset: Dataset) -> dict[str, Any]:
    spec = dataset.spec
    return {
        "images": len(dataset),
        "size": spec.size,
        "channels": spec.channels,
        "condition": spec.condition.kind,
        "classes": len(spec.condition.names),
        "VAE": spec.latents.checksum if spec.latents else "none",
    }


def with_first_normalisation(dataset: Dataset, settings: Settings, folder: RunFolder) -> Latents | None:
    """The data's latents, normalised as the networks know them: a fine-tuned model keeps its source's numbers."""
    own, earlier, source = dataset.spec.latents, earlier_start(folder), settings.train.init_from
    if earlier:  # `find_start` has compared the VAEs
        first = earlier.get("latents") and Latents(**earlier["latents"])
    elif source:
        first = open_snapshot(source).config.data.latents
        if (first and first.checksum) != (own and own.checksum):
            before, now = (f"the latents of {each}" if each else "pixels" for each in (first, own))
            remedy = f"Pack the data with --latents {first.vae}" if first else "Set data.latents=false"
            raise UserError(f"'{source}' was trained on {before}, and this run is on {now}. {remedy}.")
        if own and first and first.scale != own.scale:
            notify(f"The latents keep the deviation of {first.scale} that '{source}' knows, not data.latent_std.")
    else:
        return own
    return own and first and own.model_copy(update={"mean": first.mean, "std": first.std, "scale": first.scale})


def find_start(settings: Settings, folder: RunFolder, dataset: Dataset) -> Start:
    earlier, status = earlier_start(folder), folder.read_status()
    if earlier:
        _refuse_other_data(folder, earlier, dataset.fingerprint, describe_data(dataset))
    checkpoints = folder.checkpoint_folders()
    turns_back = bool(earlier) and status.get("state") == "diverged"
    for step, checkpoint in reversed(checkpoints.items()):
        if damage := find_damage(checkpoint):
            notify(f"warning: checkpoint {step} is damaged ({damage}). Falling back to the one before.")
            turns_back = True
            continue
        if step > settings.train.steps:
            raise UserError(
                f"The run in {folder.root} is at step {step}, beyond train.steps={settings.train.steps}. "
                "Raise that, or use another run.dir."
            )
        reached = (status["checkpoint"] or 0) if "checkpoint" in status else max(folder.snapshot_folders(), default=0)
        turns_back = turns_back or step < reached
        finished = step == settings.train.steps and status.get("state") == "finished" and not turns_back
        finished = finished and step in folder.snapshot_folders()
        return Start(read_position(checkpoint), checkpoint, read_attempt(checkpoint)["choices"], turns_back, finished)
    # A job that died before its first checkpoint starts again, but only its status can vouch for that.
    died_early = "checkpoint" in status and not (status["checkpoint"] or checkpoints or earlier.get("step"))
    if earlier and not (died_early and status.get("state") != "finished"):
        raise UserError(
            f"The run in {folder.root} has no intact checkpoint left. Restore one from a backup, or start in another "
            "run.dir; train.init_from can take up a snapshot."
        )
    return Start(turns_back=turns_back or bool(folder.snapshot_folders()))


def _refuse_other_data(folder: RunFolder, earlier: dict[str, Any], fingerprint: str, data: dict[str, Any]) -> None:
    before = {"VAE": "none"} | earlier["data"]
    changes = [f"{key}: {was} before, {data[key]} now" for key, was in before.items() if was != data[key]]
    if earlier["data_fingerprint"] != fingerprint:
        changes.append(f"fingerprint of the content: {earlier['data_fingerprint']} before, {fingerprint} now")
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"{folder.root} holds a run on other data. These differ:{listed}\nSet data.path to the first data, or "
            f"fine-tune in another run.dir with train.init_from={folder.root}."
        )
