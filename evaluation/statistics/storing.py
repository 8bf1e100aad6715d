"""`distgan-eval stats`."""

from pathlib import Path
from typing import Any

from distgan.config.metrics import ALL, needs_of, spaces_of
from distgan.core.errors import UserError
from distgan.core.files import check_output_file
from distgan.data.sources.arrays import array_names
from distgan.evaluation.extractors.extraction import extract
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.opening import Input, preprocessing_for
from distgan.evaluation.metrics.comparison import duplicate_notes
from distgan.evaluation.options import Options
from distgan.evaluation.relevance import refuse_idle_options
from distgan.evaluation.statistics.summary import Provenance, write_statistics
from distgan.runtime.ranks import Runtime


def store_statistics(source: Any, out: Path, options: Options, runtime: Runtime) -> Provenance:
    if out.exists() and "distgan" not in array_names(out):
        raise UserError(f"'{out}' exists and is no statistics file of distgan's. Name a new file, such as real.npz.")
    check_output_file(out, "OUT")
    metrics = options.asked_metrics()
    if direct := [name for name, metric in metrics.items() if metric.reads in ("pixels", "clean_fid")]:
        raise UserError(f"--metrics {direct[0]} needs the images, so no statistics can serve it. Leave it out.")
    needs = needs_of(metrics)
    if needs != {"dinov2"}:
        needs |= {"inception", "spatial"} if ALL in metrics else {"inception"}
    opened = Input(source, options, runtime.device, real=True)
    refuse_idle_options(options, opened, None)
    images = opened.images = opened.read(preprocessing_for(options, opened), options.count)
    if images is None or opened.stored:
        raise UserError(f"'{opened.name}' holds statistics already. Name images or a model.")
    extractors = Extractors(spaces_of(needs), options.protocol_name, runtime.device, options.precision)
    statistics = opened.statistics = extract(images, needs, extractors, options.batch_size, runtime)

    def store() -> Provenance:
        statistics.provenance = statistics.provenance.model_copy(update={"fingerprint": opened.fingerprint})
        write_statistics(statistics, out)
        notes = (*statistics.provenance.notes, *duplicate_notes(opened))
        return statistics.provenance.model_copy(update={"notes": notes})

    return runtime.on_main(store)
