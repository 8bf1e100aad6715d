"""From whatever a user names or passes to one of the two sets that a score compares."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgan.conditions import kind_of
from distgan.config.data import Condition, DataSpec
from distgan.config.metrics import needs_of
from distgan.config.plugin_code import running_code
from distgan.config.plugins import require_trusted
from distgan.core.errors import UserError
from distgan.core.files import sha256_of
from distgan.data.images.fitting import load
from distgan.data.labels.columns import Kind, LabelChoice
from distgan.data.layouts.splits import SeveralSplits
from distgan.data.remote.locations import shown
from distgan.data.sources.arrays import array_names
from distgan.data.sources.items import InMemory, Item, Source, digest, is_grid
from distgan.data.sources.registry import open_source
from distgan.data.text import check_encoding
from distgan.evaluation import Sampler
from distgan.evaluation.downloads import PUBLISHED, fetch_published
from distgan.evaluation.inputs.image_sets import SURVEYED, ImageSet, StoredImages, stored_shape
from distgan.evaluation.inputs.preprocessing import Preprocessing
from distgan.evaluation.inputs.samples import Enlargements, Samples, channels_last
from distgan.evaluation.options import DEFAULT_COUNT, Options
from distgan.evaluation.statistics.summary import Provenance, Statistics, read_statistics
from distgan.runs.folder import read_object
from distgan.snapshots import hub
from distgan.snapshots.snapshot import CONFIG, Snapshot, is_model, load_snapshot

_ADD_PROTOCOL = "Add --protocol: clean for clean-fid's, legacy_pytorch for pytorch-fid's, legacy_tensorflow for TTUR's"


class Input:
    """An opened model, function, source or statistics file.

    It has `images`, `stored` statistics, or both, as guided-diffusion's reference batches do.
    """

    snapshot: Snapshot | None = None
    sampler: Sampler | None = None
    source: Source | None = None
    stored: Statistics | None = None
    file: Path | None = None
    spec: DataSpec | None = None
    """Of a model's training data."""
    images: ImageSet | None = None
    """From `read`, once the preprocessing is known."""
    statistics: Statistics
    """Those that are compared, after the pass over the images."""

    def __init__(self, target: Any, options: Options, device: torch.device, real: bool) -> None:
        check_encoding(options.encoding)
        self.options, self.device, self.is_real = options, device, real
        self.is_named = isinstance(target, str | PathLike)
        self.name = "the real images" if real else "the generated images"
        if self.is_named:
            self._open_named(target)
        elif isinstance(target, Snapshot):
            self.name, self.snapshot, self.spec = "the model", target, target.spec
        elif isinstance(target, Source):
            self.source = target
        elif isinstance(target, Sampler):
            self.name, self.sampler = "the generator function", target
        elif callable(target):
            self.name, self.sampler, self.spec = "the generator", _sampler_of(target), target.spec
        else:
            self.source = _InMemory(self.name, *(target if isinstance(target, tuple) else (target,)))
        self.is_model = bool(self.snapshot or self.sampler)
        self.enlarges = bool(self.spec and kind_of(self.spec.condition).spatial)

    @functools.cached_property
    def fingerprint(self) -> str | None:
        return self.source.fingerprint() if self.source else sha256_of(self.file) if self.file else None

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
        return len(self.images or self.stored.features)  # type: ignore[union-attr]

    def read(self, preprocessing: Preprocessing, count: int | None, real: "Input | None" = None) -> ImageSet | None:
        if self.enlarges:
            if not real:
                raise UserError(f"'{self.name}' enlarges images, so it can only be GENERATED, against real images.")
            return Enlargements(self, real, preprocessing, count)
        if self.is_model:
            return Samples(self, preprocessing, count or DEFAULT_COUNT)
        if self.source:
            return self.stored_images(preprocessing, count)
        if count and count != self.provenance.count:
            raise UserError(f"'{self.name}' holds statistics, of which no subset can be taken. Leave the count out.")
        return None

    def stored_images(self, preprocessing: Preprocessing, count: int | None) -> StoredImages:
        assert self.source
        if self.is_real and self.options.real_range:
            preprocessing = replace(preprocessing, intensity_range=self.options.real_range)
        # Samples have the chosen bands already, in their new order; choosing again would swap them.
        if not self.is_real and self.options.bands:
            with suppress(UserError):
                if load(next(self.source.items())).values.shape[2] == len(self.options.bands):
                    preprocessing = replace(preprocessing, bands=None)
        return StoredImages(self.name, self.source, preprocessing, count, self.options)

    def _open_named(self, target: str | PathLike) -> None:
        text, path, options = fspath(target), Path(target).expanduser(), self.options
        self.name, features = shown(text), "features" in needs_of(options.asked, self.is_real)
        if text.startswith(PUBLISHED):
            self.file = fetch_published(text)
            self.stored = read_statistics(self.file)
            if features:
                with np.load(fetch_published(text, with_features=True)) as file:
                    self.stored.features = torch.from_numpy(file["feats"]).float()
        elif is_model(path) or (not self.is_real and not path.exists() and hub.name_in(target)):
            self.snapshot = load_snapshot(target, self.device, truncation=self.options.truncation)
            # The fingerprint is taken now, since a live run may prune the snapshot.
            self.spec, self.fingerprint = self.snapshot.spec, model_fingerprint(self.snapshot.folder)
        elif (arrays := array_names(path)) & {"distgan", "mu", "sigma"}:
            self.file, self.stored = path, read_statistics(path, features)
            if "distgan" not in arrays and not options.protocol:
                likely = self.stored.provenance.protocol
                remedy = f"They look like {likely}'s: add --protocol {likely}" if likely else _ADD_PROTOCOL
                raise UserError(f"The statistics '{path}' do not name their protocol. {remedy}.")
            if "arr_0" in arrays:
                self.source = open_source(path)
        elif self.is_real:
            choice = LabelChoice(options.condition, options.columns, encoding=options.encoding)
            self.source = _open_all(text, options.labels, options.split, choice)
        else:
            self.source = _open_generated(text, options)


