"""From whatever a user names or passes to one side of a comparison."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgan.config.data import Condition, DataSpec
from distgan.data.items import Held, Item, Source, digest
from distgan.data.sources import open_source
from distgan.errors import UserError
from distgan.evaluation import published
from distgan.evaluation.downloads import sha256_of
from distgan.evaluation.image_sets import Framing, ImageSet, StoredImages
from distgan.evaluation.options import Options
from distgan.evaluation.sampler import Sampler
from distgan.evaluation.samples import Samples, channels_last, function_maker, model_maker
from distgan.evaluation.statistics import Provenance, Statistics, array_names, is_statistics, read_statistics
from distgan.inference import hub
from distgan.inference.snapshots import Snapshot, is_model, load_snapshot


@dataclass(frozen=True)
class Side:
    """Images, statistics, or both, as in guided-diffusion's reference batches."""

    name: str
    images: ImageSet | None
    stored: Statistics | None = None

    @property
    def provenance(self) -> Provenance:
        """Of the set that the rows come from."""
        return (self.images or self.stored).provenance  # type: ignore[union-attr]

    @property
    def conditions(self) -> Tensor | None:
        return (self.images or self.stored).conditions  # type: ignore[union-attr]

    @property
    def rows(self) -> int:
        """How many images' features can be had."""
        if self.images:
            return len(self.images)
        return len(self.stored.features) if self.stored and self.stored.features is not None else 0


class Input:
    """An opened model, function, source or statistics file. It becomes a `Side` once the framing is known."""

    def __init__(self, target: Any, options: Options, device: torch.device, real: bool, features: bool) -> None:
        self.options, self.device = options, device
        self.name = "the real images" if real else "the generated images"
        self.snapshot: Snapshot | None = None
        self.sampler: Sampler | None = None
        self.source: Source | None = None
        self.stored: Statistics | None = None
        self.file: Path | None = None
        if isinstance(target, str | PathLike):
            self._open_named(target, real, features)
        elif isinstance(target, Sampler) or callable(target):
            if not isinstance(target, Sampler):
                raise UserError("Say how to call the generator: pass Sampler(function, z_dim=…, intensity_range=…).")
            self.name, self.sampler = "the generator function", target
        else:
            self.source = _InMemory(self.name, *(target if isinstance(target, tuple) else (target,)))

    @property
    def spec(self) -> DataSpec | None:
        return self.snapshot.spec if self.snapshot else None

    @functools.cached_property
    def fingerprint(self) -> str | None:
        if self.file:
            return sha256_of(self.file)
        return self.source.fingerprint() if self.source else None

    def side(self, framing: Framing, count: int | None) -> Side:
        if self.snapshot and self.snapshot.spec.condition.kind == "image":
            raise UserError(f"'{self.name}' enlarges images, so it can only be GENERATED, against real images.")
        images: ImageSet | None = None
        if self.snapshot:
            images = Samples(
                self.name, model_maker(self.name, self.snapshot, self.options), framing, count, self.options
            )
        elif self.sampler:
            maker = function_maker(self.name, self.sampler, self.options, self.device)
            images = Samples(self.name, maker, framing, count, self.options)
        elif self.source:
            images = StoredImages(self.name, self.source, framing, count, self.options.seed)
        elif count and self.stored and count != self.stored.provenance.count:
            raise UserError(f"'{self.name}' holds statistics, of which no subset can be taken. Leave the count out.")
        return Side(self.name, images, self.stored)

    def _open_named(self, target: str | PathLike, real: bool, features: bool) -> None:
        text, path = str(target), Path(target).expanduser()
        self.name = re.sub(r"(?<=://)[^/]*@|\?.*", "", text) if "://" in text else text  # tokens stay out of results
        if text.startswith(published.PREFIX):
            self.file, self.stored = published.fetch_published(text), published.load_published(text, features)
        elif is_model(path) or (not real and not path.exists() and hub.name_in(target)):
            self.snapshot = load_snapshot(target, self.device)
            self.file = self.snapshot.folder / "generator.safetensors"
        elif is_statistics(path):
            self.file, self.stored = path, read_statistics(path, features)
            if self.stored.provenance.protocol is None:
                published.vouch_for(self.stored, path, self.options.protocol)
            if "arr_0" in array_names(path):
                self.source = open_source(path)
        else:
            location = path if path.exists() else text
            self.source = (
                open_source(location, self.options.labels, self.options.split) if real else open_source(location)
            )


class _InMemory(Source):
    """A tensor or an array of images, with a class name or number for each if there are labels."""

    def __init__(self, name: str, images: Any, labels: Any = None) -> None:
        if not isinstance(images, Tensor | np.ndarray):
            raise UserError(f"Cannot score a {type(images).__name__}. Pass a path, a tensor, an array or a Sampler.")
        if isinstance(images, Tensor):
            images = images.detach().cpu()
            images = (images.float() if images.dtype == torch.bfloat16 else images).numpy()
        self.images, self.count = channels_last(images, name), len(images)
        labels = np.asarray(
            labels.cpu() if isinstance(labels, Tensor) else [0] * len(images) if labels is None else labels
        )
        if labels.shape != (len(images),) or labels.dtype.kind == "f":
            raise UserError(f"The labels of {name} must be one class name or whole number for each image.")
        names, self.labels = np.unique(labels, return_inverse=True)
        self.condition = Condition(kind="class", names=tuple(map(str, names))) if names.tolist() != [0] else Condition()

    def items(self) -> Iterator[Item]:
        for index, image in enumerate(self.images):
            yield Item(f"image {index}", int(self.labels[index]), Held(image))

    def fingerprint(self) -> str:
        return digest([self.images.shape, self.images.dtype, self.condition, self.labels, *self.images])


def framing_for(options: Options, *inputs: Input) -> Framing:
    """Images that meet a model get what its training data got, unless an option says otherwise."""
    specs = [opened.spec for opened in inputs if opened.spec]
    if not specs:
        return Framing(options.size, options.channels, options.intensity_range, options.bands, options.any_size)
    spec, alone = specs[0], len(specs) == 1
    return Framing(
        options.size or (spec.size if alone and not options.any_size else None),
        options.channels or (spec.channels if alone else None),
        options.intensity_range or spec.intensity_range,
        options.bands or spec.bands,
        options.any_size,
    )
