"""The commands on a run folder: `status`, `rollback`, `average` and `report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from distgan.core.entry import comma_list
from distgan.runs.folder import RunFolder


def status(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or folders of runs.")],
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each run.")] = False,
) -> None:
    """Show a run's state, step, speed, time left, best score and attempts."""
    from distgan.launch.status import describe_runs, read_runs

    found = [run for path in runs for run in read_runs(path)]
    print("\n".join(map(json.dumps, found)) if as_json else describe_runs(found))


def rollback(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    step: Annotated[int, Argument(help="The step of one of its checkpoints.")],
) -> None:
    """Take a run back to an earlier checkpoint. Its next start may change rates, losses and augmentation."""
    from distgan.runs.history import roll_back

    refuge = roll_back(RunFolder(run), step)
    print(f"{run} is back at step {step}, and what came later is in {refuge}. Train or submit with the new settings.")


def average(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    out: Annotated[Path, Option(help="A new folder for the snapshot.")],
    scoring: Annotated[
        list[str] | None, Argument(metavar="[eval.KEY=VALUE]...", help="Changes to how the run scores.")
    ] = None,
    widths: Annotated[
        str | None, Option(help="Shares of the run, up to 0.28. One alone is not scored. Default: six, 0.02 to 0.25.")
    ] = None,
    step: Annotated[int | None, Option(help="One of those in RUN/averages. By default the newest.")] = None,
) -> None:
    """Average a run's generator over other lengths, score each, and keep the best as a snapshot."""
    from distgan import api
    from distgan.runtime.ranks import start_runtime

    choice = api.average(run, out, comma_list(widths, float, "--widths"), step, scoring or ())
    if start_runtime().is_main:
        echo(f"Wrote the average of width {choice['width']} at step {choice['step']} to {out}")


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Runs, or folders of runs. Several are overlaid.")],
    out: Annotated[Path | None, Option(help="Instead of report.html in the first folder.")] = None,
    real_images: Annotated[
        bool, Option("--real-images", help="Also embed the pictures that show real images or labels.")
    ] = False,
) -> None:
    """Write one HTML page with the curves, samples, scores and settings of runs, finished or not."""
    from distgan.report.page import write_report

    echo(f"Wrote {write_report(runs, out, real_images)}")