def _sampler_of(generator: Any) -> Sampler:
    """Without a `spec`, nothing tells which labels a module takes. The reference's may be numbered another way."""
    z_dim, spec = getattr(generator, "z_dim", "…"), getattr(generator, "spec", None)
    if not isinstance(spec, DataSpec) or (kind := kind_of(spec.condition)).has_rows or kind.spatial:
        raise UserError(
            "Say how to call the generator: pass its run's folder, or `distgan.evaluation.Sampler(G, "
            f"z_dim={z_dim}, classes=NAMES, intensity_range=(-1, 1))`. NAMES are the classes in the order of G's "
            "labels, or their number: 1 if G ignores its labels. Leave `classes` out if G takes z alone."
        )
    return Sampler(generator, generator.z_dim, spec.condition.names, (-1, 1))


def model_fingerprint(folder: Path) -> str:
    """Of all that decides the samples: weights, settings, class names, the prior, and a plug-in's code."""
    files = [sha256_of(folder / name) for name in ("generator.safetensors", "prior.safetensors", CONFIG)]
    architecture = str(read_object(folder / CONFIG).get("generator", {}).get("architecture", ""))
    return digest([*files, running_code(require_trusted(architecture))])


def _open_generated(location: str, options: Options) -> Source:
    """The options are for the real images, but they also settle what is left open about the splits of these."""
    try:
        return _open_all(location, None, None, LabelChoice(encoding=options.encoding))
    except SeveralSplits:
        kind: Kind | None = "class" if options.condition == "class" and not options.split else None
        return _open_all(location, None, options.split, LabelChoice(kind, encoding=options.encoding))


def _open_all(location: str, labels: str | Path | None, split: str | None, choice: LabelChoice) -> Source:
    """Images beside class folders are strays only if they look it. Otherwise all count, and folders are no classes."""
    source = open_source(location, labels, split, choice)
    doubtful = {name for name in source.strays if not is_grid(name)}
    if not doubtful:
        return source
    whole = open_source(location, None, split, LabelChoice("none", encoding=choice.encoding))
    usual = {stored_shape(item) for item in itertools.islice(source.items(), SURVEYED)}
    loose = {stored_shape(item) for item in whole.items() if item.name in doubtful}
    return source if len(usual) == 1 and usual.isdisjoint(loose) else whole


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
            yield Item(f"image {index}", int(self.labels[index]), InMemory(image))

    def fingerprint(self) -> str:
        return digest([self.images.shape, self.images.dtype, self.condition, self.labels, *self.images])


def preprocessing_for(options: Options, *inputs: Input) -> Preprocessing:
    """Images that meet a model get what its training data got, unless an option says otherwise."""
    specs = [opened.spec for opened in inputs if opened.spec]
    if not specs:
        return Preprocessing(options.size, options.channels, options.intensity_range, options.bands, options.any_size)
    spec, alone = specs[0], len(specs) == 1
    return Preprocessing(
        options.size or (spec.size if alone and not options.any_size else None),
        options.channels or (spec.channels if alone else None),
        options.intensity_range or spec.intensity_range,
        options.bands or spec.bands,
        options.any_size,
    )
