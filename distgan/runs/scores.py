"""The results in a run's folder, of training and of `distgan eval`: which of them compare, and which is best."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from distgan.config.metrics import ALL, METRICS
from distgan.core.errors import UserError, notify
from distgan.runs.folder import RunFolder, read_object

Result = dict[str, Any]
# `method` covers the others, but results of release 0.1.0 have none.
_METHOD = ("method", "protocol", "reference_fingerprint", "count", "real_count", "seed", "truncation", "arithmetic")


def results_at(folder: RunFolder, step: int) -> list[Result]:
    """Of one snapshot, newest first. Where there is none, one empty result."""
    newest = read_object(folder.result(step))
    return [newest, *newest.pop("earlier", ())]


def way_of_scoring(result: Result, metric: str) -> str:
    """Equal for results that can be ranked by the metric."""
    weights = result.get("weights_sha256", {})
    extractor = weights.get(METRICS[metric].reads if metric in METRICS else None, weights.get("inception"))
    return repr([metric, result.get("user_metrics", {}).get(metric), extractor, *map(result.get, _METHOD)])


def deciding_metric(asked: Iterable[str]) -> str:
    first = next(iter(asked), ALL)
    return "fid" if first == ALL else first


def rank(result: Result, scores: Mapping[str, Any]) -> tuple[str, float]:
    """The result's way of scoring, and a number that is lower for better `scores` of that way."""
    metric = deciding_metric(result.get("asked", ()))
    users = result.get("user_metrics", {}).get(metric)
    higher_is_better = users["higher_is_better"] if users else metric in METRICS and METRICS[metric].higher_is_better
    way, score = way_of_scoring(result, metric), scores.get(metric)
    if not isinstance(score, int | float) or not math.isfinite(score):
        return way, math.inf
    return way, -score if higher_is_better else score


def best_scored_steps(folder: RunFolder) -> set[int]:
    """For each way of scoring, the best snapshot by the first metric that was asked for."""
    return {ranking[0].step for ranking in _rankings(folder)}


def best_snapshot(run: str) -> str:
    """What `--best` means. Of several ways of scoring, the one that compares the most snapshots decides."""
    folder = RunFolder(run)
    if not (snapshots := folder.snapshot_folders()):
        raise UserError(f"--best chooses among the snapshots of a run, and '{run}' has none. Name a run.dir.")
    if ranking := max(_rankings(folder), key=lambda each: (len(each), each[0].step), default=None):
        _, step, metric, score = ranking[0]
        news = f"Of {len(ranking)} scored snapshot(s), step {step} is the best, with {metric} {score:.4g}."
    else:
        step = max(snapshots)
        news = f"No snapshot has a score, so --best takes the newest, of step {step}. `eval --all-snapshots` ranks all."
    notify(news)
    return str(snapshots[step])


class _Scored(NamedTuple):
    loss: float
    step: int
    metric: str
    score: float


def _rankings(folder: RunFolder) -> list[list[_Scored]]:
    """The snapshots of each way of scoring, best first."""
    ways: dict[str, list[_Scored]] = {}
    for step in folder.snapshot_folders():
        for result in results_at(folder, step):
            (way, loss), metric = rank(result, result), deciding_metric(result.get("asked", ()))
            if loss < math.inf:
                ways.setdefault(way, []).append(_Scored(loss, step, metric, result[metric]))
    return list(map(sorted, ways.values()))


def scores_of(result: Result, metric: str) -> dict[str, float]:
    """A metric's score and the numbers that come with it, such as `kid` and `kid_std`."""
    keys = (key for key in result if key == metric or (key.startswith(f"{metric}_") and key not in result["metrics"]))
    return {key: result[key] for key in keys if isinstance(result[key], float)}


def titles(result: Result) -> dict[str, str]:
    """Of the built-in metrics that the result holds, and of every number from the user's own."""
    users = {key: key for metric in result.get("user_metrics", ()) for key in (metric, *scores_of(result, metric))}
    return {name: metric.title for name, metric in METRICS.items() if name in result} | users


def worst_classes(classes: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Worst first, by excess over the floor if there is one. Those too rare for that follow, and the unscored last."""
    signs = {"excess": -1, "agreement": 1, "fid": -1, "diversity": 1}
    column = next((name for name in signs if any(row.get(name) is not None for row in classes)), "diversity")
    return sorted(
        classes, key=lambda row: (not is_scored(row), row.get(column) is None, signs[column] * (row.get(column) or 0))
    )


def is_scored(class_row: dict[str, Any]) -> bool:
    return any(class_row.get(name) is not None for name in ("fid", "agreement", "diversity"))
