"""What a run folder says, read once and without disturbing a run that still writes it."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from distgan.conditions import KINDS
from distgan.core.credentials import without_credentials_in
from distgan.core.errors import UserError
from distgan.models.families import own_condition
from distgan.runs.folder import RunFolder, read_object, read_records
from distgan.runs.scores import Result, titles, way_of_scoring

Curve = tuple[np.ndarray, np.ndarray]  # steps and values


class Scores(NamedTuple):
    """Of one metric, all measured in one way."""

    method: str
    steps: np.ndarray
    values: np.ndarray


class Run:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name = folder, name
        self.curves = _read_curves(folder.metrics)
        """What training logged, less the scores."""
        results = {step: read_object(path) for step, path in folder.results().items()}
        self.scores = _by_way(_take_scores(self.curves, results.values()), results)
        """By the metric's title, then by the way of scoring: only scores of one way compare."""
        tables = (result | {"step": step} for step, result in reversed(results.items()) if result.get("classes"))
        self.class_result: Result = next(tables, {})
        """The newest result with a table of classes."""
        self.attempts = list(read_records(folder.attempts))
        self.restarts = np.array([attempt.get("step", 0) for attempt in self.attempts[1:]], dtype=float)
        self.status, self.settings = without_credentials_in([folder.read_status(), _read_settings(folder.config)])

    def hours_at(self, steps: np.ndarray) -> np.ndarray:
        if "seconds" not in self.curves:
            return np.full(len(steps), np.nan)
        return np.interp(steps, *self.curves["seconds"]) / 3600

    @property
    def enlarges(self) -> bool:
        """Then every picture in its grids is a real image, or is made from one."""
        recorded = (attempt.get("settings", {}) for attempt in self.attempts)
        return any(own_condition(settings.get("generator.architecture", "")) for settings in (self.settings, *recorded))

    @property
    def has_label_rows(self) -> bool:
        kinds = {attempt.get("data", {}).get("condition") for attempt in self.attempts}
        return any(kind.has_rows for name, kind in KINDS.items() if name in kinds)


def _read_curves(path: Path) -> dict[str, Curve]:
    # Lines with the same keys share one flat array: 8 bytes a value, and no Python loop over the values.
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    for record in read_records(path):
        if "step" in record:
            table = tables[tuple(record)]
            try:
                table.fromlist(list(record.values()))
            except TypeError:
                table.fromlist([value if isinstance(value, int | float) else math.nan for value in record.values()])
    pieces = defaultdict(list)
    for keys, table in tables.items():
        columns = dict(zip(keys, np.frombuffer(table).reshape(-1, len(keys)).T, strict=True))
        for key in keys:
            pieces[key].append((columns["step"], columns[key]))
    return {key: curve for key, parts in pieces.items() if len((curve := _joined(parts))[0])}


def _joined(parts: list[Curve]) -> Curve:
    steps, values = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(steps, kind="stable")
    order = order[np.isfinite(steps[order] + values[order])]
    return steps[order], values[order]


def _take_scores(curves: dict[str, Curve], results: Iterable[Result]) -> dict[str, Curve]:
    """Out of the log. A loss term may have a metric's name, but is logged at other steps too."""
    names = set(titles(curves)).union(*results) & curves.keys() - {"step", "seconds"}
    scored = curves.get("best_step", ((),))[0]
    return {name: curves.pop(name) for name in sorted(names) if np.isin(curves[name][0], scored).all()}


def _by_way(logged: dict[str, Curve], results: dict[int, Result]) -> dict[str, dict[str, Scores]]:
    """From the files in eval/, which also come from scoring afterwards, and from the log where there is no file."""
    points: dict[str, dict[int, tuple[str, str, float]]] = defaultdict(dict)
    for step, result in results.items():
        for metric, title in titles(result).items():
            if isinstance(score := result.get(metric), int | float) and math.isfinite(score):
                points[title][step] = (way_of_scoring(result, metric), method_of(result), score)
    for metric, title in titles(logged).items():
        for step, score in zip(*logged[metric], strict=True):
            points[title].setdefault(int(step), ("", "as logged", score))
    scores: dict[str, dict[str, Scores]] = {title: {} for title in points}
    for title, by_step in points.items():
        for way, method in dict(by_step[step][:2] for step in sorted(by_step)).items():
            own = sorted((step, score) for step, (other, _, score) in by_step.items() if other == way)
            scores[title][way] = Scores(method, *np.array(own, dtype=float).T)
    return scores


def method_of(result: Result) -> str:
    words = [f"protocol {result.get('protocol', 'unknown')}"]
    if isinstance(result.get("count"), int):
        words.append(f"{result['count']:,} samples")
    if result.get("truncation") is not None:
        words.append(f"truncation {result['truncation']}")
    if result.get("seed"):
        words.append(f"seed {result['seed']}")
    if isinstance(result.get("real_count"), int):
        words.append(f"against {result['real_count']:,} real images")
    # By content, since one set has many paths, and a path may have held several sets.
    hashes = {"reference": result.get("reference_fingerprint"), **result.get("weights_sha256", {})}
    words += (f"{name} {digest[:8]}" for name, digest in hashes.items() if digest)
    return ", ".join(words)


def _read_settings(path: Path) -> dict[str, Any]:
    """Unchecked, so that a run of another release has a report too."""
    try:
        tree = yaml.safe_load(path.read_bytes()) if path.exists() else {}
        return {f"{section}.{key}": value for section, part in (tree or {}).items() for key, value in part.items()}
    except (yaml.YAMLError, AttributeError) as error:
        raise UserError(f"'{path}' is not a run's settings. Restore it, or delete it. ({error})") from None
