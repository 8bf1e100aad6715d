"""One reference, and any number of generated sets scored against it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from distgan.config.metrics import needs_of, spaces_of
from distgan.core.errors import UserError
from distgan.core.files import check_output_file
from distgan.data.sources.items import digest
from distgan.evaluation.comparability import check_preprocessing, check_statistics, choose_metrics
from distgan.evaluation.extractors.extraction import extract
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import StoredImages
from distgan.evaluation.inputs.opening import Input, preprocessing_for
from distgan.evaluation.inputs.preprocessing import Preprocessing, size_text
from distgan.evaluation.inputs.samples import Enlargements, Samples
from distgan.evaluation.metrics.comparison import Comparison
from distgan.evaluation.metrics.functions import describe_users
from distgan.evaluation.metrics.matching import class_doubt
from distgan.evaluation.options import DEFAULT_COUNT, Options
from distgan.evaluation.relevance import idle_option_notes, refuse_idle_options
from distgan.evaluation.statistics.cache import cached_statistics
from distgan.evaluation.statistics.summary import REVISIONS, Statistics
from distgan.runtime.ranks import Runtime

RESULT_VERSION = 1
_PICTURES = (".png", ".jpg", ".jpeg")
_NOT_DECIDING = ("metrics", "cross_check", "picture", "batch_size", "workers", "cache")


class Scorer:
    """Calls are collective, and give the same result on all ranks."""

    def __init__(self, real: Any, options: Options, runtime: Runtime) -> None:
        self.options, self.runtime = options, runtime
        self.asked = options.asked_metrics()
        self.user_metrics = describe_users(self.asked)
        if options.picture:
            check_output_file(Path(options.picture), "--picture", _PICTURES)
        self.real = Input(real, options, runtime.device, real=True, needs=needs_of(self.asked, real=True))
        spaces = spaces_of(needs_of(self.asked))
        self.extractors = Extractors(spaces, options.protocol_name, runtime.device, options.precision)
        self._preprocessing: Preprocessing | None = None
        self._real_statistics: dict[frozenset[str], Statistics] = {}
        if self.real.stored:
            check_statistics(self.real.stored, self.extractors)

    def __call__(self, target: Any, picture: Path | None = None) -> dict[str, Any]:
        """The option `picture` goes before this one."""
        comparison = self.prepare(target)
        generated, real, metrics = comparison.generated, self.real, comparison.metrics
        comparison.picture = Path(self.options.picture) if self.options.picture else picture
        if comparison.picture and "memorisation" in metrics:
            check_output_file(comparison.picture, "--picture", _PICTURES)
        if (needs := needs_of(metrics, real=True)) not in self._real_statistics:
            # A cross-check looks at the images itself.
            cached = self.options.cache and "clean_fid" not in needs
            self._real_statistics = {needs: self._statistics_of(real, needs, cached)}
        real.statistics = self._real_statistics[needs]
        generated.statistics = self._statistics_of(generated, needs_of(metrics))

        def conclude() -> dict[str, Any]:
            comparison.notes += idle_option_notes(self.options, real, generated)
            return comparison.result(self._method(generated))

        return self.runtime.on_main(conclude)

    def prepare(self, target: Any) -> Comparison:
        """Open both sets and refuse what cannot be compared, short of looking at every image."""
        options, real, extractors = self.options, self.real, self.extractors
        generated = self.runtime.together(
            lambda: Input(target, options, self.runtime.device, real=False, needs=needs_of(self.asked))
        )
        refuse_idle_options(options, real, generated)
        preprocessing = preprocessing_for(options, generated, real)
        if preprocessing != self._preprocessing:
            real.images = real.read(preprocessing, options.real_count or (options.count if real.is_model else None))
            self._preprocessing, self._real_statistics = preprocessing, {}
        if generated.enlarges:
            generated.images = self._enlargements(generated, preprocessing)
        else:
            generated.images = generated.read(preprocessing, options.count)
        if generated.stored:
            check_statistics(generated.stored, extractors)
        doubt = class_doubt(generated, real)
        if isinstance(generated.images, Samples):
            # A reference batch's images are a sample, and its labels not the set's frequencies.
            generated.images.follow(real.provenance, real.stored.conditions if real.stored else real.conditions, doubt)
        comparison = Comparison(generated, real, extractors, doubt)
        if any(metric.reads_real for metric in self.asked.values()):
            comparison.notes += check_preprocessing(generated, real, preprocessing)
        choose_metrics(self.asked, comparison)
        return comparison

    def identity(self, generated_fingerprint: str | None) -> str:
        """Equal for two results whose common built-in metrics are the same numbers."""
        return digest([self._options_digest(), self.extractors.config_sha256, generated_fingerprint])

    def _options_digest(self) -> str:
        options = replace(self.options, protocol=self.options.protocol_name, count=self.options.count or DEFAULT_COUNT)
        deciding = {name: value for name, value in vars(options).items() if name not in _NOT_DECIDING and value}
        return digest([RESULT_VERSION, REVISIONS, sorted(deciding.items()), self.real.fingerprint])

    def _enlargements(self, model: Input, preprocessing: Preprocessing) -> Enlargements:
        assert model.snapshot
        if not self.real.source:
            raise UserError(f"'{model.name}' enlarges images, so REAL must be images, not statistics or a model.")
        spec, count = model.snapshot.spec, self.options.count or min(DEFAULT_COUNT, self.real.rows)
        preprocessing = replace(preprocessing, size=preprocessing.size or spec.size, channels=spec.channels)
        originals = self.real.read(preprocessing, count)
        assert originals
        return Enlargements(model.name, model.snapshot.generator, originals, self.options)

    def _statistics_of(self, opened: Input, needs: frozenset[str], cached: bool = False) -> Statistics:
        images, stored = opened.images, opened.stored
        if stored:
            needs &= {"features"}
        if images is None or not (needs or opened.enlarges):
            return stored or Statistics(opened.name, opened.provenance)

        def from_images(needs: frozenset[str]) -> Statistics:
            return extract(images, needs, self.extractors, self.options.batch_size, self.runtime)

        if cached and isinstance(images, StoredImages):
            fingerprint = self.runtime.on_main(lambda: self.real.fingerprint)
            found = cached_statistics(images, fingerprint, needs, self.extractors, from_images, self.runtime)
        else:
            found = from_images(needs)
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
        if generated.snapshot:
            identity = self.identity(generated.fingerprint)
            method |= {"step": generated.snapshot.step, "identity": identity, "method": self._options_digest()}
        return method


def _size_label(shape: tuple[int, int] | str) -> int | str:
    if isinstance(shape, str):
        return shape
    return shape[0] if shape[0] == shape[1] else size_text(shape)
