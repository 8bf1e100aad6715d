"""Sets of images that a model or a function makes on demand."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgan.conditions import kind_of
from distgan.conditions.base import Subset
from distgan.conditions.kinds import FACTOR, shrink
from distgan.config.data import Condition
from distgan.config.metrics import METRICS
from distgan.core.errors import UserError
from distgan.data.loading.prior import ConditionPrior
from distgan.evaluation import Sampler
from distgan.evaluation.inputs.image_sets import Batch, ImageSet, range_doubts
from distgan.evaluation.inputs.preprocessing import Preprocessing
from distgan.evaluation.metrics.functions import function_of
from distgan.evaluation.metrics.matching import BY_POSITION, ClassMatching
from distgan.evaluation.options import DEFAULT_COUNT
from distgan.evaluation.statistics.summary import Provenance
from distgan.evaluation.tables import listed
from distgan.runtime.precision import plain_float32
from distgan.runtime.ranks import Runtime
from distgan.sampling.generation import Renderer, fitting_noise, noise, threshold_for, to_uint8, truncate
from distgan.sampling.plans import make_plan

if TYPE_CHECKING:
    from distgan.evaluation.inputs.opening import Input


def channels_last(images: Any, name: str) -> Any:
    """NHWC, from a tensor or an array that is NCHW, NHWC or NHW."""
    if images.ndim == 3 and images.shape[0] not in (1, 3) and images.shape[2] not in (1, 3):
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images.swapaxes(1, 2).swapaxes(2, 3)
    raise UserError(f"{name} has the shape {tuple(images.shape)}. Give NCHW or NHWC, with one or three channels.")


class SamplerRenderer:
    """Does for a user's function what `Renderer` does for a generator."""

    def __init__(self, model: "Input", sampler: Sampler) -> None:
        self.name, self.sampler, self.takes_labels = model.name, sampler, bool(sampler.classes or model.spec)
        self.generator, self.range = sampler.function, sampler.intensity_range or model.options.intensity_range
        weights = sampler.function.parameters() if isinstance(sampler.function, torch.nn.Module) else ()
        self.device = next((weight.device for weight in weights), model.device)
        self.noise_shape = (sampler.z_dim,) if isinstance(sampler.z_dim, int) else tuple(sampler.z_dim or ())
        self.pass_size = model.options.batch_size or 64

    def __call__(self, z: Tensor, conditions: Tensor) -> np.ndarray:
        images = self._call(z, conditions)
        if images.dtype != torch.uint8 and self.range:
            low, high = self.range
            images = to_uint8((images.float() - (low + high) / 2) / ((high - low) / 2))
        return images.cpu().numpy()

    def try_out(self, seed: int) -> Provenance:
        classes = self.sampler.classes or ()
        names = tuple(map(str, range(classes) if isinstance(classes, int) else classes))
        first = self._call(noise(seed, range(2), self.noise_shape), torch.zeros(2, dtype=torch.int64))
        found = Provenance(shape=first.shape[1:3], grey=bool((first == first[..., :1]).all()))
        found.condition = Condition(kind="class", names=names) if names else Condition()
        if self.range and first.is_floating_point():
            found.notes = tuple(range_doubts(self.name, first.float().cpu().numpy(), self.range))
        return found

    @torch.no_grad()
    def _call(self, z: Tensor, labels: Tensor) -> Tensor:
        first = fitting_noise(self.generator, z).to(self.device) if self.noise_shape else len(z)
        images = self.sampler.function(first, *[labels.to(self.device)] * self.takes_labels)
        images = channels_last(torch.as_tensor(images), self.name)
        if len(images) != len(z):
            raise UserError(f"{self.name} gave {len(images)} images where {len(z)} were asked for.")
        if images.dtype != torch.uint8 and not self.range:
            raise UserError(f"{self.name} gives {images.dtype}. Say what black and white are: intensity_range=(-1, 1).")
        if not images.isfinite().all():
            raise UserError(f"{self.name} gives values that are not finite.")
        return images


