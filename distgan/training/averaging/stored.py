"""The power-function averages of one step as a file, and a snapshot of any width from those files."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from distgan.config.loading import load_settings
from distgan.core.errors import UserError, notify
from distgan.data.loading.prior import ConditionPrior
from distgan.models.plain import bare, copy_of
from distgan.runs.folder import RunFolder
from distgan.runtime.ranks import Runtime
from distgan.snapshots.snapshot import load_snapshot, save_snapshot
from distgan.snapshots.tensor_files import read_sealed, write_sealed
from distgan.training.averaging.profiles import Profile, kept_averages, mixture, name_of
from distgan.training.averaging.statistics import Conditions, refit
from distgan.training.outputs.checkpoint import part_of
from distgan.training.trainer import Trainer, prefixed

ROUGH = 0.15  # relative error of the weights over time


def averages_of(trainer: Trainer) -> dict[str, Tensor]:
    """With all that `refit` needs as it is at this step. Frozen weights are in every snapshot."""
    state, conditions = bare(trainer.generator).state_dict(keep_vars=True), trainer.standing_conditions
    parts = {
        "buffers": {name: value for name, value in state.items() if not isinstance(value, nn.Parameter)},
        "conditions": conditions.tensors() if isinstance(conditions, ConditionPrior) else {"images": conditions},
    }
    for label, weights in trainer.averages().items():
        if kept_averages(trainer.settings)[label]:
            parts[label] = {name: _halved(value) for name, value in weights.items() if name in state}
    return prefixed(parts)


def write_averages(tensors: dict[str, Tensor], trainer: Trainer, path: Path) -> None:
    widths = [width for width in kept_averages(trainer.settings).values() if width]
    resting = [name for name, layer in bare(trainer.generator).named_modules() if not layer.training]
    write_sealed(tensors, path, {"widths": json.dumps(widths), "in_eval_mode": json.dumps(resting)})


class StoredAverages:
    """Those of a run up to `step`, by default its newest. A module of the user's own serves as the generator."""

    def __init__(self, run: RunFolder, step: int | None, runtime: Runtime, module: nn.Module | None = None) -> None:
        self.run, self.runtime, self.module = run, runtime, module
        files = run.average_files()
        if not files and (whole := RunFolder(run.root.absolute().parent.parent)).average_files():
            raise UserError(f"'{run.root}' is a part of the run '{whole.root}', which holds the averages. Name that.")
        if not files:
            raise UserError(
                f"'{run.root}' holds no power-function averages. Name the folder of a run that has stored some, which "
                "one with train.ema_decay or train.ema_half_life does only if it also has train.ema_widths=0.05,0.1."
            )
        self.step = max(files) if step is None else step
        if self.step not in files:
            raise UserError(f"'{run.root}' has no averages of step {step}. Choose one of {list(files)}.")
        self.profiles: list[Profile] = []
        for each in (each for each in files if each <= self.step):
            try:
                self.profiles += [(each, width) for width in json.loads(self._read(each)[1]["widths"] or "")]
            except UserError:
                if each == self.step:
                    raise
                notify(f"warning: {files[each]} is damaged, and is left out.")

    @torch.no_grad()
    def write_snapshot(self, width: float, folder: Path) -> None:
        module = None if self.module is None else copy_of(self.module)
        model = load_snapshot(self.run.root, self.runtime.device, freeze=False, module=module, decoded=False)
        network, (tensors, seal) = bare(model.generator), self._read(self.step)
        network.load_state_dict(part_of(tensors, "buffers") | self._mixed(width), strict=False)
        resting = json.loads(seal["in_eval_mode"] or "")
        for name, layer in network.named_modules():
            layer.training = name not in resting
        stored = part_of(tensors, "conditions")
        conditions: Conditions = stored["images"] if "images" in stored else ConditionPrior.from_tensors(stored)
        refit(model.generator, load_settings(self.run.config), conditions, self.runtime)
        save_snapshot(
            folder, model.generator, model.settings, model.spec, model.prior, self.step, teachers=model.teachers
        )

    def _mixed(self, width: float) -> dict[str, Tensor]:
        found, error = mixture(self.profiles, (self.step, width))
        if error > ROUGH:
            notify(
                f"warning: the stored averages give width {width} only roughly ({error:.0%} off). "
                "For that, train with a nearer one among train.ema_widths, or with more snapshot.milestones."
            )
        shares = dict(zip(self.profiles, found, strict=True))
        sums: dict[str, Tensor] = {}
        totals: dict[str, float] = {}  # a weight that was frozen for a time is missing from some files
        for step in sorted({step for (step, _), share in shares.items() if share}):
            tensors = self._read(step)[0]
            for label, share in ((name_of(key[1]), share) for key, share in shares.items() if key[0] == step and share):
                for name, value in part_of(tensors, label).items():
                    sums[name] = sums.get(name, 0) + share * value.float()
                    totals[name] = totals.get(name, 0) + share
        newest = part_of(tensors, label)
        return {name: sums[name] + (1 - totals[name]) * value.float() for name, value in newest.items()}

    def _read(self, step: int) -> tuple[dict[str, Tensor], dict[str, str | None]]:
        tensors, seal = read_sealed(self.run.average_file(step))
        if "widths" not in seal:
            raise UserError(f"{self.run.average_file(step)} holds no averages of distgan's. Move it.")
        return tensors, seal


def _halved(weights: Tensor) -> Tensor:
    halved = weights.half()
    return halved if halved.isfinite().all() else weights
