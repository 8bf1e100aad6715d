"""Scoring during training."""

from pathlib import Path

import torch

from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.data.loading.dataset import open_dataset
from distgan.evaluation.history import run_scorer, score_snapshot
from distgan.evaluation.options import Options
from distgan.models.build import build_generator
from distgan.models.families import model_spec
from distgan.runs.folder import RunFolder
from distgan.runs.scores import scores_of
from distgan.runtime.ranks import Runtime
from distgan.snapshots.snapshot import Snapshot


class Monitor:
    """Whatever would stop a score, such as missing weights, stops the constructor."""

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self._run, self._runtime = RunFolder(str(settings.run.dir)), runtime
        self._told: set[str] = set()
        self._scorer = run_scorer(settings.eval.reference, settings.data, Options.of(settings.eval), runtime)
        if both := self._scorer.options.asked.keys() & {*settings.loss.d_terms, *settings.loss.g_terms}:
            raise UserError(f"A metric and a loss term would both be logged as '{min(both)}'. Rename one of them.")
        with torch.random.fork_rng(devices=[]):
            self._scorer.prepare(_untrained_snapshot(settings))

    def __call__(self, snapshot: Path) -> dict[str, float]:
        device = self._runtime.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            result = score_snapshot(int(snapshot.name), self._run, self._scorer)
        for note in result["notes"]:
            if self._runtime.is_main and note not in self._told:
                notify(f"note: {note}")
            self._told.add(note)
        return {key: score for metric in result["metrics"] for key, score in scores_of(result, metric).items()}


def _untrained_snapshot(settings: Settings) -> Snapshot:
    """Stands in for the run's snapshots, so that the start meets every refusal that the first score would."""
    dataset = open_dataset(settings.data, quiet=True)
    spec = model_spec(settings, dataset.spec)
    generator = build_generator(settings.generator, spec, initialise=False)
    prior = dataset.condition_prior(settings.data.balanced)
    return Snapshot(generator, settings.generator, None, spec, prior, step=0, folder=Path(), networks=("generator",))