class Samples(ImageSet):
    """The very images that `distgan sample` saves for this seed and these class counts."""

    render: Renderer | SamplerRenderer

    def __init__(self, model: "Input", preprocessing: Preprocessing, count: int) -> None:
        self.name, self.preprocessing, self.options, self.count = model.name, preprocessing, model.options, count
        if model.snapshot:
            spec, prior = model.snapshot.spec, model.snapshot.prior
            self.render = Renderer(model.snapshot.generator, spec.size, self.options.precision)
            known = spec.model_dump(include={"intensity_range", "bands", "condition"})
            made = Provenance(shape=(spec.size, spec.size), grey=spec.channels == 1, **known)
        else:
            assert model.sampler
            self.render = SamplerRenderer(model, model.sampler)
            made = self.render.try_out(self.options.seed)
            prior = ConditionPrior.uniform(len(made.condition.names))
        made.source, made.count, made.grey = self.name, count, made.grey or preprocessing.channels == 1
        made.shape = (preprocessing.size, preprocessing.size) if preprocessing.size else made.shape
        self.provenance, self.subsets = made, kind_of(made.condition).subsets(prior)
        self._plan(self.subsets)

    def follow(self, matching: ClassMatching, conditions: Tensor | None) -> None:
        """Take the reference's class frequencies, or its rows of labels or vectors.

        A doubt on which class is which does not matter where all are equally frequent.
        """
        ours, theirs, doubt = matching.ours, matching.theirs, matching.doubt
        if not ours.conditional or self.options.model_frequencies:
            return
        matches = matching.matches if type(theirs) is type(ours) else {}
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
            if matching.by_position and not doubt:
                self._note(BY_POSITION)
            if len(weights) < (total := len(ours.names)):
                self._note(f"The reference has {len(weights)} of the model's {total} classes; only those count.")
        else:
            self._plan([Subset("", conditions[:, sorted(matches, key=matches.__getitem__)].float().numpy())])

    def batches(self, size: int, runtime: Runtime) -> Iterator[Batch]:
        step = self.render.pass_size
        for start in range(runtime.rank * step, len(self), runtime.world_size * step):
            images = self._images(torch.arange(start, min(start + step, len(self))))
            yield from (Batch(start + at, [images[at : at + size]]) for at in range(0, len(images), size))

    def pictures(self, rows: Collection[int]) -> dict[int, np.ndarray]:
        return dict(zip(rows, self._images(torch.tensor(list(rows))), strict=True))

    def names(self, rows: Collection[int]) -> dict[int, str]:
        plan = self.plan
        return {row: f"{plan.subsets[int(plan.members[row])].name or 'sample'}/{plan.numbers[row]}" for row in rows}

    def _images(self, rows: Tensor) -> np.ndarray:
        images = self.render(self.plan[rows].noise(self.render.noise_shape), self.conditions[rows])
        fits = self.preprocessing(images[0]).shape == images[0].shape
        return images if fits else np.stack([self.preprocessing(image) for image in images])

    def _plan(self, subsets: list[Subset]) -> None:
        threshold = threshold_for(self.render.generator, self.options.truncation)
        self.plan = make_plan(
            subsets, self.count, self.options.seed, threshold, getattr(self.render.generator, "noise_dim", 0)
        )
        self.conditions = self.plan.conditions()

    def _note(self, text: str) -> None:
        self.provenance.notes += (text,)


def _is_balanced(conditions: Tensor, classes: int) -> bool:
    return conditions.ndim == 1 and len(conditions.bincount(minlength=classes).unique()) == 1


class Enlargements(ImageSet):
    """A super-resolution model's images from the shrunk originals, each with its distance from its original."""

    def __init__(self, model: "Input", real: "Input", preprocessing: Preprocessing, count: int | None) -> None:
        assert model.snapshot
        if not real.source:
            raise UserError(f"'{model.name}' enlarges images, so REAL must be images, not statistics or a model.")
        if (size := preprocessing.size or model.snapshot.spec.size) % FACTOR or size < 16:
            raise UserError(f"Super-resolution needs a --size from 16 that {FACTOR} divides.")
        self.name, self.options = model.name, model.options
        self.generator, self.device = model.snapshot.generator, next(model.snapshot.generator.parameters()).device
        self.preprocessing = replace(preprocessing, size=size, channels=model.snapshot.spec.channels)
        self.originals = real.stored_images(self.preprocessing, count or min(DEFAULT_COUNT, real.rows))
        self.metrics = {name: function_of(metric) for name, metric in METRICS.items() if metric.reads == "pixels"}
        self.conditions = torch.zeros(len(self.originals), dtype=torch.int64)
        own = {"source": self.name, "condition": Condition(), "notes": ()}
        self.provenance = self.originals.provenance.model_copy(update=own)

    def batches(self, size: int, runtime: Runtime) -> Iterator[Batch]:
        for batch in self.originals.batches(min(size, 32), runtime):
            images, sums = self._enlarge(np.concatenate(batch.groups), range(batch.start, batch.start + len(batch)))
            yield Batch(batch.start, [images], paired_sums=sums)

    def pictures(self, rows: Collection[int]) -> dict[int, np.ndarray]:
        originals = self.originals.pictures(rows)
        return dict(zip(originals, self._enlarge(np.stack(list(originals.values())), originals)[0], strict=True))

    def names(self, rows: Collection[int]) -> dict[int, str]:
        return self.originals.names(rows)

    @torch.no_grad()
    def _enlarge(self, pixels: np.ndarray, rows: Collection[int]) -> tuple[np.ndarray, dict[str, float]]:
        originals = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2)
        small = shrink(originals / 127.5 - 1)
        z = truncate(noise(self.options.seed, rows, self.generator.noise_shape(small)), self.options.truncation)
        # `antialias` selects Pillow's and MATLAB's cubic kernel, which is the papers' baseline.
        bicubic = F.interpolate(small, scale_factor=FACTOR, mode="bicubic", antialias=True)
        with plain_float32(self.device):
            if not (images := self.generator(z.to(self.device), small)).isfinite().all():
                raise UserError(f"The output of '{self.name}' is not finite. Name an earlier snapshot.")
            sums = {
                name + suffix: float(metric(to_uint8(enlarged), originals).cpu().double().sum())
                for name, metric in self.metrics.items()
                for suffix, enlarged in (("", images), ("_bicubic", bicubic))
            }
        return to_uint8(images).permute(0, 2, 3, 1).cpu().numpy(), sums
