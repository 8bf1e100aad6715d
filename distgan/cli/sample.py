"""`distgan sample`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

Model = Annotated[str, Argument(help="A run (its newest snapshot), a snapshot folder or a Hugging Face Hub name.")]
Precision = Literal["auto", "bf16", "fp16", "fp32"]


def sample(
    context: typer.Context,
    model: Model,
    out: Annotated[Path, Option(help="A .png grid, a .gif or .webp animation, an .npz, or a new folder.")],
    classes: Annotated[list[str] | None, Option(help="Names, numbers or ranges: cat,dog or 3,5 or 0-9.")] = None,
    values: Annotated[
        list[str] | None,
        Option(help="One condition: 30,0.5 or age=30 or smiling,glasses or rows.npy. Repeat it for more."),
    ] = None,
    count: Annotated[
        int | None, Option(min=1, help="Images in all; of a walk, morph or sweep, the images that move.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The same seed, class and index give the same image.")] = 0,
    truncation: Annotated[
        float | None, Option(help="Keep z within ± this. Lower is more typical and less varied. Default: none.")
    ] = None,
    walk: Annotated[bool, Option("--walk", help="Move through z.")] = False,
    morph: Annotated[bool, Option("--morph", help="Hold z and move through the --classes or --values.")] = False,
    sweep: Annotated[
        str | None, Option(metavar="NAME[=FROM:TO]", help="Vary `truncation`, or one value of the condition.")
    ] = None,
    frames: Annotated[int | None, Option(min=2, help="From one stop to the next: 9, or 24 in an animation.")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Images that a rank holds between writes. It never changes them.")
    ] = None,
    precision: Annotated[Precision, Option(help="auto is 16 bits on CUDA and fp32 elsewhere.")] = "auto",
    compile: Annotated[bool, Option("--compile", help="Compile the generator first; pays on large sets.")] = False,
) -> None:
    """Make images: a grid, a strip, an animation, or a set to score."""
    from distgan.runtime.ranks import start_runtime
    from distgan.runtime.tuning import tune_device
    from distgan.sampling.request import SampleRequest, write_samples

    context.params.update(out=out.expanduser(), classes=classes or (), values=values or ())
    request = SampleRequest(**context.params)
    runtime = start_runtime()
    if runtime.device.type == "cpu":  # on CUDA, a search for the fastest kernels would change bits from run to run
        tune_device(runtime.device)
    made = write_samples(request, runtime)
    if runtime.is_main:
        typer.echo(f"Wrote {made:,} images to {out}")
