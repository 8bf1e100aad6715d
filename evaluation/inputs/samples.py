"""Sets of images that a model or a function makes on demand."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgan.conditions import kind_of
from distgan.conditions.base import Subset
from distgan.conditions.image import FACTOR, shrink
from distgan.config.data import Condition
from distgan.config.metrics import METRICS
from distgan.core.errors import UserError
from distgan.evaluation.inputs.image_sets import Batch, ImageSet, range_doubts
from distgan.evaluation.inputs.preprocessing import Preprocessing
from distgan.evaluation.inputs.sampler import Sampler
from distgan.evaluation.metrics.functions import function_of
from distgan.evaluation.metrics.matching import BY_POSITION, match_names
from distgan.evaluation.options import DEFAULT_COUNT, Options
from distgan.evaluation.statistics.summary import Provenance
from distgan.evaluation.tables import listed
from distgan.models.generator import Generator
from distgan.runtime.precision import plain_float32
from distgan.runtime.ranks import Runtime
from distgan.sampling.generation import Renderer, noise, to_uint8, truncate
from distgan.sampling.plans import make_plan
from distgan.snapshots.snapshot import Snapshot


def channels_last(images: Any, name: str) -> Any:
    """NHWC, from a tensor or an array that is NCHW, NHWC or NHW."""
    if images.ndim == 3 and images.shape[0] not in (1, 3) and images.shape[2] not in (1, 3):
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images.swapaxes(1, 2).swapaxes(2, 3)
    raise UserError(f"{name} has the shape {tuple(images.shape)}. Give NCHW or NHWC, with one or three channels.")


class Samples(ImageSet):
    """The very images that `distgan sample` saves for this seed and these class counts."""

    subsets: list[Subset]
    noise_shape: Sequence[int]
    pass_size: int

    def __init__(
        self, name: str, preprocessing: Preprocessing, count: int | None, options: Options, **known: Any
    ) -> None:
        """A subclass first sets the fields above, and passes what is `known` of its images."""
        self.name, self.preprocessing, self.options = name, preprocessing, options
        if preprocessing.size:
            known["shape"] = preprocessing.size, preprocessing.size
        known["grey"] |= preprocessing.channels == 1
        self.provenance = Provenance(source=name, count=count or DEFAULT_COUNT, **known)
        self._plan(self.subsets)

    @abstractmethod
    def render(self, z: Tensor, conditions: Tensor) -> np.ndarray: ...

    def follow(self, reference: Provenance, conditions: Tensor | None, doubt: str | None) -> None:
        """Take the reference's class frequencies, or its rows of labels or vectors.

        A `doubt` on which class is which does not matter where all are equally frequent.
        """
        ours, theirs = kind_of(self.provenance.condition), kind_of(reference.condition)
        if not ours.conditional or self.options.model_frequencies:
            return
        matches, by_position = match_names(theirs.names, ours.names) if type(theirs) is type(ours) else ({}, False)
        if doubt and matches and conditions is not None and not _is_balanced(conditions, len(theirs.names)):
            raise UserError(f"{doubt} Scores of the whole set need no matching with --model-frequencies.")
        if conditions is None or not matches or (ours.has_rows and len(matches) < len(ours.names)):
            self._note("The reference has none of the model's labels, so the samples follow its training data's.")
        elif ours.has_classes:
            counts = theirs.counts(conditions.numpy())
            if unknown := [name for index, name in enumerate(theirs.names) if counts[index] and index not in matches]:
                raise UserError(
                    f"The reference has classes that the model lacks: {listed(unknown)}. Score against the model's "
                    "classes only, or add --model-frequencies to compare the two as they are."
                )
            weights = {ours_index: counts[index] for index, ours_index in matches.items() if counts[index]}
            self._plan([replace(self.subsets[index], weight=weights[index]) for index in sorted(weights)])
            if by_position and not doubt:
                self._note(BY_POSITION)
            if len(weights) < len(ours.names):
                self._note(
                    f"The reference has {len(weights)} of the model's {len(ours.names)} classes; only those count."
                )
        else:
            self._plan([Subset("", conditions[:, sorted(matches, key=matches.__getitem__)].float().numpy())])

    def batches(self, size: int, runtime: Runtime) -> Iterator[Batch]:
        step = self.pass_size
        for start in range(runtime.rank * step, len(self), runtime.world_size * step):
            images = self._render(torch.arange(start, min(start + step, len(self))))
            yield from (Batch(start + at, [images[at : at + size]]) for at in range(0, len(images), size))

    def pictures(self, rows: Collection[int]) -> dict[int, np.ndarray]:
        return dict(zip(rows, self._render(torch.tensor(list(rows))), strict=True))

    def names(self, rows: Collection[int]) -> dict[int, str]:
        plan = self.plan
        return {row: f"{plan.subsets[int(plan.members[row])].name or 'sample'}/{plan.numbers[row]}" for row in rows}

    def _render(self, rows: Tensor) -> np.ndarray:
        images = self.render(self.plan[rows].noise(self.noise_shape), self.conditions[rows])
        size = self.preprocessing.size
        if (not size or images.shape[1:3] == (size, size)) and (
            self.preprocessing.channels != 1 or images.shape[3] == 1
        ):
            return images
        return np.stack([self.preprocessing(image) for image in images])

    def _plan(self, subsets: list[Subset]) -> None:
        self.plan = make_plan(subsets, self.provenance.count or 0, self.options.seed, self.options.truncation)
        self.conditions = self.plan.conditions()

    def _note(self, text: str) -> None:
        self.provenance = self.provenance.model_copy(update={"notes": (*self.provenance.notes, text)})


class ModelSamples(Samples):
    def __init__(
        self, name: str, snapshot: Snapshot, preprocessing: Preprocessing, count: int | None, options: Options
    ) -> None:
        spec, self.renderer = snapshot.spec, Renderer(snapshot.generator, snapshot.spec.size, options.precision)
        self.subsets = kind_of(spec.condition).subsets(snapshot.prior)
        self.noise_shape, self.pass_size = self.renderer.noise_shape, self.renderer.pass_size
        known = spec.model_dump(include={"intensity_range", "bands", "condition"})
        super().__init__(name, preprocessing, count, options, shape=(spec.size,) * 2, grey=spec.channels == 1, **known)

    def render(self, z: Tensor, conditions: Tensor) -> np.ndarray:
        return self.renderer(z, conditions)


class FunctionSamples(Samples):
    def __init__(
        self,
        name: str,
        sampler: Sampler,
        preprocessing: Preprocessing,
        count: int | None,
        options: Options,
        device: torch.device,
    ) -> None:
        classes, function = sampler.classes or (), sampler.function
        names = tuple(map(str, range(classes) if isinstance(classes, int) else classes))
        self.name, self.function, self.takes_labels = name, function, bool(names)
        self.device = (
            next((p.device for p in function.parameters()), device) if isinstance(function, torch.nn.Module) else device
        )
        self.range = sampler.intensity_range or options.intensity_range
        self.subsets = [Subset(label, np.array([index]), index) for index, label in enumerate(names or ("",))]
        self.noise_shape = (sampler.z_dim,) if isinstance(sampler.z_dim, int) else tuple(sampler.z_dim or ())
        self.pass_size = options.batch_size or 64
        first = self._call(noise(options.seed, range(2), self.noise_shape), torch.zeros(2, dtype=torch.int64))
        notes = (
            range_doubts(name, first.float().cpu().numpy(), self.range)
            if self.range and first.is_floating_point()
            else ()
        )
        condition = Condition(kind="class", names=names) if names else Condition()
        known = {"shape": first.shape[1:3], "grey": bool((first == first[..., :1]).all()), "condition": condition}
        super().__init__(name, preprocessing, count, options, notes=notes, **known)

    def render(self, z: Tensor, conditions: Tensor) -> np.ndarray:
        images = self._call(z, conditions)
        if images.dtype != torch.uint8 and self.range:
            low, high = self.range
            images = to_uint8((images.float() - (low + high) / 2) / ((high - low) / 2))
        return images.cpu().numpy()

    @torch.no_grad()
    def _call(self, z: Tensor, labels: Tensor) -> Tensor:
        arguments = [z.to(self.device) if self.noise_shape else len(z), *[labels.to(self.device)] * self.takes_labels]
        images = channels_last(torch.as_tensor(self.function(*arguments)), self.name)
        if len(images) != len(z):
            raise UserError(f"{self.name} gave {len(images)} images where {len(z)} were asked for.")
        if images.dtype != torch.uint8 and not self.range:
            raise UserError(
                f"{self.name} gives {images.dtype}. Declare black and white, as in intensity_range=(-1, 1)."
            )
        if not images.isfinite().all():
            raise UserError(f"{self.name} gives values that are not finite.")
        return images


def _is_balanced(conditions: Tensor, classes: int) -> bool:
    return conditions.ndim == 1 and len(conditions.bincount(minlength=classes).unique()) == 1


class Enlargements(ImageSet):
    """A super-resolution model's images from the shrunk originals, each with its distance from its original."""

    def __init__(self, name: str, generator: Generator, originals: ImageSet, options: Options) -> None:
        size = originals.preprocessing.size or 0
        if size % FACTOR or size < 16:
            raise UserError(f"Super-resolution needs a --size from 16 that {FACTOR} divides.")
        self.name, self.originals, self.options = name, originals, options
        self.generator, self.device = generator, next(generator.parameters()).device
        self.preprocessing = originals.preprocessing
        self.metrics = {name: function_of(metric) for name, metric in METRICS.items() if metric.reads == "pixels"}
        self.conditions = torch.zeros(len(originals), dtype=torch.int64)
        self.provenance = originals.provenance.model_copy(
            update={"source": name, "condition": Condition(), "notes": ()}
        )

    def batches(self, size: int, runtime: Runtime) -> Iterator[Batch]:
        for batch in self.originals.batches(min(size, 32), runtime):
            originals = torch.from_numpy(np.concatenate(batch.groups)).to(self.device).permute(0, 3, 1, 2)
            images, bicubic = self._enlarge(originals, range(batch.start, batch.start + len(batch)))
            with plain_float32(self.device):
                scores = {
                    name + suffix: metric(enlarged, originals)
                    for name, metric in self.metrics.items()
                    for suffix, enlarged in (("", images), ("_bicubic", bicubic))
                }
            yield Batch(batch.start, [images.permute(0, 2, 3, 1).cpu().numpy()], paired_scores=scores)

    def pictures(self, rows: Collection[int]) -> dict[int, np.ndarray]:
        originals = self.originals.pictures(rows)
        batch = torch.from_numpy(np.stack(list(originals.values()))).to(self.device).permute(0, 3, 1, 2)
        images, _ = self._enlarge(batch, list(originals))
        return dict(zip(originals, images.permute(0, 2, 3, 1).cpu().numpy(), strict=True))

    def names(self, rows: Collection[int]) -> dict[int, str]:
        return self.originals.names(rows)

    @torch.no_grad()
    def _enlarge(self, originals: Tensor, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        small = shrink(originals / 127.5 - 1)
        z = truncate(noise(self.options.seed, rows, self.generator.noise_shape(small)), self.options.truncation)
        with plain_float32(self.device):
            images = self.generator(z.to(self.device), small)
        if not images.isfinite().all():
            raise UserError(f"The output of '{self.name}' is not finite. Name an earlier snapshot.")
        # `antialias` selects Pillow's and MATLAB's cubic kernel, which is the papers' baseline.
        bicubic = F.interpolate(small, scale_factor=FACTOR, mode="bicubic", antialias=True)
        return to_uint8(images), to_uint8(bicubic)
