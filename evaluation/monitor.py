"""Scoring during training."""

from pathlib import Path

import torch

from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.data.loading.dataset import Dataset, open_dataset
from distgan.evaluation.history import score_snapshot
from distgan.evaluation.inputs.run_data import run_scorer
from distgan.evaluation.options import Options
from distgan.evaluation.protocols import ALL
from distgan.models.build import build_generator, model_spec
from distgan.runs.folder import RunFolder
from distgan.runs.scores import HIGHER_IS_BETTER
from distgan.runtime.ranks import Runtime
from distgan.snapshots.snapshot import Snapshot


class Monitor:
    """Whatever would stop a score, such as missing weights, stops the constructor."""

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        asked = settings.eval
        if settings.run.dir is None:
            raise UserError("Scoring in training needs run.dir.")
        dataset = open_dataset(settings.data, quiet=True)
        options = Options(
            metrics=asked.metrics,
            protocol=asked.protocol,
            count=asked.count,
            real_count=asked.real_count,
            seed=asked.seed,
            precision=asked.precision,
        )
        self._run, self._runtime = RunFolder(settings.run.dir), runtime
        self._told: set[str] = set()
        self._scorer = run_scorer(asked.reference, settings.data, options, runtime)
        with torch.random.fork_rng(devices=[]):
            self._scorer.check(_untrained_snapshot(settings, dataset))
        self.deciding = "fid" if options.metric_names[0] == ALL else options.metric_names[0]

    def __call__(self, snapshot: Path) -> dict[str, float]:
        device = self._runtime.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            result = score_snapshot(Path(snapshot), self._run, self._scorer)
        for note in result["notes"]:
            if self._runtime.is_main and note not in self._told:
                notify(f"note: {note}")
            self._told.add(note)
        prefixes = tuple(result["metrics"])
        return {name: value for name, value in result.items() if name.startswith(prefixes) and isinstance(value, float)}

    def is_better(self, new: dict[str, float], old: dict[str, float]) -> bool:
        """By the first of `eval.metrics`."""
        if self.deciding not in new or self.deciding not in old:
            return self.deciding in new
        change = new[self.deciding] - old[self.deciding]
        return change > 0 if self.deciding in HIGHER_IS_BETTER else change < 0


def _untrained_snapshot(settings: Settings, dataset: Dataset) -> Snapshot:
    """Stands in for the run's snapshots, so that the start meets every refusal that the first score would."""
    spec = model_spec(settings, dataset.spec)
    generator = build_generator(settings.generator, spec, initialise=False)
    prior = dataset.condition_prior(settings.data.balanced)
    return Snapshot(generator, settings.generator, None, spec, prior, step=0, folder=Path(), networks=("generator",))
