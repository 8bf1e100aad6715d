"""The commands on a trained model: `sample`, `enlarge`, `import` and `export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from distgan.runs.scores import best_snapshot

Model = Annotated[str, Argument(help="A run (its newest snapshot), a snapshot folder or a Hugging Face Hub name.")]
Statistics = Annotated[
    float | None, Option(help="For DeepMind's BigGAN-deep: the truncation, up to 1, whose BN statistics to use.")
]
Best = Annotated[bool, Option("--best", help="Take the run's best-scored snapshot, not its newest.")]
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
        float | None,
        Option(help="Keep z within ± this; for DeepMind's BigGAN-deep, its own t up to 1. Lower is more typical."),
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
    best: Best = False,
) -> None:
    """Make images: a grid, a strip, an animation, or a set to score."""
    from distgan.runtime.ranks import start_runtime
    from distgan.runtime.tuning import tune_device
    from distgan.sampling.request import SampleRequest, write_samples

    runtime = start_runtime()
    model = runtime.on_main(lambda: best_snapshot(model)) if context.params.pop("best") else model
    context.params.update(model=model, out=out.expanduser(), classes=classes or (), values=values or ())
    request = SampleRequest(**context.params)
    if runtime.device.type == "cpu":  # on CUDA, a search for the fastest kernels would change bits from run to run
        tune_device(runtime.device)
    made = write_samples(request, runtime)
    if runtime.is_main:
        typer.echo(f"Wrote {made:,} images to {out}")


def enlarge(
    model: Annotated[str, Argument(metavar="MODEL", help="A super-resolution run or snapshot.")],
    source: Annotated[Path, Argument(metavar="IMAGES", help="An image or a folder, of any sizes.")],
    out: Annotated[Path, Option(help="A picture, or a folder.")],
    noises: Annotated[int, Option(min=1, help="Average this many draws: smoother, and closer in PSNR.")] = 1,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Enlarge images four times with a super-resolution model."""
    from distgan.runtime.ranks import start_runtime
    from distgan.sampling.enlarging import enlarge_files

    runtime = start_runtime()
    count = runtime.on_main(lambda: enlarge_files(model, source, out, seed, noises, runtime.device))
    print(f"Enlarged {count:,} image{'s' * (count != 1)} to {out}")


def import_checkpoint(
    peer_folder: Annotated[Path, Argument(help="The checkpoint's folder, or one of its .pth, .pkl or .bin files.")],
    out: Annotated[Path, Argument(help="A new folder for the snapshot.")],
    config: Annotated[Path | None, Option(help="StudioGAN's YAML or DeepMind's JSON, if not in the folder.")] = None,
    class_names: Annotated[
        Path | None, Option(help="A text file with a name on each line, or the folder of class folders.")
    ] = None,
    generator_only: Annotated[
        bool, Option("--generator-only", help="Leave out D and the raw generator, which only fine-tuning needs.")
    ] = False,
    bn_eps: Annotated[float | None, Option(help="BigGAN-PyTorch's BN_eps, if state_dict.pth is lost.")] = None,
    truncation: Statistics = None,
) -> None:
    """Turn a checkpoint of R3GAN, DeepMind's BigGAN-deep, BigGAN-PyTorch or StudioGAN into a snapshot."""
    from distgan.importers import conversion as importing

    typer.echo(importing.import_checkpoint(peer_folder, out, config, class_names, generator_only, bn_eps, truncation))


def export(
    model: Model,
    out: Annotated[Path, Argument(help="An .onnx or .pt2 file, or a new folder.")],
    truncation: Statistics = None,
    best: Best = False,
) -> None:
    """Write the generator as ONNX, as a torch.export program, or as a snapshot without real labels."""
    from distgan.sampling.exporting import export_generator

    typer.echo(export_generator(best_snapshot(model) if best else model, out, truncation))
