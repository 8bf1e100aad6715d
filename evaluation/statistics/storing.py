"""`distgan-eval stats`."""

from pathlib import Path
from typing import Any

from distgan.core.errors import UserError
from distgan.core.files import check_output_file
from distgan.data.sources.arrays import array_names
from distgan.evaluation.extractors.extraction import Needs, extract
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.opening import Input, framing_for
from distgan.evaluation.metrics.measures import duplicate_notes
from distgan.evaluation.options import Options
from distgan.evaluation.protocols import ALL, PAIRED, spaces_of
from distgan.evaluation.relevance import refuse_idle_options
from distgan.evaluation.statistics.summary import Provenance, write_statistics
from distgan.runtime.ranks import Runtime


def store_statistics(source: Any, out: Path, options: Options, runtime: Runtime) -> Provenance:
    if out.exists() and "distgan" not in array_names(out):
        raise UserError(f"'{out}' exists and is no statistics file of distgan's. Name a new file, such as real.npz.")
    check_output_file(out, "OUT")
    metrics = [name for name in options.metric_names if name != ALL]
    if paired := [name for name in metrics if name in PAIRED]:
        raise UserError(f"--metrics {paired[0]} compares single images, so no statistics can serve it. Leave it out.")
    if ALL in options.metric_names:
        metrics += ["fid", "sfid", "kid"]
    needs = Needs.of(metrics if spaces_of(metrics) == {"dinov2"} else [*metrics, "fid"])
    opened = Input(source, options, runtime.device, real=True, features=False)
    refuse_idle_options(options, opened, None)
    images = opened.side(framing_for(options, opened), options.count).images
    if images is None or opened.stored:
        raise UserError(f"'{opened.name}' holds statistics already. Name images or a model.")
    extractors = Extractors(needs.spaces, options.protocol_name, runtime.device, options.precision)
    statistics = extract(images, needs, extractors, options.batch_size, runtime)

    def store() -> Provenance:
        statistics.provenance = statistics.provenance.model_copy(update={"fingerprint": opened.fingerprint})
        write_statistics(statistics, out)
        notes = (*statistics.provenance.notes, *duplicate_notes(statistics, images))
        return statistics.provenance.model_copy(update={"notes": notes})

    return runtime.on_main(store)
