"""The real images' statistics, kept under a digest of all that decides them."""

from contextlib import suppress

from distgan.core.errors import UserError, notify
from distgan.core.files import cache_root
from distgan.data.sources.arrays import array_names
from distgan.data.sources.items import digest
from distgan.evaluation.extractors.extraction import extract
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import StoredImages
from distgan.evaluation.statistics.summary import REVISIONS, VERSION, Statistics, read_statistics, write_statistics


def cached_statistics(images: StoredImages, fingerprint: object, needs: frozenset[str], by: Extractors) -> Statistics:
    """Collective. Jobs that fill one entry at once each write a whole file, so none needs a lock."""
    method = VERSION, REVISIONS, by.made_by, by.config_sha256, images.preprocessing
    content = fingerprint, images.provenance.model_dump(exclude={"source"}), images.positions, images.conditions.numpy()
    path = cache_root() / "statistics" / f"{digest([*method, *content])}.npz"
    statistics = Statistics(images.provenance)

    def look_up() -> set[str]:
        nonlocal statistics
        with suppress(UserError, OSError):  # absent or damaged: compute it again
            statistics = read_statistics(path, "features" in needs)
            has_features = len(statistics.features) if "features" in needs else "features" in array_names(path)
            return {*statistics.moments, *["features"] * bool(has_features)}
        return set()

    def store() -> None:
        if images.source.fingerprint() != fingerprint:
            raise UserError(f"'{images.name}' changed while it was read. Score it when it is complete.")
        try:
            write_statistics(statistics, path)
        except OSError as error:
            notify(f"The statistics of '{images.name}' could not be cached ({error}). DISTGAN_CACHE moves the cache.")

    if needs - (held := by.runtime.on_main(look_up)):
        statistics = extract(images, needs | held, by)
        by.runtime.on_main(store)
    return statistics
