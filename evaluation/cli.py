"""`distgan eval` and `distgan-eval`."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import fields
from json import dumps
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from distgan.core.entry import comma_list, new_app, run_app
from distgan.core.errors import UserError
from distgan.core.files import check_output_file, write_json
from distgan.evaluation.options import Options, flag

Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. By default the fastest.")]


def _takes_options(but: tuple[str, ...] = ()) -> Callable[[Any], Any]:
    """Shows Typer the fields of `Options` as a command's keywords. What is no number or flag arrives as text."""

    def decorate(command: Any) -> Any:
        *parameters, keywords = inspect.signature(command).parameters.values()
        for field in (field for field in fields(Options) if field.name not in but):
            kind, option = get_args(field.type)
            typed: Any = Annotated[kind if kind in (bool, int, int | None, float | None) else str | None, option]
            default = None if field.default == () else field.default
            parameters.append(inspect.Parameter(field.name, keywords.KEYWORD_ONLY, default=default, annotation=typed))
        command.__signature__ = inspect.Signature(parameters)
        return command

    return decorate


@_takes_options()
def score(
    generated: Annotated[str, Argument(help="A run or snapshot, a folder, an archive, shards, an .npz or statistics.")],
    real: Annotated[str, Argument(help="The same, or published statistics: clean-fid:cifar10_clean_train_32.")],
    json: Annotated[Path | None, Option(help="Also write the result here; - prints it in place of the table.")] = None,
    all_snapshots: Annotated[
        bool, Option("--all-snapshots", help="Score each snapshot of a run into RUN/eval, skipping those done.")
    ] = False,
    best: Annotated[bool, Option("--best", help="Take the run's best-scored snapshot, not its newest.")] = False,
    device: Device = None,
    **given: Any,
) -> None:
    """Score generated images against real ones: FID by default, IS, KID, precision and recall, and each class."""
    options = _options(given)
    if all_snapshots and options.picture:
        raise UserError("--picture names one file, and --all-snapshots draws one for each in RUN/eval. Leave it out.")
    if all_snapshots and best:
        raise UserError("--best takes one snapshot, and --all-snapshots each. Leave one of them out.")
    if json and str(json) != "-":
        _check_result_file(json)

    from distgan.evaluation.monitor import score_snapshots, scorer_for
    from distgan.evaluation.scorer import join_ranks
    from distgan.evaluation.tables import describe, describe_history
    from distgan.runs.scores import best_snapshot

    runtime = join_ranks(device)
    target = runtime.on_main(lambda: best_snapshot(generated)) if best else generated
    scorer = scorer_for(generated, real, options, runtime)
    beside = (json or Path()).parent / "memorisation-grid.png"
    result: Any = score_snapshots(generated, scorer) if all_snapshots else scorer(target, beside)
    if not runtime.is_main:
        return
    if str(json) == "-":
        print(dumps(result, indent=2))
        return
    print(describe_history(result) if all_snapshots else describe(result))
    if json:
        write_json(json, result)


@_takes_options(but=("cross_check", "real_count", "truncation", "model_frequencies", "real_range", "picture", "cache"))
def stats(
    source: Annotated[str, Argument(help="A run or snapshot, a folder, an archive, shards or an .npz of images.")],
    out: Annotated[Path, Argument(help="The .npz to write.")],
    device: Device = None,
    **given: Any,
) -> None:
    """Write a set's statistics, to score against on any machine without the images.

    --metrics names what the file must serve. Beyond fid, sfid and fd_dinov2 it takes 8 KB an image.
    """
    options = _options(given)

    from distgan.evaluation.scorer import join_ranks, store_statistics

    runtime = join_ranks(device)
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


def _options(values: dict[str, Any]) -> Options:
    lists: dict[str, Any] = {"intensity_range": float, "real_range": float, "bands": int, "columns": str.strip}
    for name, convert in lists.items():
        values[name] = comma_list(values.get(name), convert, flag(name))
    return Options(**{name: value for name, value in values.items() if value is not None})


def main() -> None:
    app, words = new_app(), sys.argv[1:]
    if words[:1] == ["stats"]:
        app.command(no_args_is_help=True)(stats)
        run_app(app, words[1:], "distgan-eval stats")
    app.command(no_args_is_help=True, epilog="To save statistics, see `distgan-eval stats --help`.")(score)
    run_app(app, words, "distgan-eval")
