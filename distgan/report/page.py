"""report.html: which charts and tables it has."""

import json
import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from distgan.core.credentials import without_credentials_in
from distgan.core.errors import UserError
from distgan.core.files import check_output_file, write_text
from distgan.report import charts, pictures
from distgan.report.charts import Scale, Series, chart
from distgan.report.runs import Run, method_of
from distgan.runs.folder import RunFolder, runs_in
from distgan.runs.scores import worst_classes

MOST_RUNS = 200
GRID_BYTES = 24_000_000  # for all runs together
CLASS_SAMPLE_SECONDS = 30  # likewise
CLASS_COLUMNS = {
    "count": "Samples",
    "real_count": "Real",
    "fid": "FID",
    "floor": "Floor",
    "excess": "Excess",
    "diversity": "Diversity",
    "agreement": "Agreement",
}
NOT_CHARTED = {"step", "seconds", "best_step", "scoring"}
# Title, scale, and the log's keys with their labels.
TRAINING_CHARTS: tuple[tuple[str, Scale, dict[str, str]], ...] = (
    ("Discriminator loss", "linear", {"d_loss": ""}),
    ("Generator loss", "linear", {"g_loss": ""}),
    ("Logits", "linear", {"real_logit": "real", "fake_logit": "fake"}),
    ("Largest singular value, G", "log if wide", {"g_sigma_max": ""}),
    ("Largest singular value, D", "log if wide", {"d_sigma_max": ""}),
    ("Gradient norms", "log if wide", {"g_grad_norm": "G", "d_grad_norm": "D"}),
    ("Speed, images a second", "from zero", {"images_per_second": ""}),
    ("Data wait, share of the time", "from zero", {"data_wait": ""}),
    ("Learning rates", "from zero", {"g_lr": "G", "d_lr": "D"}),
    ("Mean sign of real logits", "linear", {"real_sign": ""}),
    ("Augmentation probability", "from zero", {"augment_probability": ""}),
    ("Peak memory, GB", "from zero", {"peak_memory_gb": ""}),
    ("Loss scales", "log if wide", {"g_loss_scale": "G", "d_loss_scale": "D"}),
)


