"""What a run folder says, read once and without disturbing a run that still writes it."""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from distgan.conditions import KINDS
from distgan.core.credentials import without_credentials_in
from distgan.core.errors import UserError
from distgan.models.families import own_condition
from distgan.runs.folder import RunFolder, read_object, read_records

SCORES = {
    "fid": "FID",
    "is": "Inception score",
    "intra_fid": "Intra-class FID",
    "sfid": "sFID",
    "kid": "KID",
    "fd_dinov2": "FD-DINOv2",
    "precision": "Precision",
    "recall": "Recall",
    "density": "Density",
    "coverage": "Coverage",
    "diversity": "Diversity",
    "agreement": "Class agreement",
    "psnr": "PSNR",
    "ms_ssim": "MS-SSIM",
}

Curve = tuple[np.ndarray, np.ndarray]  # steps and values


@dataclass
class Run:
    name: str
    folder: RunFolder
    status: dict[str, Any]
    settings: dict[str, Any]
    attempts: list[dict[str, Any]]
    curves: dict[str, Curve]
    scores: dict[str, dict[str, Curve]]
    """By metric, then by the way in which it was measured: only scores of one way compare."""
    class_result: dict[str, Any]
    """The newest result with a table of classes."""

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

    @property
    def restarts(self) -> np.ndarray:
        return np.array([attempt.get("step", 0) for attempt in self.attempts[1:]], dtype=float)


def read_run(folder: RunFolder, name: str) -> Run:
    curves = _read_curves(folder.metrics)
    scores, class_result = _read_scores(folder, curves)
    attempts = list(read_records(folder.attempts))
    status, settings = without_credentials_in([folder.read_status(), _read_settings(folder.config)])
    return Run(name, folder, status, settings, attempts, curves, scores, class_result)


def _read_curves(path: Path) -> dict[str, Curve]:
    # Lines with the same keys share one flat array: 8 bytes a value, and no Python loop over the values.
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    for record in read_records(path):
        if isinstance(record, dict) and "step" in record:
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


def _read_scores(folder: RunFolder, curves: dict[str, Curve]) -> tuple[dict[str, dict[str, Curve]], dict[str, Any]]:
    """From the files in eval/, which also come from scoring afterwards, and from the log where there is no file."""
    points: dict[str, dict[int, tuple[str, float]]] = {metric: {} for metric in SCORES}
    for metric in SCORES.keys() & curves.keys():
        points[metric] = {int(step): ("as logged", value) for step, value in zip(*curves[metric], strict=True)}
    class_result: dict[str, Any] = {}
    for step, path in step_files(folder.eval, ".json").items():
        result = read_object(path)
        for metric in SCORES.keys() & result.keys():
            if isinstance(result[metric], int | float) and math.isfinite(result[metric]):
                points[metric][step] = (method_of(result), result[metric])
        if result.get("classes"):
            class_result = result | {"step": step}
    scores: dict[str, dict[str, Curve]] = {}
    for metric, by_step in points.items():
        for method in dict.fromkeys(by_step[step][0] for step in sorted(by_step)):
            own = sorted((step, value) for step, (way, value) in by_step.items() if way == method)
            steps, values = np.array(own, dtype=float).T
            scores.setdefault(metric, {})[method] = steps, values
    return scores, class_result


def method_of(result: dict[str, Any]) -> str:
    words = [f"protocol {result.get('protocol', 'unknown')}"]
    if isinstance(result.get("count"), int):
        words.append(f"{result['count']:,} samples")
    if result.get("truncation") is not None:
        words.append(f"truncation {result['truncation']}")
    if isinstance(result.get("real_count"), int):
        words.append(f"against {result['real_count']:,} real images")
    # By content, since one set has many paths, and a path may have held several sets.
    hashes = {"reference": result.get("reference_fingerprint"), **result.get("weights_sha256", {})}
    words += (f"{name} {digest[:8]}" for name, digest in hashes.items() if digest)
    return ", ".join(words)


def step_files(parent: Path, suffix: str) -> dict[int, Path]:
    steps = {path.name.removesuffix(suffix): path for path in parent.glob(f"*{suffix}")}
    return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))


def _read_settings(path: Path) -> dict[str, Any]:
    """Unchecked, so that a run of another release has a report too."""
    try:
        tree = yaml.safe_load(path.read_bytes()) if path.exists() else {}
        return {f"{section}.{key}": value for section, part in (tree or {}).items() for key, value in part.items()}
    except (yaml.YAMLError, AttributeError) as error:
        raise UserError(f"'{path}' is not a run's settings. Restore it, or delete it. ({error})") from None
