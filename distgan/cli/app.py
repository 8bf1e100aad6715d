"""The `distgan` command, and `distgan demo`, which runs other commands."""

import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from distgan.core.entry import new_app, run_app

COMMANDS = {
    "demo": "distgan.cli.app:demo",
    "pack": "distgan.cli.data:pack",
    "inspect": "distgan.cli.data:inspect",
    "train": "distgan.cli.train:train",
    "submit": "distgan.cli.cluster:submit",
    "status": "distgan.cli.runs:status",
    "rollback": "distgan.cli.runs:rollback",
    "average": "distgan.cli.runs:average",
    "sample": "distgan.cli.models:sample",
    "enlarge": "distgan.cli.models:enlarge",
    "eval": "distgan.evaluation.cli:score",
    "import": "distgan.cli.models:import_checkpoint",
    "export": "distgan.cli.models:export",
    "report": "distgan.cli.runs:report",
    "bench": "distgan.cli.bench:bench",
    "compare": "distgan.cli.bench:compare",
    "race": "distgan.cli.bench:race",
    "doctor": "distgan.cli.cluster:doctor",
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


def demo(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to `tiny`.")] = None,
    out: Annotated[Path, typer.Option(help="Where to write.")] = Path("distgan-demo"),
) -> None:
    """Pack, train, sample and report on 4,000 Fashion-MNIST images. Needs no network."""
    from distgan.demo.first_run import run_demo

    def command(words: list[str]) -> None:
        if code := build_app(words[:1])(words, standalone_mode=False):
            raise typer.Exit(code)

    run_demo(out, overrides or (), command)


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
