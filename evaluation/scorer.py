"""Any number of generated sets scored against one reference, and a set's statistics stored for later."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from distgan.config.metrics import ALL, needs_of
from distgan.core.errors import UserError
from distgan.core.files import check_output_file
from distgan.data.sources.arrays import array_names
from distgan.data.sources.items import digest
from distgan.evaluation.checks import (
    duplicate_notes,
    refuse_idle_options,
    teachers_among_judges,
)
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import StoredImages
from distgan.evaluation.inputs.opening import Input, preprocessing_for
from distgan.evaluation.inputs.preprocessing import Preprocessing, size_text
from distgan.evaluation.metrics.comparison import Comparison
from distgan.evaluation.metrics.functions import describe_users
from distgan.evaluation.options import DEFAULT_COUNT, Options
from distgan.evaluation.statistics.extraction import cached_statistics, extract
from distgan.evaluation.statistics.summary import REVISIONS, Provenance, Statistics, write_statistics
from distgan.runtime.ranks import Runtime, start_runtime
from distgan.snapshots.truncation import picked_truncation

RESULT_VERSION = 1
_PICTURES = (".png", ".jpg", ".jpeg")
_NOT_DECIDING = ("metrics", "asked", "cross_check", "picture", "batch_size", "workers", "cache")


class Scorer:
    """Calls are collective, and give the same result on all ranks."""

    def __init__(self, real: Any, options: Options, runtime: Runtime) -> None:
        self.options, self.runtime = options, runtime
        self.user_metrics = describe_users(options.asked)
        if options.picture:  # before any download
            check_output_file(Path(options.picture), "--picture", _PICTURES)
        self.real = Input(real, options, runtime.device, real=True)
        self.extractors = Extractors(needs_of(options.asked), options, runtime)
        self._preprocessing: Preprocessing | None = None
        self._real_needs: frozenset[str] | None = None
        """What the real statistics at hand serve."""

    def __call__(self, target: Any, picture: Path | None = None) -> dict[str, Any]:
        """The option `picture` goes before this one."""
        comparison = self.prepare(target)
        generated, metrics = comparison.generated, comparison.metrics
        comparison.picture = Path(self.options.picture) if self.options.picture else picture
        if comparison.picture and "memorisation" in metrics:
            check_output_file(comparison.picture, "--picture", _PICTURES)
        self.read_reference(comparison)
        generated.statistics = self._statistics_of(generated, needs_of(metrics))
        return self.runtime.on_main(lambda: comparison.result(self._method(generated)))

    def prepare(self, target: Any) -> Comparison:
        """Open both sets and refuse what cannot be compared, short of looking at every image."""
        options, real = self.options, self.real
        generated = self.runtime.together(lambda: Input(target, options, self.runtime.device, real=False))
        refuse_idle_options(real, generated)
        preprocessing = preprocessing_for(options, generated, real)
        if preprocessing != self._preprocessing:
            real.images = real.read(preprocessing, options.real_count or (options.count if real.is_model else None))
            self._preprocessing, self._real_needs = preprocessing, None
        generated.images = generated.read(preprocessing, options.count, real)
        return Comparison(generated, real, preprocessing, self.extractors)

    def read_reference(self, comparison: Comparison) -> None:
        if (needs := needs_of(comparison.metrics, real=True)) != self._real_needs:
            self.real.statistics, self._real_needs = self._statistics_of(self.real, needs), needs

    def identity(self, generated_fingerprint: str | None) -> str:
        """Equal for two results whose common built-in metrics are the same numbers."""
        return digest([self._options_digest(), self.extractors.config_sha256, generated_fingerprint])

    def _options_digest(self) -> str:
        options = self.options
        values = vars(options) | {"protocol": options.protocol_name, "count": options.count or DEFAULT_COUNT}
        deciding = {name: value for name, value in values.items() if name not in _NOT_DECIDING and value}
        return digest([RESULT_VERSION, REVISIONS, sorted(deciding.items()), self.real.fingerprint])

    def _statistics_of(self, opened: Input, needs: frozenset[str]) -> Statistics:
        images, stored = opened.images, opened.stored
        if stored:
            needs &= {"features"}
        if images is None or not (needs or opened.enlarges):
            return stored or Statistics(opened.provenance)
        # A cross-check looks at the images itself.
        if isinstance(images, StoredImages) and opened.is_real and self.options.cache and "clean_fid" not in needs:
            found = cached_statistics(images, self.runtime.on_main(lambda: opened.fingerprint), needs, self.extractors)
        else:
            found = extract(images, needs, self.extractors)
        return replace(found, moments=stored.moments, provenance=stored.provenance) if stored else found

    def _method(self, generated: Input) -> dict[str, Any]:
        shapes = (opened.statistics.provenance.shape or opened.provenance.shape for opened in (generated, self.real))
        sizes = list(dict.fromkeys(_size_label(shape) for shape in shapes if shape))
        method = {
            "protocol": self.options.protocol_name,
            "weights_sha256": self.extractors.hashes,
            "generated": generated.name,
            "reference": self.real.name,
            "reference_fingerprint": self.real.fingerprint,
            "count": generated.statistics.provenance.count,
            "real_count": self.real.statistics.provenance.count,
            "size": sizes[0] if len(sizes) == 1 else " against ".join(map(str, sizes)) or None,
            "seed": self.options.seed,
            "truncation": self.options.truncation,
            "arithmetic": self.options.precision,
            "device": self.runtime.device.type,
            "user_metrics": self.user_metrics,
            "version": RESULT_VERSION,
        }
        generator = (
            generated.snapshot.generator if generated.snapshot else generated.sampler and generated.sampler.function
        )
        if (picked := picked_truncation(generator)) is not None:
            method["truncation"] = picked
        if teachers := teachers_among_judges(generated, self.extractors):
            method["teachers"] = teachers
        if generated.snapshot:
            identity = self.identity(generated.fingerprint)
            method |= {"step": generated.snapshot.step, "identity": identity, "method": self._options_digest()}
        return method


def _size_label(shape: tuple[int, int] | str) -> int | str:
    if isinstance(shape, str):
        return shape
    return shape[0] if shape[0] == shape[1] else size_text(shape)


def store_statistics(source: Any, out: Path, options: Options, runtime: Runtime) -> Provenance:
    if out.exists() and "distgan" not in array_names(out):
        raise UserError(f"'{out}' exists and is no statistics file of distgan's. Name a new file, such as real.npz.")
    check_output_file(out, "OUT")
    if direct := [name for name, metric in options.asked.items() if metric.reads in ("pixels", "clean_fid")]:
        raise UserError(f"--metrics {direct[0]} needs the images, so no statistics can serve it. Leave it out.")
    if (needs := needs_of(options.asked)) != {"dinov2"}:
        needs |= {"inception", "spatial"} if ALL in options.asked else {"inception"}
    opened = Input(source, options, runtime.device, real=True)
    refuse_idle_options(opened)
    opened.images = opened.read(preprocessing_for(options, opened), options.count)
    if opened.images is None or opened.stored:
        raise UserError(f"'{opened.name}' holds statistics already. Name images or a model.")
    statistics = opened.statistics = extract(opened.images, needs, Extractors(needs, options, runtime))

    def store() -> Provenance:
        statistics.provenance.fingerprint = opened.fingerprint
        write_statistics(statistics, out)
        statistics.provenance.notes += tuple(duplicate_notes(opened))  # a score finds these anew
        return statistics.provenance

    return runtime.on_main(store)


def runtime_on(device: str | torch.device | None) -> Runtime:
    """This process alone, by default on the fastest device."""
    try:
        chosen = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        return Runtime(torch.empty(0, device=chosen).device)
    except (RuntimeError, AssertionError):  # a build without CUDA asserts
        raise UserError(f"There is no device '{device}' here. Use cpu, cuda, cuda:N or mps.") from None


def join_ranks(device: str | None) -> Runtime:
    if device and "WORLD_SIZE" not in os.environ:
        return runtime_on(device)
    if device == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"
    return start_runtime()
