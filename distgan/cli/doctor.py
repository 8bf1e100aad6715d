"""`distgan doctor`."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

Check = StrEnum("Check", "versions devices precision compiler storage weights slurm ranks")


def doctor(
    config: Annotated[str | None, Argument(help="A preset or YAML file, to check against what it needs.")] = None,
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="As for train.")] = None,
    only: Annotated[list[Check] | None, Option(help="Run this check alone. Repeat it for more.")] = None,
) -> None:
    """Say what would stop a run here. Start it as you start training, to check every rank."""
    from distgan.doctor.checks import examine
    from distgan.runs.resuming import load_for_run

    settings = load_for_run(config, overrides or ()) if config else None
    if not examine([check.value for check in only or Check], settings):
        raise typer.Exit(1)
