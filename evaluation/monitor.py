"""Scoring a run, in training or afterwards, into RUN/eval/STEP.json."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from distgan.config.data import DataSettings
from distgan.config.loading import load_settings
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.core.files import write_json
from distgan.data.loading.dataset import open_dataset
from distgan.data.remote.locations import as_folder, is_remote, shown
from distgan.data.sources.registry import training_source
from distgan.evaluation.inputs.opening import model_fingerprint
from distgan.evaluation.options import Options
from distgan.evaluation.scorer import RESULT_VERSION, Scorer
from distgan.models.build import build_generator
from distgan.models.decoded import with_decoder
from distgan.models.families import model_spec
from distgan.runs.folder import RunFolder
from distgan.runs.scores import Result, results_at, scores_of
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
            comparison = self._scorer.prepare(_untrained_snapshot(settings))
            if settings.train.minutes:  # so that the first score takes as long as the later ones
                self._scorer.read_reference(comparison)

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
    spec = model_spec(settings, dataset.spec).in_pixels()
    generator = with_decoder(build_generator(settings.generator, spec, initialise=False))
    prior = dataset.condition_prior(settings.data.balanced)
    return Snapshot(generator, settings.generator, None, spec, prior, step=0, folder=Path(), networks=("generator",))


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


def score_snapshots(run_dir: str | Path, scorer: Scorer) -> list[Result]:
    """Oldest first. A snapshot that has been scored in the same way is not scored again."""
    run, runtime = RunFolder(run_dir), scorer.runtime
    results = []
    for step, folder in runtime.on_main(run.snapshot_folders).items():
        try:
            done = runtime.on_main(partial(_find_done, step, run, scorer))
            if runtime.is_main:
                notify(f"step {step}: {'scored already, skipped' if done else 'scoring'}")
            results.append(done or score_snapshot(step, run, scorer))
        except (UserError, FileNotFoundError):
            if runtime.on_main(folder.exists):
                raise
            if runtime.is_main:
                notify(f"step {step}: skipped, as the run has deleted this snapshot")
    if not results:
        raise UserError(f"'{run_dir}' has no snapshots now. --all-snapshots needs the folder of a run that has one.")
    return results


def score_snapshot(step: int, run: RunFolder, scorer: Scorer) -> Result:
    """Collective. Results of the same snapshot by other settings move to the file's `earlier`."""
    result = scorer(run.snapshot(step), run.memorisation_picture(step)) | {"asked": list(scorer.options.asked)}

    def store() -> None:
        earlier = [old for old in _read(run, step) if not _covers(result, old, old.get("metrics", ()))]
        write_json(run.result(step), result | ({"earlier": earlier} if earlier else {}))

    scorer.runtime.on_main(store)
    return result


def _find_done(step: int, run: RunFolder, scorer: Scorer) -> Result | None:
    wanted = {"identity": scorer.identity(model_fingerprint(run.snapshot(step))), "user_metrics": scorer.user_metrics}
    alike = (old for old in _read(run, step) if scorer.extractors.hashes.items() <= old["weights_sha256"].items())
    return next((old for old in alike if _covers(old, wanted, scorer.options.asked)), None)


def _covers(result: Result, other: Result, metrics: Iterable[str]) -> bool:
    """Whether a result holds these metrics of another, of the same snapshot, by the same options and code."""
    ours, theirs = (found.get("user_metrics", {}) for found in (result, other))
    held = {*result["metrics"], *result.get("asked", ())}
    same = all(name in held and ours.get(name) == theirs.get(name) for name in metrics)
    return same and result.get("identity") == other.get("identity")


def _read(run: RunFolder, step: int) -> list[Result]:
    path = run.result(step)
    if not path.exists() or not path.stat().st_size:
        return []
    newest, *earlier = results_at(run, step)
    if "weights_sha256" not in newest:
        raise UserError(f"'{path}' is damaged or no result of distgan's, and would be overwritten. Move it.")
    if newest.get("version", 0) > RESULT_VERSION:
        raise UserError(f"'{path}' is a result of version {newest['version']}, from a newer distgan. Upgrade.")
    return [newest, *earlier]
