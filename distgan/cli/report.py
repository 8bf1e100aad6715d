"""`distgan report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Runs, or folders of runs. Several are overlaid.")],
    out: Annotated[Path | None, Option(help="Instead of report.html in the first folder.")] = None,
    real_images: Annotated[
        bool, Option("--real-images", help="Also embed the pictures that show real images or labels.")
    ] = False,
) -> None:
    """Write one HTML page with the curves, samples, scores and settings of runs, finished or not."""
    from distgan.report.page import write_report

    typer.echo(f"Wrote {write_report(runs, out, real_images)}")
