"""Whether a run that an experiment finds in its folder is the one that it would train now."""

import functools
from typing import Any

from distgan.config.data import READING_KEYS, DataSettings
from distgan.config.evaluation import EvalSettings
from distgan.config.plugin_code import code_digests
from distgan.config.settings import Settings
from distgan.core.credentials import without_credentials_in
from distgan.runs.folder import RunFolder, read_records
from distgan.runs.resuming import differences, recorded_settings
from distgan.runs.scores import results_at

# These change neither the networks nor their scores.
_HARMLESS = (
    *("checkpoint.", "log.", "eval.every", "run.dir", "run.hang_minutes"),
    *(f"snapshot.{key}" for key in ("every", "keep", "milestones", "trainable")),
    *(f"data.{key}" for key in READING_KEYS),
)


def objections(run: RunFolder, settings: Settings) -> list[str]:
    """Every start counts, since a run that went on with other settings is neither the one nor the other."""
    found: list[str] = []
    attempts, wanted = list(read_records(run.attempts)), recorded_settings(settings)
    for attempt in attempts:
        changes = differences(without_credentials_in(attempt["settings"]), wanted)
        if settings.optim.schedule == "constant" and attempt["settings"]["train.steps"] < settings.train.steps:
            del changes["train.steps"]  # a longer run passes through the shorter one
        found += [f"{key}: {change}" for key, change in changes.items() if not key.startswith(_HARMLESS)]
        edited = differences(attempt.get("code", {}), code_digests(settings))
        found += [f"{key}: its code was edited" for key in edited if key not in changes]
        if attempt["data_fingerprint"] != _data_fingerprint(settings.data):
            found.append("data.path: the images or labels are others")
        if source := attempt.get("source"):
            from distgan.training.fine_tuning import source_fingerprint

            if source_fingerprint(settings) not in (None, source):
                found.append("train.init_from: its weights are others")
    scored = [line["step"] for line in read_records(run.metrics) if "best_step" in line]
    for step in scored if attempts else ():
        if not (logged := results_at(run, step)[-1]):  # any others come from `distgan eval`, afterwards
            continue
        reference, weights, users = _yardstick(settings.eval, settings.data)
        if logged["reference_fingerprint"] != reference:
            found.append("eval.reference: the images or statistics are others")
        if differences(logged["weights_sha256"], weights):
            found.append("the scoring weights are others")
        if differences(logged.get("user_metrics", {}), users):
            found.append("eval.metrics: a function was edited")
    return list(dict.fromkeys(found))


@functools.cache
def _data_fingerprint(data: DataSettings) -> str:
    from distgan.data.loading.dataset import open_dataset

    return open_dataset(data, quiet=True).fingerprint


@functools.cache
def _yardstick(way: EvalSettings, data: DataSettings) -> tuple[str | None, dict[str, str], dict[str, Any]]:
    """The fingerprint of the reference, the hashes of the extractors' weights, and the user's metrics' code."""
    from distgan.evaluation.monitor import run_scorer
    from distgan.evaluation.scorer import Options, runtime_on

    scorer = run_scorer(way.reference, data, Options(metrics=way.metrics, protocol=way.protocol), runtime_on("cpu"))
    return scorer.real.fingerprint, scorer.extractors.hashes, scorer.user_metrics
