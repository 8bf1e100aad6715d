"""The `distgan` command."""

import importlib
import sys
from typing import Annotated

import typer

from distgan.core.entry import new_app, run_app

COMMANDS = {
    "demo": "distgan.cli.demo:demo",
    "pack": "distgan.cli.data:pack",
    "inspect": "distgan.cli.data:inspect",
    "train": "distgan.cli.train:train",
    "submit": "distgan.cli.cluster:submit",
    "status": "distgan.cli.cluster:status",
    "rollback": "distgan.cli.cluster:rollback",
    "sample": "distgan.cli.sample:sample",
    "enlarge": "distgan.cli.enlarge:enlarge",
    "eval": "distgan.evaluation.cli:score",
    "import": "distgan.cli.convert:import_checkpoint",
    "export": "distgan.cli.convert:export",
    "report": "distgan.cli.report:report",
    "bench": "distgan.cli.bench:bench",
    "compare": "distgan.cli.bench:compare",
    "race": "distgan.cli.bench:race",
    "doctor": "distgan.cli.doctor:doctor",
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"distgan {version('distgan')}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train and score conditional GANs with the projection discriminator."""


def build_app(names: list[str]) -> typer.Typer:
    app = new_app(no_args_is_help=True)
    app.callback()(_top)
    for name in names:
        module, function = COMMANDS[name].split(":")
        app.command(name)(getattr(importlib.import_module(module), function))
    return app


def main() -> None:
    asked = [name for name in sys.argv[1:2] if name in COMMANDS]
    run_app(build_app(asked or list(COMMANDS)), sys.argv[1:], "distgan")
