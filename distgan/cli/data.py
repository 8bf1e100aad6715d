"""`distgan pack` and `distgan inspect`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from distgan.core.entry import comma_list
from distgan.core.errors import UserError
from distgan.core.files import check_output_file

Kind = Literal["class", "multilabel", "vector", "none"]
_STORAGE = ("raw", "png", "jpg")
_TEXT_HELP = "The encoding of tables and file names that are not UTF-8, such as gbk or cp1252."
Condition = Annotated[Kind | None, typer.Option(help="What the labels mean, where that is not plain.")]
Columns = Annotated[str | None, typer.Option(metavar="A,B", help="The columns, keys or members that hold the labels.")]


def pack(
    source: Annotated[str, typer.Argument(help="A folder, zip, tar, .npz, Parquet file, hf:NAME, or other shards.")],
    out: Annotated[Path, typer.Argument(help="A new folder for the shards.")],
    size: Annotated[int, typer.Option(help="Side of the square images in pixels.")],
    latents: Annotated[
        str | None,
        typer.Option(metavar="VAE", help="Also store the latents of this VAE: a folder, or OWNER/NAME[@REVISION]."),
    ] = None,
    no_flips: Annotated[
        bool, typer.Option("--no-flips", help="Encode no mirror images: half the time, but no augment.flip.")
    ] = False,
    labels: Annotated[Path | None, typer.Option(help="A label table: CSV, JSON lines or dataset.json.")] = None,
    condition: Condition = None,
    columns: Columns = None,
    split: Annotated[
        str | None, typer.Option(help="The split, sub-folder or member to read, such as train. train+val pools two.")
    ] = None,
    channels: Annotated[int | None, typer.Option(help="1 or 3. By default 1 if every image is grey.")] = None,
    intensity_range: Annotated[
        str | None,
        typer.Option(metavar="LOW,HIGH", help="Black and white in deep images, or in 8-bit ones of 0 and 1."),
    ] = None,
    bands: Annotated[str | None, typer.Option(metavar="R,G,B", help="One or three bands, counted from 0.")] = None,
    encoding: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"How images are stored: raw (the default) is fastest, png smaller, jpg lossy. Or: {_TEXT_HELP} "
            "Give it twice for both.",
        ),
    ] = None,
    shard_size: Annotated[int | None, typer.Option(min=1, help="Most images in a shard.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63, metavar="N", help="Seed of the shuffle.")] = 0,
    workers: Annotated[int | None, typer.Option(min=0, help="Processes. By default one for each core.")] = None,
    skip_damaged: Annotated[bool, typer.Option("--skip-damaged", help="Leave out unreadable images.")] = False,
    skip_unmatched: Annotated[
        bool, typer.Option("--skip-unmatched", help="Leave out images with no row, and rows with no image.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a packed set in OUT.")] = False,
) -> None:
    """Turn images into shuffled shards. The same command goes on after an interruption."""
    from distgan.data.packing import pack as packing
    from distgan.data.text import check_encoding

    storage = _only([name for name in encoding or () if name in _STORAGE])
    text = _only([name for name in encoding or () if name not in _STORAGE])
    check_encoding(text, "raw, png or jpg for the images, or ")
    write: Callable[..., object] = packing.pack
    if latents is not None:
        from distgan.data.packing.latents import pack_latents

        write = partial(pack_latents, vae=latents, flips=not no_flips)
    elif no_flips:
        raise UserError("--no-flips is for --latents. Pixels are mirrored as they are read, if augment.flip is set.")
    write(
        source,
        out,
        size,
        labels=labels,
        split=split,
        condition=condition,
        columns=comma_list(columns, str.strip, "--columns") or (),
        channels=channels,
        encoding=storage or "raw",
        text_encoding=text,
        intensity_range=comma_list(intensity_range, float, "--intensity-range"),
        bands=comma_list(bands, int, "--bands"),
        seed=seed,
        shard_size=shard_size,
        workers=workers,
        skip_damaged=skip_damaged,
        skip_unmatched=skip_unmatched,
        overwrite=overwrite,
        show=typer.echo,
    )


def inspect(
    data: Annotated[str, typer.Argument(help="Shards: a folder, glob, brace pattern or URL.")],
    sheet: Annotated[
        Path | None, typer.Option(help="Where the contact sheet goes. By default contact-sheet.png.")
    ] = None,
    condition: Condition = None,
    columns: Columns = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help=_TEXT_HELP)] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check a packed set's file sizes, not its checksums.")] = False,
) -> None:
    """Report the counts, classes, sizes and damage of a set of shards, and draw a contact sheet."""
    from distgan.data.images.contact_sheet import place_for_sheet, save_contact_sheet
    from distgan.data.labels.columns import LabelChoice
    from distgan.data.shards import inspection
    from distgan.data.text import check_encoding

    sheet = sheet or place_for_sheet(Path())
    check_output_file(sheet, "--sheet", [".png"])
    check_encoding(encoding)
    choice = LabelChoice(condition, comma_list(columns, str.strip, "--columns") or (), encoding=encoding)
    found = inspection.inspect(data, choice, verify=not quick)
    typer.echo(found.summary())
    for line in (sheet, *save_contact_sheet(found.shards, sheet)):
        typer.echo(f"sheet      {line}")
    if found.damage:
        raise UserError(f"{len(found.damage):,} damaged file(s). The first: {found.damage[0]}")


def _only(encodings: list[str]) -> Any:
    if len(set(encodings)) > 1:
        both = " and ".join(encodings)
        raise UserError(f"--encoding is both {both}. Give one for the images and one for text at most.")
    return encodings[0] if encodings else None
