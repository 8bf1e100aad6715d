"""What a new run takes from its data before the first step."""

import torch

from distgan.data.loading.dataset import Dataset
from distgan.data.loading.stream import Stream, pictures_of
from distgan.objectives.sketch import FITTED_IMAGES, Sketch, thumbnails
from distgan.runtime.ranks import Runtime

BATCH = 16


def fit_sketch(sketch: Sketch, dataset: Dataset, runtime: Runtime) -> None:
    runtime.on_main(lambda: _fit(sketch, dataset, runtime.device))
    for tensor in sketch.state_dict().values():
        runtime.broadcast(tensor)


def _fit(sketch: Sketch, dataset: Dataset, device: torch.device) -> None:
    settings, seen, conditions = sketch.settings, [], []
    plain = settings.data.model_copy(update={"resident": False, "workers": 0})
    with Stream(dataset, plain, Runtime(torch.device("cpu")), seed=settings.run.seed, batch_size=BATCH) as stream:
        while stream.position < min(len(dataset), FITTED_IMAGES):
            (images,), (labels,) = next(stream)
            seen.append(thumbnails(pictures_of(images)))
            conditions.append(labels)
    sketch.fit(torch.cat(seen), torch.cat(conditions).to(device))
