"""`distgan bench`, `compare` and `race`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from distgan.cli.train import Config, Overrides

Seeds = Annotated[int, typer.Option(min=1, help="Runs of each, with seeds from 0.")]
Out = Annotated[Path, typer.Option(help="A folder for the runs and curves.json.")]


def bench(
    config: Config,
    overrides: Overrides = None,
    stages: Annotated[
        str, typer.Option(help="Which to time; `scaling` is one more.")
    ] = "pack,stream,step,checkpoint,sample,score",
    large: Annotated[bool, typer.Option("--large", help="About ten times the input.")] = False,
    beside: Annotated[
        list[str] | None,
        typer.Option(metavar="COMMAND", help="Times another trainer's step, and prints its seconds last. May repeat."),
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a profiler trace of the step here.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results here too.")] = None,
) -> None:
    """Time each stage, with its peak memory."""
    import tempfile

    from distgan.bench.stages import run_stages, time_beside
    from distgan.core.files import check_output_file, write_json
    from distgan.runs.resuming import load_for_run

    for option, target in (("--json", json), ("--trace", trace)):
        if target:
            check_output_file(target, option, [".json"])
    settings, rows = load_for_run(config, overrides or ()), []
    for timing in run_stages(settings, stages.split(","), large):
        others = (time_beside(command, timing) for command in beside or () if timing.stage == "step")
        for row in itertools.chain([timing], others):
            print(row, flush=True)
            rows.append(vars(row))
            if json:
                write_json(json, rows)
    if trace:
        from distgan.bench.step import write_trace

        with tempfile.TemporaryDirectory() as scratch:
            write_trace(settings, Path(scratch), trace)


def compare(
    config: Config,
    out: Out,
    overrides: Overrides = None,
    variant: Annotated[
        list[str] | None,
        typer.Option(metavar="'KEY=VALUE ...'", help="May repeat. By default the projection paper's four heads."),
    ] = None,
    seeds: Seeds = 3,
) -> None:
    """Train variants of a config at an equal budget, and tabulate their scores."""
    from distgan.bench import experiments

    print(experiments.compare(config, overrides or (), variant or (), seeds, out))


def race(
    baseline: Annotated[str, typer.Argument(metavar="BASELINE", help="A YAML file or a preset.")],
    challenger: Annotated[str, typer.Argument(metavar="CHALLENGER", help="Another.")],
    out: Out,
    overrides: Overrides = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Of the baseline.")] = None,
    seeds: Seeds = 3,
) -> None:
    """Time a config to the FID that another one ends with."""
    from distgan.bench import experiments

    print(experiments.race(baseline, challenger, overrides or (), steps, seeds, out))