def write_report(runs: list[Path], out: Path | None = None, real_images: bool = False) -> Path:
    """Write report.html into the first folder, or to `out`."""
    folders = list({folder.root.resolve(): folder for path in runs for folder in runs_in(path)}.values())
    if len(folders) > MOST_RUNS:
        raise UserError(f"These are {len(folders):,} runs, and a report takes {MOST_RUNS}. Name some of them.")
    target = out or RunFolder(runs[0]).report
    check_output_file(target, "--out", [".html"])
    if target.exists() and target.stat().st_size and " · distgan</title>".encode() not in target.read_bytes():
        raise UserError(f"'{target}' is no report of distgan's, and would be overwritten. Name another with --out.")
    names = _distinct_names([Path(os.path.abspath(folder.root)) for folder in folders])
    read = list(map(Run, folders, names))
    keys = dict.fromkeys(key for run in read for key in run.settings)
    settings = {key: [_shown(run.settings.get(key, "–")) for run in read] for key in keys}
    methods = {scores.method for run in read for by_way in run.scores.values() for scores in by_way.values()}
    ways = {(title, way) for run in read for title, by_way in run.scores.items() for way in by_way}
    mixed = len(ways) > len(dict(ways))

    loader = jinja2.PackageLoader("distgan.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = _number
    page = environment.get_template("page.html.j2").render(
        written=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        frame=charts,
        runs=[_describe(run, len(read), real_images) for run in read],
        methods=sorted(methods),
        mixed=mixed,
        score_charts=list(filter(None, _score_charts(read, name_methods=mixed))),
        training_charts=list(filter(None, _training_charts(read))),
        settings=settings,
        differing={key: values for key, values in settings.items() if len(set(values)) > 1 and key != "run.dir"},
    )
    write_text(target, page.encode(errors="replace").decode())  # a folder's name need not be valid Unicode
    return target


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    names = [path.name for path in paths]
    if len(set(names)) == len(names):
        return names
    return [os.path.relpath(path, os.path.commonpath(paths)) for path in paths]


def _score_charts(runs: Sequence[Run], name_methods: bool) -> Iterator[dict[str, Any] | None]:
    for title in dict.fromkeys(title for run in runs for title in run.scores):
        by_steps, by_hours = [], []
        for colour, run in enumerate(runs):
            for index, (method, steps, values) in enumerate(run.scores.get(title, {}).values()):
                label = _label(runs, run, method if name_methods else "")
                by_steps.append(Series(label, colour, steps, values, index > 0, run.restarts))
                hours, restarts = run.hours_at(steps), run.hours_at(run.restarts)
                by_hours.append(Series(label, colour, hours, values, index > 0, restarts))
        yield chart(f"{title} against steps", "step", by_steps, "log if wide" if title == "FID" else "linear")
        if title == "FID":
            yield chart("FID against hours", "hours of training", by_hours, "log if wide")


def _training_charts(runs: Sequence[Run]) -> Iterator[dict[str, Any] | None]:
    alone = len(runs) == 1
    known = NOT_CHARTED.union(*(keys for _, _, keys in TRAINING_CHARTS))
    others = dict.fromkeys(key for run in runs for key in run.curves if key not in known)  # such as loss terms
    for title, scale, keys in [*TRAINING_CHARTS, *((key, "linear", {key: ""}) for key in others)]:
        series = [
            Series(_label(runs, run, label), part if alone else colour, *curve, part > 0 and not alone, run.restarts)
            for colour, run in enumerate(runs)
            for part, (key, label) in enumerate(keys.items())
            if (curve := run.curves.get(key))
        ]
        yield chart(title, "step", series, scale)


def _label(runs: Sequence[Run], run: Run, detail: str) -> str:
    return ": ".join(filter(None, [run.name if len(runs) > 1 else "", detail]))


def _describe(run: Run, runs: int, real_images: bool) -> dict[str, Any]:
    grids = run.folder.grids()
    shareable = grids if real_images else pictures.without_real_data(run, grids)
    last = {key: float(values[-1]) for key, (_, values) in run.curves.items()}
    # The best of the newest way of scoring.
    fid = max(run.scores.get("FID", {}).values(), key=lambda scores: scores.steps[-1], default=None)
    return vars(run) | {
        "step": max(int(last.get("step", 0)), run.status.get("step", 0)),
        "steps": run.settings.get("train.steps"),
        "hours": last["seconds"] / 3600 if "seconds" in last else None,
        "speed": float(np.median(run.curves["images_per_second"][1][-20:])) if "images_per_second" in last else None,
        "best": fid and {"fid": float(fid.values.min()), "step": int(fid.steps[fid.values.argmin()])},
        "grids": pictures.sample_grids(shareable, GRID_BYTES // runs),
        "withheld": len(grids) - len(shareable),
        "nearest": pictures.nearest_real_images(run) if real_images else None,
        "classes": _class_table(run, CLASS_SAMPLE_SECONDS / runs) if run.class_result else None,
    }


def _class_table(run: Run, seconds: float) -> dict[str, Any]:
    result = run.class_result
    columns = {key: title for key, title in CLASS_COLUMNS.items() if key in result["classes"][0]}
    rows = worst_classes(result["classes"])
    snapshots = run.folder.snapshot_folders()
    shown = min(snapshots, key=lambda step: abs(step - result["step"]), default=None)
    strips, problem = {}, "The run has no snapshot."
    if shown is not None:
        try:
            strips, problem = pictures.class_strips(snapshots[shown], [row["name"] for row in rows], seconds), ""
        except Exception as error:  # the generator may be a user's code, and the scores are worth showing without it
            problem = without_credentials_in(str(error))
    table = {"step": result["step"], "method": method_of(result), "columns": columns, "rows": rows}
    return table | {"strips": strips, "samples_step": shown, "problem": problem}


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"
    return f"{value:,}" if isinstance(value, int) else "–"
