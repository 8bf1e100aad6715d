"""`distgan eval` and `distgan-eval`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from distgan.core.entry import comma_list, new_app, run_app
from distgan.core.errors import UserError
from distgan.core.files import check_output_file, write_json

SIDES = "A run or snapshot, a folder, an archive, shards, an .npz of images, or saved statistics."

Protocol = Annotated[str | None, Option(help="clean (the default), legacy_pytorch, legacy_tensorflow or adm.")]
Seed = Annotated[int, Option(help="Of a model's samples, and of the images that a count picks.")]
Size = Annotated[int | None, Option(help="Centre-crop and resize to this side first, as `distgan pack` does.")]
AnySize = Annotated[
    bool, Option("--any-size", help="Let sizes differ: each image goes to the extractor whole, as in clean-fid.")
]
Channels = Annotated[int | None, Option(help="1 makes all images grey first.")]
Range = Annotated[
    str | None,
    Option("--range", "--intensity-range", metavar="LOW,HIGH", help="Black and white of float or 16-bit images."),
]
Bands = Annotated[str | None, Option(metavar="R,G,B", help="One or three bands of the real images, counted from 0.")]
Labels = Annotated[Path | None, Option(help="A label table for the real images.")]
Condition = Annotated[str | None, Option(help="What those labels mean: class, multilabel, vector or none.")]
Columns = Annotated[str | None, Option(metavar="A,B", help="The columns, keys or members that hold them.")]
Split = Annotated[str | None, Option(help="The split or sub-folder of the real images, such as train.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of a label table and of file names that are not UTF-8, such as gbk.")
]
Precision = Annotated[str, Option(help="Of the extractor: fp32, or the faster and less exact tf32, fp16 or bf16.")]
BatchSize = Annotated[int | None, Option(help="Images in one pass of the extractor. It does not change the score.")]
Workers = Annotated[int | None, Option(help="Processes that decode images. By default none on a CPU.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. By default the fastest.")]


def score(
    generated: Annotated[str, Argument(help=SIDES)],
    real: Annotated[str, Argument(help="The same, or published statistics: clean-fid:cifar10_clean_train_32.")],
    metrics: Annotated[
        str | None,
        Option(
            help="fid (the default), is, kid, precision, recall, density, coverage, intra_fid, diversity, agreement, "
            "memorisation, sfid, fd_dinov2, psnr, ms_ssim, or all."
        ),
    ] = None,
    count: Annotated[int | None, Option(help="Samples of a model (50,000), or a random subset of images.")] = None,
    json: Annotated[Path | None, Option(help="Also write the result here; - prints it in place of the table.")] = None,
    protocol: Protocol = None,
    size: Size = None,
    seed: Seed = 0,
    all_snapshots: Annotated[
        bool, Option("--all-snapshots", help="Score each snapshot of a run into RUN/eval, skipping those done.")
    ] = False,
    truncation: Annotated[float | None, Option(help="Cut a model's noise off at this many deviations.")] = None,
    model_frequencies: Annotated[
        bool, Option("--model-frequencies", help="Draw conditions as the training data had them, not the reference.")
    ] = False,
    real_count: Annotated[int | None, Option(help="Use a random subset of the real images.")] = None,
    any_size: AnySize = False,
    channels: Channels = None,
    intensity_range: Range = None,
    real_range: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="The real images' range, where it is another.")
    ] = None,
    bands: Bands = None,
    labels: Labels = None,
    condition: Condition = None,
    columns: Columns = None,
    split: Split = None,
    encoding: Encoding = None,
    picture: Annotated[
        Path | None, Option(help="Where memorisation draws the nearest real images: memorisation-grid.png.")
    ] = None,
    precision: Precision = "fp32",
    batch_size: BatchSize = None,
    workers: Workers = None,
    device: Device = None,
    cache: Annotated[bool, Option(help="Keep the real images' statistics for the next time.")] = True,
) -> None:
    """Score generated images against real ones: FID, IS, KID, precision and recall, and each class."""
    options = _options(locals())
    if all_snapshots and picture:
        raise UserError("--picture names one file, and --all-snapshots draws one for each in RUN/eval. Leave it out.")
    if json and str(json) != "-":
        _check_result_file(json)

    from json import dumps

    from distgan.evaluation.devices import choose_runtime
    from distgan.evaluation.history import score_snapshots
    from distgan.evaluation.inputs.run_data import scorer_for
    from distgan.evaluation.tables import describe, describe_history

    runtime = choose_runtime(device)
    scorer = scorer_for(generated, real, options, runtime)
    beside = (json or Path()).parent / "memorisation-grid.png"
    result: Any = score_snapshots(generated, scorer) if all_snapshots else scorer(generated, picture or beside)
    if not runtime.is_main:
        return
    if str(json) == "-":
        print(dumps(result, indent=2))
        return
    print(describe_history(result) if all_snapshots else describe(result))
    if json:
        write_json(json, result)


def stats(
    source: Annotated[str, Argument(help="A run or snapshot, a folder, an archive, shards or an .npz of images.")],
    out: Annotated[Path, Argument(help="The .npz to write.")],
    metrics: Annotated[
        str | None, Option(help="What the file must serve. Beyond fid, sfid and fd_dinov2 it takes 8 KB an image.")
    ] = None,
    count: Annotated[int | None, Option(help="Samples of a model (50,000), or a random subset of images.")] = None,
    protocol: Protocol = None,
    size: Size = None,
    seed: Seed = 0,
    any_size: AnySize = False,
    channels: Channels = None,
    intensity_range: Range = None,
    bands: Bands = None,
    labels: Labels = None,
    condition: Condition = None,
    columns: Columns = None,
    split: Split = None,
    encoding: Encoding = None,
    precision: Precision = "fp32",
    batch_size: BatchSize = None,
    workers: Workers = None,
    device: Device = None,
) -> None:
    """Write a set's statistics, to score against on any machine without the images."""
    options = _options(locals())

    from distgan.evaluation.devices import choose_runtime
    from distgan.evaluation.statistics.storing import store_statistics

    runtime = choose_runtime(device)
    provenance = store_statistics(source, out, options, runtime)
    if runtime.is_main:
        print(f"{out}: {provenance.count:,} images, protocol {provenance.protocol}")
        for note in provenance.notes:
            print(f"note: {note}")


def _check_result_file(path: Path) -> None:
    check_output_file(path, "--json")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if file.read(1) not in b"{[" or b'"weights_sha256":' not in file.read(2**26):
                raise UserError(f"--json would overwrite '{path}', which is no earlier result. Name another file.")


def _options(arguments: dict[str, Any]) -> Any:
    from distgan.evaluation.options import Options

    values = {name: value for name, value in arguments.items() if name in Options.__dataclass_fields__}
    for name, option in (("intensity_range", "--range"), ("real_range", "--real-range")):
        values[name] = comma_list(values.get(name), float, option)
    values["columns"] = comma_list(values["columns"], str.strip, "--columns") or ()
    values["bands"] = comma_list(values["bands"], int, "--bands")
    return Options(**values)


def main() -> None:
    app, words = new_app(), sys.argv[1:]
    if words[:1] == ["stats"]:
        app.command(no_args_is_help=True)(stats)
        run_app(app, words[1:], "distgan-eval stats")
    app.command(no_args_is_help=True, epilog="To save statistics, see `distgan-eval stats --help`.")(score)
    run_app(app, words, "distgan-eval")
