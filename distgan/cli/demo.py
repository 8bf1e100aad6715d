"""`distgan demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to `tiny`.")] = None,
    out: Annotated[Path, typer.Option(help="Where to write.")] = Path("distgan-demo"),
) -> None:
    """Pack, train, sample and report on 4,000 Fashion-MNIST images. Needs no network."""
    from distgan.cli.app import build_app
    from distgan.demo.first_run import run_demo

    def command(words: list[str]) -> None:
        if code := build_app(words[:1])(words, standalone_mode=False):
            raise typer.Exit(code)

    run_demo(out, overrides or (), command)
