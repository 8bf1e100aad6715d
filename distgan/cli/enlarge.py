"""`distgan enlarge`."""

from pathlib import Path
from typing import Annotated

import typer


def enlarge(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A super-resolution run or snapshot.")],
    source: Annotated[Path, typer.Argument(metavar="IMAGES", help="An image or a folder, of any sizes.")],
    out: Annotated[Path, typer.Option(help="A picture, or a folder.")],
    noises: Annotated[int, typer.Option(min=1, help="Average this many draws: smoother, and closer in PSNR.")] = 1,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Enlarge images four times with a super-resolution model."""
    from distgan.runtime.ranks import start_runtime
    from distgan.sampling.enlarging import enlarge_files

    runtime = start_runtime()
    count = runtime.on_main(lambda: enlarge_files(model, source, out, seed, noises, runtime.device))
    print(f"Enlarged {count:,} image{'s' * (count != 1)} to {out}")
