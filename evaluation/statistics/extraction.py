"""The one pass over a set of images, shared between the ranks, and the cache that spares it."""

import itertools
from collections import Counter
from contextlib import suppress

import numpy as np
import torch
import xxhash
from torch import Tensor

from distgan.conditions import kind_of
from distgan.core.errors import UserError, notify
from distgan.core.files import cache_root
from distgan.data.sources.arrays import array_names
from distgan.data.sources.items import digest
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import ImageSet, StoredImages
from distgan.evaluation.metrics.frechet import RunningMoments
from distgan.evaluation.statistics.summary import REVISIONS, VERSION, Statistics, read_statistics, write_statistics
from distgan.evaluation.tables import listed, progress
from distgan.runtime.ranks import Runtime

MOST_VECTORS = 50_000
ROWS_PER_MESSAGE = 8192
FEW_ODD_SIZES = 5


def extract(images: ImageSet, needs: frozenset[str], extractors: Extractors) -> Statistics:
    """Collective. Only the main rank's result has all images' features."""
    runtime, options, widths = extractors.runtime, extractors.options, extractors.widths
    # A CPU is fastest on a batch whose maps stay in its cache.
    size = options.batch_size or (max(4, torch.get_num_threads()) if runtime.device.type == "cpu" else 128)
    running = {space: RunningMoments(widths[space], runtime.device) for space in sorted(needs - {"features"})}
    # NumPy's zeros take memory only where they are written, which on the other ranks is their own share.
    features = np.zeros((len(images), widths["inception"]) if "features" in needs else 0, np.float32)
    digests = np.zeros(len(images), np.int64)
    spaces = {"inception" if need == "features" else need for need in needs}

    def take_share() -> tuple[Counter[str], list[str]]:
        paired: Counter[str] = Counter()
        odd_sizes: list[str] = []
        with progress(None, images.name[-30:], unit="image", total=len(images)) as bar:
            for batch in images.batches(size, runtime):
                rows = slice(batch.start, batch.start + len(batch))
                found = extractors([torch.from_numpy(group).permute(0, 3, 1, 2) for group in batch.groups], spaces)
                digests[rows] = [_digest(image) for group in batch.groups for image in group]  # while a GPU works
                for space, moments in running.items():
                    moments.add(found[space])
                if len(features):
                    features[rows] = found["inception"].cpu().numpy()
                paired.update(batch.paired_sums)
                odd_sizes += batch.odd_sizes[: FEW_ODD_SIZES + 1 - len(odd_sizes)]
                bar.update(min(len(batch) * runtime.world_size, len(images) - bar.n))
        return paired, odd_sizes

    shares, odd_shares = zip(*runtime.on_each(take_share), strict=True)
    moments = {space: sums.finish(runtime) for space, sums in running.items()}
    totals = [features.sum(0), *(found.mean for found in moments.values())]
    if not all(runtime.gather(all(np.isfinite(total).all() for total in totals))):
        raise UserError(f"The features of '{images.name}' are not finite in {options.precision}. Use fp32.")

    provenance = images.provenance.model_copy(update=extractors.made_by)
    if (odd := sorted(itertools.chain(*odd_shares))) and not images.preprocessing.size:
        provenance.shape = "mixed"
    if 0 < len(odd) <= FEW_ODD_SIZES:
        provenance.notes += (f"Counted in '{images.name}', though its other images have another size: {listed(odd)}.",)
    kind = kind_of(provenance.condition)
    is_vector = kind.has_rows and not kind.countable
    return Statistics(
        provenance,
        moments,
        features=_merged(features, runtime),
        conditions=images.conditions[:: -(-len(images) // MOST_VECTORS) if is_vector else 1],
        digests=_merged(digests, runtime),
        paired_scores={name: sum(share[name] for share in shares) / len(images) for name in shares[0]},
    )


def _digest(image: np.ndarray) -> int:
    """The same for a grey image and its RGB copy."""
    colour = image.repeat(3, axis=2) if image.shape[2] == 1 else np.ascontiguousarray(image)
    return xxhash.xxh3_64_intdigest(colour.data) >> 1


def _merged(share: np.ndarray, runtime: Runtime) -> Tensor:
    """Each row is zero on all ranks but one, so a sum gathers them exactly."""
    rows = torch.from_numpy(share)
    for part in rows.split(ROWS_PER_MESSAGE) if runtime.world_size > 1 and len(rows) else ():
        total = runtime.sum(part.to(runtime.device, copy=True))
        if runtime.is_main:
            part.copy_(total)
    return rows


def cached_statistics(images: StoredImages, fingerprint: object, needs: frozenset[str], by: Extractors) -> Statistics:
    """Collective. The key digests all that decides them. Jobs each write a whole entry, so none needs a lock."""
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
