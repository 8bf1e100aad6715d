"""`distgan status`: how a run is doing, from its folder alone."""

import itertools
import statistics
from datetime import timedelta
from pathlib import Path
from typing import Any

from distgan.config.metrics import parse_metrics
from distgan.core.entry import table
from distgan.launch.slurm import UNKNOWN, Queued, queued_jobs
from distgan.runs.claim import Claim
from distgan.runs.folder import RunFolder, newest_records, read_records, runs_in
from distgan.runs.history import scored_records
from distgan.runs.scores import deciding_metric

RECENT_LINES = 9
SHOWN_ATTEMPTS = 5
COLUMNS = ("run", "state", "step", "time left", "best score")


def read_runs(path: Path) -> list[dict[str, Any]]:
    """Of a run, or of each run in a folder of them."""
    folders = runs_in(path)
    jobs = queued_jobs(folders)
    return [_read_run(folder, *jobs.get(folder.root, (None, None))) for folder in folders]


def describe_runs(runs: list[dict[str, Any]]) -> str:
    """All about one run, or a table of several."""
    if len(runs) == 1:
        return "\n".join(f"{name:13}{text}" for name, text in _in_words(runs[0]).items() if text)
    rows = (_in_words(run | {"reason": None}) for run in runs)
    return table([COLUMNS, *([row[name] or "" for name in COLUMNS] for row in rows)])


def _in_words(run: dict[str, Any]) -> dict[str, str | None]:
    attempts = [
        f"{attempt['time']} from step {attempt['step']}, world size {attempt['world_size']}"
        + (f", job {attempt['job_id']}" if attempt["job_id"] else "")
        for attempt in run["attempts"][-SHOWN_ATTEMPTS:]
    ]
    speed = run["images_per_second"]
    return {
        "run": run["run"],
        "state": run["state"] + (f": {run['reason']}" if run["reason"] else ""),
        "job": run["job"] and f"{Queued(run['job'], run['cluster'])} ({run['job_state']})",
        "step": f"{run['step']} of {run['steps']}" if run["steps"] else str(run["step"]),
        "speed": speed and f"{speed:,.0f} images/s, {run['data_wait']:.0%} waiting for data",
        "time left": run["seconds_left"] and f"{timedelta(seconds=round(run['seconds_left']))} of training",
        "best score": run["best"] and "{metric} {value:.4g} at step {step}".format(**run["best"]),
        "collapsed": ", ".join(run["collapsed"]),
        "checkpoints": ", ".join(map(str, run["checkpoints"])),
        "attempts": f"\n{'':13}".join([str(len(run["attempts"])), *attempts]),
    }


def _read_run(folder: RunFolder, job: Queued | None, job_state: str | None) -> dict[str, Any]:
    status, attempts = folder.read_status(), list(read_records(folder.attempts))
    state = status.get("state", "queued" if job and job_state != UNKNOWN else "not started")
    reason = status.get("reason")
    if state == "running" and not Claim(folder).seems_held():
        state, reason = "interrupted", "its process is gone"
    if state in ("interrupted", "preempted") and (failures := folder.failures()):
        state, reason = "interrupted", failures[0].read_text("utf-8")
    lines = [line for _, line in itertools.islice(newest_records(folder.metrics), RECENT_LINES)]
    settings = attempts[-1]["settings"] if attempts else {}
    step = max([status.get("step", 0), *(line["step"] for line in lines[:1] if state == "running")])
    speed = statistics.median(line["images_per_second"] for line in lines) if lines else None
    steps, left = settings.get("train.steps"), None
    if speed and steps and state != "diverged":
        left = (steps - step) * settings["train.batch_size"] * settings["train.d_steps"] / speed
    return {
        "run": str(folder.root),
        "state": state,
        "reason": reason,
        "job": job and job.id,
        "cluster": job and job.cluster,
        "job_state": job_state,
        "step": step,
        "steps": steps,
        "images_per_second": speed,
        "data_wait": statistics.median(line["data_wait"] for line in lines) if lines else None,
        "seconds_left": left,
        "best": _read_best(folder, settings.get("eval.metrics", ["fid"])[0]),
        "collapsed": status.get("collapsed", []),
        "checkpoints": list(folder.checkpoint_folders()),
        "attempts": [{key: attempt[key] for key in ("time", "step", "world_size", "job_id")} for attempt in attempts],
    }


def _read_best(folder: RunFolder, metric: str) -> dict[str, Any] | None:
    scored = {line["step"]: line for line in scored_records(folder)}
    best = scored.get(scored[max(scored)]["best_step"], {}) if scored else {}
    metric = deciding_metric(parse_metrics(metric))
    return {"metric": metric, "value": best[metric], "step": best["step"]} if metric in best else None
