"""The one pass over a set of images, shared between the ranks."""

import itertools
from collections import Counter
from typing import Any

import numpy as np
import torch
import xxhash

from distgan.conditions import kind_of
from distgan.config.metrics import spaces_of
from distgan.core.errors import UserError
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import Batch, ImageSet
from distgan.evaluation.metrics.frechet import RunningMoments
from distgan.evaluation.progress import progress
from distgan.evaluation.statistics.summary import Statistics
from distgan.evaluation.tables import listed
from distgan.runtime.ranks import Runtime

MOST_VECTORS = 50_000
ROWS_PER_MESSAGE = 8192
FEW_ODD_SIZES = 5


def extract(
    images: ImageSet, needs: frozenset[str], extractors: Extractors, batch_size: int | None, runtime: Runtime
) -> Statistics:
    """Collective. Only the main rank's result has all images' features."""
    # A CPU is fastest on a batch whose maps stay in its cache.
    size = batch_size or (max(4, torch.get_num_threads()) if runtime.device.type == "cpu" else 128)
    running = {
        space: RunningMoments(extractors.widths[space], runtime.device) for space in sorted(needs - {"features"})
    }
    # NumPy's zeros take memory only where they are written, which on the other ranks is their own share.
    features = np.zeros((len(images), extractors.widths["inception"]), np.float32) if "features" in needs else None
    digests = np.zeros(len(images), np.int64)
    paired: Counter[str] = Counter()
    odd_sizes: list[str] = []
    spaces = spaces_of(needs)

    def take(batch: Batch) -> None:
        rows = slice(batch.start, batch.start + len(batch))
        found = extractors([torch.from_numpy(group).permute(0, 3, 1, 2) for group in batch.groups], spaces)
        digests[rows] = [_digest(image) for group in batch.groups for image in group]  # while a GPU works
        for space, moments in running.items():
            moments.add(found[space])
        if features is not None:
            features[rows] = found["inception"].cpu().numpy()
        paired.update({name: float(values.cpu().double().sum()) for name, values in batch.paired_scores.items()})
        odd_sizes.extend(batch.odd_sizes[: FEW_ODD_SIZES + 1 - len(odd_sizes)])

    def take_all() -> tuple[Counter[str], list[str]]:
        with progress(None, images.name[-30:], unit="image", total=len(images)) as bar:
            for batch in images.batches(size, runtime):
                take(batch)
                bar.update(min(len(batch) * runtime.world_size, len(images) - bar.n))
        return paired, odd_sizes

    shares, odd_shares = zip(*runtime.on_each(take_all), strict=True)
    moments = {space: sums.finish(runtime) for space, sums in running.items()}
    for rows in (digests, features):
        if rows is not None:
            _merge(rows, runtime)
    totals = [*(found.mean for found in moments.values()), *([] if features is None else [features.sum(0)])]
    if not all(runtime.gather(all(np.isfinite(total).all() for total in totals))):
        raise UserError(f"The features of '{images.name}' are not finite in {extractors.precision}. Use fp32.")

    made: dict[str, Any] = {
        "protocol": extractors.protocol,
        "weights": extractors.hashes,
        "precision": extractors.precision,
    }
    if (odd := sorted(itertools.chain(*odd_shares))) and not images.preprocessing.size:
        made["shape"] = "mixed"
    if 0 < len(odd) <= FEW_ODD_SIZES:
        note = f"Counted in '{images.name}', though its other images have another size: {listed(odd)}."
        made["notes"] = (*images.provenance.notes, note)
    kind = kind_of(images.provenance.condition)
    is_vector = kind.has_rows and not kind.countable
    return Statistics(
        images.name,
        images.provenance.model_copy(update=made),
        moments,
        features=torch.empty(0) if features is None else torch.from_numpy(features),
        conditions=images.conditions[:: -(-len(images) // MOST_VECTORS) if is_vector else 1],
        digests=torch.from_numpy(digests),
        paired_scores={name: sum(share[name] for share in shares) / len(images) for name in shares[0]},
    )


def _digest(image: np.ndarray) -> int:
    """The same for a grey image and its RGB copy."""
    colour = image.repeat(3, axis=2) if image.shape[2] == 1 else np.ascontiguousarray(image)
    return xxhash.xxh3_64_intdigest(colour.data) >> 1


def _merge(rows: np.ndarray, runtime: Runtime) -> None:
    """Each row is zero on all ranks but one, so a sum gathers them exactly."""
    if runtime.world_size == 1:
        return
    for part in torch.from_numpy(rows).split(ROWS_PER_MESSAGE):
        total = runtime.sum(part.to(runtime.device, copy=True))
        if runtime.is_main:
            part.copy_(total)
