"""The real images that a run's settings name, read as the run reads them."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from distgan.config.data import DataSettings
from distgan.config.loading import load_settings
from distgan.core.errors import UserError
from distgan.data.loading.dataset import open_dataset
from distgan.data.remote.locations import as_folder, is_remote, shown
from distgan.data.sources.registry import training_source
from distgan.evaluation.options import Options
from distgan.evaluation.scorer import Scorer
from distgan.runs.folder import RunFolder
from distgan.runtime.ranks import Runtime


def run_scorer(reference: str | None, data: DataSettings, options: Options, runtime: Runtime) -> Scorer:
    """Scores against a run's `eval.reference`, or else against the images and labels that its stream gives."""
    if reference:
        return Scorer(reference, options, runtime)
    # The source has applied these two. Left in, they would tell this score from the same one taken in training.
    scorer = Scorer(training_source(data), replace(options, condition=None, columns=()), runtime)
    scorer.real.name = shown(str(data.path))
    return scorer


def scorer_for(generated: str, real: str, options: Options, runtime: Runtime) -> Scorer:
    """Where `generated` is a run and `real` its own data or reference, its settings fill in what was left out."""
    try:
        settings = load_settings(RunFolder(generated).config)
    except UserError:  # no run, or one that this release cannot resume
        return Scorer(real, options, runtime)
    data = settings.data
    path = _completed(real, data.path) or _moved(real, data, RunFolder(generated))
    if not path or options.labels or options.split:
        return Scorer(_completed(real, settings.eval.reference) or real, options, runtime)
    given: dict[str, str | None] = {"path": path}
    if options.condition or options.columns:
        given |= {"condition": options.condition, "label": ",".join(options.columns) or data.label}
    return run_scorer(None, data.model_copy(update=given), options, runtime)


def _moved(given: str, data: DataSettings, run: RunFolder) -> str | None:
    """None unless `given` holds the run's own shards, for which the run has settings that decide their reading."""
    if data.label or data.condition or data.skip_damaged:
        with suppress(UserError):
            found = open_dataset(data.model_copy(update={"path": given}), quiet=True)
            return given if found.fingerprint == run.last_attempt().get("data_fingerprint") else None
    return None


def _completed(given: str, stored: str | None) -> str | None:
    """None unless both name one place. A URL without credentials gets the stored ones."""
    if not stored:
        return None
    if is_remote(given):
        return stored if given == shown(stored) else given if shown(given) == shown(stored) else None
    places = {os.path.realpath(as_folder(str(Path(path).expanduser()))) for path in (given, stored)}
    return given if len(places) == 1 else None
