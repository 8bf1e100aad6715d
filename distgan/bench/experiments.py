"""Experiments of several runs: variants at an equal budget, and a race to a FID."""

import shlex
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from distgan.bench.reuse import objections
from distgan.bench.stages import DISTGAN
from distgan.config.loading import flatten, with_values
from distgan.config.metrics import ALL, METRICS, parse_metrics
from distgan.config.settings import Settings
from distgan.core.credentials import without_credentials, without_credentials_in
from distgan.core.entry import table
from distgan.core.errors import UserError, notify
from distgan.core.files import check_output_file, write_json
from distgan.effects import idle_in_all, object_to
from distgan.runs.folder import RunFolder, read_object, read_records
from distgan.runs.resuming import Origin, find_origin, load_for_run

PAPER_HEADS = ("projection", "concat-input", "concat-hidden", "acgan")
PAPER_METRICS = ("fid", "intra_fid", "agreement")
Curve = list[dict[str, float]]


class Entry:
    """Settings to be trained once for each seed, and scored after `every(settings)` steps."""

    def __init__(self, name: str, config: str, words: Sequence[str], every: Callable[[Settings], int]) -> None:
        if any(word.startswith(("run.dir=", "run.seed=")) for word in words):
            raise UserError("run.dir and run.seed follow from --out and --seeds. Leave them out.")
        settings, self.origin = load_for_run(config, words), find_origin(config, words)
        if settings.train.minutes:
            raise UserError("These runs are compared at equal steps, so `auto` and train.minutes do not serve here.")
        self.name, self.settings = name, with_values(settings, {"eval.every": every(settings)})

    def runs(self, folder: Path, seeds: int) -> Iterator[tuple[RunFolder, Settings]]:
        for seed in range(seeds):
            run = RunFolder(folder.absolute() / f"seed-{seed}")
            yield run, with_values(self.settings, {"run.dir": str(run.root), "run.seed": seed})

    def curves(self, folder: Path, seeds: int, metrics: Sequence[str]) -> list[Curve]:
        """The scored lines of each seed's log; none if it diverged. Finished runs stay, and stopped ones go on."""
        curves: list[Curve] = []
        for run, settings in self.runs(folder, seeds):
            notify(f"'{self.name}', seed {settings.run.seed}, in {run.root}:")
            if run.read_status().get("state") == "diverged" or _train(run, settings, self.origin) == "diverged":
                curves.append([])
                continue
            lines = [line for line in read_records(run.metrics) if not line.keys().isdisjoint(metrics)]
            if not lines or lines[-1]["step"] != settings.train.steps:
                raise UserError(f"{run.root} has no {' or '.join(metrics)} for its last step. Use another --out.")
            curves.append([{key: line[key] for key in ("step", "seconds", *metrics) if key in line} for line in lines])
        return curves


def compare(config: str, overrides: Sequence[str], variants: Sequence[str], seeds: int, out: Path) -> str:
    """A table of the last scores of each variant: the mean over seeds ± their standard deviation."""
    entries = {}
    for index, variant in enumerate(variants or [f"discriminator.head={head}" for head in PAPER_HEADS]):
        words = [f"eval.metrics={','.join(PAPER_METRICS)}", *overrides, *_words_of(variant)]
        entry = Entry(without_credentials(variant), config, words, lambda given: given.eval.every or given.train.steps)
        entries[out / f"variant-{index}"] = entry
    if len({entry.name for entry in entries.values()}) < len(entries):
        raise UserError("A --variant is given twice. For more runs of each, raise --seeds.")
    asked = parse_metrics([entry.settings.eval.metrics for entry in entries.values()])
    metrics = list(METRICS if ALL in asked else asked)
    results = _results(entries, seeds, metrics, out, {"config": config, "overrides": overrides})
    if ALL in asked:
        taken = {key for curves in results.values() for curve in curves for line in curve for key in line}
        metrics = [metric for metric in metrics if metric in taken]
    rows = [["variant", *metrics, "diverged"]]
    for name, curves in results.items():
        last = [curve[-1] for curve in curves if curve]
        scores = [_spread([line[metric] for line in last if metric in line]) for metric in metrics]
        rows.append([name, *scores, f"{curves.count([])} of {seeds}"])
    return table(rows)


