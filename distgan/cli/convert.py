"""`distgan import` and `distgan export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from distgan.cli.sample import Model


def import_checkpoint(
    peer_folder: Annotated[Path, Argument(help="The folder of .pth files, or one file of the checkpoint to take.")],
    out: Annotated[Path, Argument(help="A new folder for the snapshot.")],
    config: Annotated[Path | None, Option(help="StudioGAN's YAML, if it is not in the folder.")] = None,
    class_names: Annotated[
        Path | None, Option(help="A text file with a name on each line, or the folder of class folders.")
    ] = None,
    generator_only: Annotated[
        bool, Option("--generator-only", help="Leave out D and the raw generator, which only fine-tuning needs.")
    ] = False,
    bn_eps: Annotated[float | None, Option(help="BigGAN-PyTorch's BN_eps, if state_dict.pth is lost.")] = None,
) -> None:
    """Turn a BigGAN-PyTorch or StudioGAN checkpoint into a snapshot."""
    from distgan.importers import conversion as importing

    typer.echo(importing.import_checkpoint(peer_folder, out, config, class_names, generator_only, bn_eps))


def export(model: Model, out: Annotated[Path, Argument(help="An .onnx or .pt2 file, or a new folder.")]) -> None:
    """Write the generator as ONNX, as a torch.export program, or as a snapshot without real labels."""
    from distgan.sampling.exporting import export_generator

    typer.echo(export_generator(model, out))
