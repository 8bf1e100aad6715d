"""From `--sweep KEY=A,B` options to the runs of a job array."""

import itertools
import math
import re
from collections.abc import Sequence

from distgan.core.credentials import without_credentials
from distgan.core.errors import UserError

MAX_RUNS = 1000  # SLURM's default limit on an array


def expand(sweeps: Sequence[str]) -> dict[str, list[str]]:
    """The overrides of every combination, by the name of its folder."""
    axes = [_axis(sweep) for sweep in sweeps]
    keys = [key for key, _ in axes]
    if len(set(keys)) < len(keys) or "run.dir" in keys:
        raise UserError("Sweep each setting once, and not run.dir: every run gets its own folder under it.")
    if (count := math.prod(len(values) for _, values in axes)) > MAX_RUNS:
        raise UserError(f"The sweep has {count:,} runs, and a job array takes {MAX_RUNS:,}. Split it.")
    runs = {}
    for values in itertools.product(*(values for _, values in axes)):
        pairs = list(zip(keys, values, strict=True))
        labels = (f"{key}-{without_credentials(str(value))[-40:]}" for key, value in pairs)
        name = "_".join(re.sub(r"[^\w.+]+", "-", label).strip("-") for label in labels)
        if name in runs:
            raise UserError(f"Two runs of the sweep would share the folder {name}. Give values that differ more.")
        runs[name] = [f"{key}={value}" for key, value in pairs]
    return runs


def _axis(sweep: str) -> tuple[str, Sequence[str | int]]:
    key, _, text = sweep.partition("=")
    if span := re.fullmatch(r"(\d{1,9})\.\.(\d{1,9})", text):
        values: Sequence[str | int] = range(int(span[1]), int(span[2]) + 1)
    else:
        values = re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", text)  # commas in brackets belong to the value
    if not values:
        raise UserError(f"--sweep {sweep} gives no values. Write KEY=A,B,C or KEY=0..4, such as run.seed=0..4.")
    return key, values
