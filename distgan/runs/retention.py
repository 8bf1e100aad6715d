"""Which checkpoints and snapshots stay, and how much disk they take."""

import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from distgan.config.run import CheckpointSettings, SnapshotSettings
from distgan.config.settings import Settings
from distgan.core.files import remove
from distgan.runs.folder import RunFolder
from distgan.runs.ledger import Ledger

LINE_BYTES = 1500  # in metrics.jsonl and TensorBoard together
Policy = CheckpointSettings | SnapshotSettings


def steps_to_keep(steps: Iterable[int], newest: int, milestones: int, best: Collection[int] = ()) -> set[int]:
    """Milestones are thinned where they lie closest, so they cover the run so far wherever it ends."""
    steps = sorted(steps)
    older, recent = steps[:-newest], steps[-newest:]
    while len(older) > milestones:
        line = [0, *older, recent[0]]
        del older[min(reversed(range(len(older))), key=lambda index: line[index + 2] - line[index])]
    return {*older, *recent, *(step for step in steps if step in best)}


def prune(folders: dict[int, Path], policy: Policy, best: Collection[int], ledger: Ledger) -> None:
    for step in folders.keys() - steps_to_keep(folders, policy.keep, policy.milestones, best):
        if ledger.owns(folders[step]):
            remove(folders[step])


def size_of(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def describe_disk_need(
    settings: Settings,
    folder: RunFolder,
    checkpoint_bytes: int,
    snapshot_bytes: int,
    grid_bytes: int,
    average_bytes: int = 0,
) -> str:
    def written(policy: Policy) -> int:
        return 1 + sum(settings.train.steps // every for every in (policy.every, settings.eval.every) if every)

    def most_at_once(policy: Policy, timed: bool) -> int:
        kept = policy.keep + policy.milestones + bool(settings.eval.every) + 1  # the new one comes before the old goes
        return kept if timed else min(kept, written(policy))

    checkpoints = most_at_once(settings.checkpoint, timed=settings.checkpoint.minutes > 0)
    snapshots = most_at_once(settings.snapshot, timed=False)
    averages = min(most_at_once(settings.snapshot, timed=True), settings.train.steps)
    need = checkpoints * checkpoint_bytes + snapshots * snapshot_bytes + averages * average_bytes
    need += written(settings.snapshot) * grid_bytes + settings.train.steps // settings.log.every * LINE_BYTES
    free = shutil.disk_usage(folder.root).free
    used = len(folder.checkpoint_folders()) * checkpoint_bytes + len(folder.snapshot_folders()) * snapshot_bytes
    used += len(folder.average_files()) * average_bytes
    more = f"{averages} sets of averages of {_bytes(average_bytes)}, " if average_bytes else ""
    text = (
        f"The run needs up to {_bytes(need)} of disk ({checkpoints} checkpoints of {_bytes(checkpoint_bytes)}, "
        f"{snapshots} snapshots of {_bytes(snapshot_bytes)}, {more}grids and logs), and {_bytes(free)} is free."
    )
    if need - used > free:
        text += " That is too little: make room, or lower checkpoint.milestones and snapshot.milestones."
    return text


def _bytes(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
