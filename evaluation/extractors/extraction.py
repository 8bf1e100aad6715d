"""The one pass over a set of images, shared between the ranks."""

import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from distgan.core.errors import UserError
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.inputs.image_sets import Batch, ImageSet
from distgan.evaluation.metrics.frechet import RunningMoments
from distgan.evaluation.progress import progress
from distgan.evaluation.protocols import METRICS, Space, spaces_of
from distgan.evaluation.statistics.summary import Statistics
from distgan.runtime.ranks import Runtime

MOST_VECTORS = 50_000
ROWS_PER_MESSAGE = 8192


@dataclass(frozen=True)
class Needs:
    moments: frozenset[Space] = frozenset()
    features: bool = False

    @classmethod
    def of(cls, metrics: Collection[str]) -> "Needs":
        by_moments = [name for name in metrics if not METRICS[name].rows]
        return cls(spaces_of(by_moments), len(by_moments) < len(metrics))

    def __bool__(self) -> bool:
        return bool(self.moments) or self.features

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(self.moments | other.moments, self.features or other.features)

    @property
    def spaces(self) -> frozenset[Space]:
        return self.moments | {"inception"} if self.features else self.moments


def extract(
    images: ImageSet, needs: Needs, extractors: Extractors, batch_size: int | None, runtime: Runtime
) -> Statistics:
    """Collective. Only the main rank's result has all images' features."""
    # A CPU is fastest on a batch whose maps stay in its cache.
    size = batch_size or (max(4, torch.get_num_threads()) if runtime.device.type == "cpu" else 128)
    running = {space: RunningMoments(extractors.widths[space], runtime.device) for space in sorted(needs.moments)}
    # NumPy's zeros take memory only where they are written, which on the other ranks is their own share.
    features = np.zeros((len(images), extractors.widths["inception"]), np.float32) if needs.features else None
    digests = np.zeros(len(images), np.int64)
    paired: Counter[str] = Counter()

    def take(batch: Batch) -> None:
        rows = slice(batch.start, batch.start + len(batch))
        found = extractors([torch.from_numpy(group).permute(0, 3, 1, 2) for group in batch.groups], needs.spaces)
        digests[rows] = [_digest(image) for group in batch.groups for image in group]  # while a GPU works
        for space, moments in running.items():
            moments.add(found[space])
        if features is not None:
            features[rows] = found["inception"].cpu().numpy()
        paired.update({name: float(values.cpu().double().sum()) for name, values in batch.paired_scores.items()})

    def take_all() -> tuple[Counter[str], list[str]]:
        with progress(None, images.name[-30:], unit="image", total=len(images)) as bar:
            for batch in images.batches(size, runtime):
                take(batch)
                bar.update(min(len(batch) * runtime.world_size, len(images) - bar.n))
        return paired, images.odd_sizes()

    shares, odd = zip(*runtime.on_each(take_all), strict=True)
    moments = {space: sums.finish(runtime) for space, sums in running.items()}
    for rows in (digests, features):
        if rows is not None:
            _merge(rows, runtime)
    totals = [*(found.mean for found in moments.values()), *([] if features is None else [features.sum(0)])]
    if not all(runtime.gather(all(np.isfinite(total).all() for total in totals))):
        raise UserError(f"The features of '{images.name}' are not finite in {extractors.precision}. Use fp32.")

    made = {"protocol": extractors.protocol, "weights": extractors.hashes, "precision": extractors.precision}
    provenance = images.provenance.model_copy(update=made | images.findings(sorted(itertools.chain(*odd))))
    is_vector = images.provenance.condition.kind == "vector"
    return Statistics(
        images.name,
        provenance,
        moments,
        features=None if features is None else torch.from_numpy(features),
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
