"""What a run takes from its data apart from its steps."""

import torch

from distgan.config.data import DataSettings
from distgan.data.loading.dataset import Dataset
from distgan.data.loading.stream import Stream, pictures_of
from distgan.objectives.sketch import FITTED_IMAGES, Sketch, thumbnails
from distgan.runtime.ranks import Runtime

BATCH = 16


def plain_stream(dataset: Dataset, settings: DataSettings, seed: int, batch_size: int) -> Stream:
    """For a few batches on one rank: it starts no workers, and keeps nothing in memory."""
    plain = settings.model_copy(update={"resident": False, "workers": 0})
    return Stream(dataset, plain, Runtime(torch.device("cpu")), seed=seed, batch_size=batch_size)


def fit_sketch(sketch: Sketch, dataset: Dataset, runtime: Runtime) -> None:
    runtime.on_main(lambda: _fit(sketch, dataset, runtime.device))
    for tensor in sketch.state_dict().values():
        runtime.broadcast(tensor)


def _fit(sketch: Sketch, dataset: Dataset, device: torch.device) -> None:
    settings, seen, conditions = sketch.settings, [], []
    with plain_stream(dataset, settings.data, settings.run.seed, BATCH) as stream:
        while stream.position < min(len(dataset), FITTED_IMAGES):
            (images,), (labels,) = next(stream)
            seen.append(thumbnails(pictures_of(images)))
            conditions.append(labels)
    sketch.fit(torch.cat(seen), torch.cat(conditions).to(device))
