"""The real images' statistics, kept under a digest of all that decides them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from distgan.core.errors import UserError, notify
from distgan.core.files import cache_root
from distgan.data.sources.arrays import array_names
from distgan.data.sources.items import digest
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import StoredImages
from distgan.evaluation.statistics.summary import REVISIONS, VERSION, Statistics, read_statistics, write_statistics
from distgan.runtime.ranks import Runtime


def cached_statistics(
    images: StoredImages,
    fingerprint: str | None,
    needs: frozenset[str],
    extractors: Extractors,
    extract: Callable[[frozenset[str]], Statistics],
    runtime: Runtime,
) -> Statistics:
    """Collective. Jobs that fill one entry at once each write a whole file, so none needs a lock."""
    method = (
        VERSION,
        REVISIONS,
        extractors.protocol,
        extractors.hashes,
        extractors.config_sha256,
        extractors.precision,
        images.preprocessing,
        images.provenance.model_dump(exclude={"source"}),
    )
    key = digest([*method, fingerprint, images.positions, images.conditions.numpy()])
    path = cache_root() / "statistics" / f"{key}.npz"
    found = Statistics(images.name, images.provenance)

    def look_up() -> frozenset[str]:
        nonlocal found
        with suppress(UserError, OSError):  # absent or damaged: compute it again
            found = replace(read_statistics(path, "features" in needs), name=images.name)
        has_features = len(found.features) if "features" in needs else "features" in array_names(path)
        return frozenset([*found.moments, *["features"] * bool(has_features)])

    def store() -> None:
        if images.source.fingerprint() != fingerprint:
            raise UserError(f"'{images.name}' changed while it was read. Score it when it is complete.")
        try:
            write_statistics(statistics, path)
        except OSError as error:
            notify(f"The statistics of '{images.name}' could not be cached ({error}). DISTGAN_CACHE moves the cache.")

    held = runtime.on_main(look_up)
    if needs <= held:
        return found
    statistics = extract(held | needs)
    runtime.on_main(store)
    return statistics
