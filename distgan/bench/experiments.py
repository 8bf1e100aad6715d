"""Experiments of several runs: variants at an equal budget, and a race to a FID."""

import shlex
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distgan.bench.runs import DISTGAN
from distgan.config.loading import load_settings
from distgan.errors import UserError, notify
from distgan.files import write_json
from distgan.run_folder import RunFolder, read_records

PAPER_HEADS = ("projection", "concat-input", "concat-hidden", "acgan")
PAPER_METRICS = ("fid", "intra_fid", "agreement")
Curve = list[dict[str, float]]


@dataclass(frozen=True)
class Entry:
    """A config and its overrides, to be trained once for each seed."""

    name: str
    words: tuple[str, ...]

    def curves(self, folder: Path, seeds: int, metrics: Sequence[str]) -> list[Curve]:
        """The scored lines of each seed's log. Finished runs are not trained again, and stopped ones go on."""
        curves = []
        for seed in range(seeds):
            run = RunFolder(folder / f"seed-{seed}")
            words = ["train", *self.words, f"run.dir={run.root}", f"run.seed={seed}"]
            notify(f"$ distgan {shlex.join(words)}")
            subprocess.run([*DISTGAN, *words])
            state = run.read_status().get("state")
            if state not in ("finished", "diverged"):
                raise UserError(f"{run.root} did not finish. The same command goes on from here.")
            lines = (line for line in read_records(run.metrics) if metrics[0] in line)
            curve = [{key: line[key] for key in ("step", "seconds", *metrics)} for line in lines]
            curves.append(curve if state == "finished" else [])
        return curves


def compare(config: str, overrides: Sequence[str], variants: Sequence[str], seeds: int, out: Path) -> str:
    """A table of the last scores of each variant: the mean over seeds ± their standard deviation."""
    variants = variants or [f"discriminator.head={head}" for head in PAPER_HEADS]
    entries = []
    for variant in variants:
        words = [f"eval.metrics={','.join(PAPER_METRICS)}", *overrides, *shlex.split(variant)]
        settings = load_settings(config, words)
        entries.append(Entry(variant, (config, *words, f"eval.every={settings.eval.every or settings.train.steps}")))
    metrics = settings.eval.metrics
    results = {
        entry.name: entry.curves(out / f"variant-{index}", seeds, metrics) for index, entry in enumerate(entries)
    }
    write_json(out / "curves.json", {"config": config, "overrides": list(overrides), "curves": results})
    rows = [["variant", *metrics, "diverged"]]
    for name, curves in results.items():
        scores = [_spread([curve[-1][metric] for curve in curves if curve]) for metric in metrics]
        rows.append([name, *scores, f"{curves.count([])} of {seeds}"])
    return _table(rows)


def race(baseline: str, challenger: str, overrides: Sequence[str], steps: int | None, seeds: int, out: Path) -> str:
    """How long the challenger takes to the FID that the baseline ends with. Start-up counts, and scoring does not."""
    common = ("eval.metrics=fid", *overrides)
    length = (f"train.steps={steps}",) if steps else ()
    last = load_settings(baseline, (*common, *length)).train.steps
    every = load_settings(challenger, common).eval.every or max(1, load_settings(challenger, common).train.steps // 10)
    slow = Entry(baseline, (baseline, *common, *length, f"eval.every={last}")).curves(out / "baseline", seeds, ["fid"])
    fast = Entry(challenger, (challenger, *common, f"eval.every={every}")).curves(out / "challenger", seeds, ["fid"])
    write_json(out / "curves.json", {"overrides": list(overrides), "curves": {baseline: slow, challenger: fast}})
    if [] in slow:
        raise UserError(f"{baseline} diverged, so there is no FID to race to. See the runs in {out}.")
    goal, budget = (statistics.mean(curve[-1][key] for curve in slow) for key in ("fid", "seconds"))
    rows: list[list[Any]] = [["seed", "baseline's FID", "its seconds", "challenger's seconds", "share", "its best FID"]]
    for seed, (base, curve) in enumerate(zip(slow, fast, strict=True)):
        reached = next((line["seconds"] for line in curve if line["fid"] <= goal), None)
        times = ["never", ""] if reached is None else [f"{reached:.0f}", f"{reached / budget:.2f}"]
        best = f"{min(line['fid'] for line in curve):.2f}" if curve else "diverged"
        rows.append([seed, f"{base[-1]['fid']:.2f}", f"{base[-1]['seconds']:.0f}", *times, best])
    return f"To FID {goal:.2f}, which {baseline} has after {budget:.0f} s on average:\n{_table(rows)}"


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.4g}" if values else "none"
    return f"{statistics.mean(values):.4g} ± {statistics.stdev(values):.2g}"


def _table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
