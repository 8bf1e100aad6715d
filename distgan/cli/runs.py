"""The commands on a run folder: `status`, `rollback` and `report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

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