def race(baseline: str, challenger: str, overrides: Sequence[str], steps: int | None, seeds: int, out: Path) -> str:
    """How long the challenger takes to the FID that the baseline ends with. Start-up counts, and scoring does not."""
    common, length = ["eval.metrics=fid", *overrides], [f"train.steps={steps}"] if steps else []
    first = Entry(baseline, baseline, common + length, lambda given: given.train.steps)
    name = f"{challenger} as challenger" if challenger == baseline else challenger
    second = Entry(name, challenger, common, lambda given: given.eval.every or max(1, given.train.steps // 10))
    if {"fid", ALL}.isdisjoint(parse_metrics(first.settings.eval.metrics)):
        raise UserError("A race goes by FID. Add fid to eval.metrics.")
    entries = {out / "baseline": first, out / "challenger": second}
    slow, fast = _results(entries, seeds, ["fid"], out, {"overrides": overrides}).values()
    if [] in slow:
        raise UserError(f"{baseline} diverged, so there is no FID to race to. See the runs in {out}.")
    goal, budget = (statistics.mean(curve[-1][key] for curve in slow) for key in ("fid", "seconds"))
    rows: list[list[Any]] = [["seed", "baseline's FID", "its seconds", "challenger's seconds", "share", "its best FID"]]
    for seed, (base, curve) in enumerate(zip(slow, fast, strict=True)):
        reached = next((line["seconds"] for line in curve if line["fid"] <= goal), None)
        times = ["never", ""] if reached is None else [f"{reached:.0f}", f"{reached / budget:.2f}"]
        best = f"{min(line['fid'] for line in curve):.2f}" if curve else "diverged"
        rows.append([seed, f"{base[-1]['fid']:.2f}", f"{base[-1]['seconds']:.0f}", *times, best])
    return f"To FID {goal:.2f}, which {baseline} has after {budget:.0f} s on average:\n{table(rows)}"


def _words_of(variant: str) -> list[str]:
    try:
        return shlex.split(variant)
    except ValueError as error:
        raise UserError(f"--variant {variant} cannot be split into words: {error}.") from None


def _results(
    entries: Mapping[Path, Entry], seeds: int, metrics: Sequence[str], out: Path, command: dict[str, Any]
) -> dict[str, list[Curve]]:
    """Nothing is trained until all runs that are there already have been checked."""
    record = out / "curves.json"
    check_output_file(record, "--out")
    if record.exists() and "curves" not in read_object(record):
        raise UserError(f"{record} is no result of `compare` or `race`, and would be overwritten. Use another --out.")
    idle = idle_in_all([entry.settings for entry in entries.values()])
    for folder, entry in entries.items():
        runs = list(entry.runs(folder, seeds))
        for run, settings in runs:
            if found := "".join(f"\n  {objection}" for objection in objections(run, settings)):
                raise UserError(
                    f"{run.root} holds another run than '{entry.name}', so its scores cannot stand under that name:"
                    f"{found}\nUse another --out, or give the command as before; more variants can follow those."
                )
        useless = {key: need for key, need in idle.items() if key in entry.origin.typed}
        object_to(useless, entry.settings, entry.origin, runs[0][0].last_attempt().get("settings", {}))
    curves = {entry.name: entry.curves(folder, seeds, metrics) for folder, entry in entries.items()}
    write_json(record, without_credentials_in(command) | {"curves": curves})
    return curves


def _train(run: RunFolder, settings: Settings, origin: Origin) -> str:
    """From a private file: a URL may hold a token, and `train` refuses an override that only other variants use."""
    tree: dict[str, Any] = {"extends": origin.preset}
    for key, value in flatten(settings).items():
        if key in {*origin.given, "eval.every", "run.dir", "run.seed"}:
            section, name = key.split(".")
            tree.setdefault(section, {})[name] = value
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as config:
        yaml.safe_dump(tree, config)
        config.flush()
        code = subprocess.run([*DISTGAN, "train", config.name]).returncode
    state = run.read_status().get("state")
    if state == "diverged" or (state == "finished" and not code):
        return state
    raise UserError(f"{run.root} did not finish, for the cause above. The same command goes on from here.")


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.4g}" if values else "none"
    return f"{statistics.mean(values):.4g} ± {statistics.stdev(values):.2g}"
