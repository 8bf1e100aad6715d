"""Sets of images that a model or a function makes on demand."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgan.conditions import kind_of
from distgan.conditions.base import Subset
from distgan.conditions.image import FACTOR, shrink
from distgan.config.data import Condition
from distgan.core.errors import UserError
from distgan.evaluation.inputs.fitting import Framing
from distgan.evaluation.inputs.image_sets import Batch, ImageSet, StoredImages, range_doubts
from distgan.evaluation.inputs.sampler import Sampler
from distgan.evaluation.metrics.classes import BY_POSITION, match_names
from distgan.evaluation.metrics.reconstruction import ms_ssim, psnr
from distgan.evaluation.options import DEFAULT_COUNT, Options
from distgan.evaluation.statistics.summary import Provenance
from distgan.evaluation.tables import listed
from distgan.runtime.precision import plain_float32
from distgan.runtime.ranks import Runtime
from distgan.sampling.generation import Renderer, noise, to_uint8, truncate
from distgan.sampling.plans import make_plan
from distgan.snapshots.snapshot import Snapshot


@dataclass(frozen=True)
class Maker:
    """What `Samples` needs of a model or a function."""

    render: Callable[[Tensor, Tensor], np.ndarray]
    noise_shape: Sequence[int]
    pass_size: int
    groups: list[Subset]
    provenance: Provenance


def model_maker(name: str, snapshot: Snapshot, options: Options) -> Maker:
    spec = snapshot.spec
    renderer = Renderer(snapshot.generator, spec.size, options.precision)
    provenance = Provenance(
        source=name,
        shape=(spec.size, spec.size),
        grey=spec.channels == 1,
        **spec.model_dump(include={"intensity_range", "bands", "condition"}),
    )
    subsets = kind_of(spec.condition).subsets(snapshot.prior)
    return Maker(renderer, renderer.noise_shape, renderer.pass_size, subsets, provenance)


def function_maker(name: str, sampler: Sampler, options: Options, device: torch.device) -> Maker:
    classes = sampler.classes or ()
    names = tuple(map(str, range(classes) if isinstance(classes, int) else classes))
    shape = (sampler.z_dim,) if isinstance(sampler.z_dim, int) else tuple(sampler.z_dim or ())
    value_range = sampler.intensity_range or options.intensity_range
    if isinstance(sampler.function, torch.nn.Module):
        device = next((parameter.device for parameter in sampler.function.parameters()), device)

    @torch.no_grad()
    def call(z: Tensor, labels: Tensor) -> Tensor:
        arguments = [z.to(device) if shape else len(z), *([labels.to(device)] if names else [])]
        images = channels_last(torch.as_tensor(sampler.function(*arguments)), name)
        if len(images) != len(z):
            raise UserError(f"{name} gave {len(images)} images where {len(z)} were asked for.")
        return images

    def render(z: Tensor, labels: Tensor) -> np.ndarray:
        return _quantised(call(z, labels), value_range, name).cpu().numpy()

    first = call(noise(options.seed, range(2), shape), torch.zeros(2, dtype=torch.int64))
    _quantised(first, value_range, name)
    floats = value_range and first.is_floating_point()
    provenance = Provenance(
        source=name,
        shape=(first.shape[1], first.shape[2]),
        grey=bool((first == first[..., :1]).all()),
        condition=Condition(kind="class", names=names) if names else Condition(),
        notes=tuple(range_doubts(name, first.float().cpu().numpy(), value_range)) if floats and value_range else (),
    )
    groups = [Subset(label, np.array([index]), index) for index, label in enumerate(names or ("",))]
    return Maker(render, shape, options.batch_size or 64, groups, provenance)


def channels_last(images: Any, name: str) -> Any:
    """NHWC, from a tensor or an array that is NCHW, NHWC or NHW."""
    if images.ndim == 3 and images.shape[0] not in (1, 3) and images.shape[2] not in (1, 3):
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images.swapaxes(1, 2).swapaxes(2, 3)
    raise UserError(f"{name} has the shape {tuple(images.shape)}. Give NCHW or NHWC, with one or three channels.")


def _quantised(images: Tensor, value_range: tuple[float, float] | None, name: str) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    if value_range is None:
        raise UserError(f"{name} gives {images.dtype}. Declare black and white, such as intensity_range=(-1, 1).")
    if not images.isfinite().all():
        raise UserError(f"{name} gives values that are not finite.")
    low, high = value_range
    return to_uint8((images.float() - (low + high) / 2) / ((high - low) / 2))


class Samples(ImageSet):
    """The very images that `distgan sample` saves for this seed and these class counts."""

    def __init__(self, name: str, maker: Maker, framing: Framing, count: int | None, options: Options) -> None:
        self.name, self.maker, self.framing, self.options = name, maker, framing, options
        self.provenance = maker.provenance.model_copy(update={"count": count or DEFAULT_COUNT})
        if framing.size:
            self.provenance = self.provenance.model_copy(update={"shape": (framing.size, framing.size)})
        if framing.channels == 1:
            self.provenance = self.provenance.model_copy(update={"grey": True})
        self._plan(maker.groups)

    def follow(self, reference: Provenance, conditions: Tensor | None, doubt: str | None) -> None:
        """Take the reference's class frequencies, or its rows of labels or vectors.

        A `doubt` on which class is which does not matter where all are equally frequent.
        """
        ours, theirs = self.provenance.condition, reference.condition
        if ours.kind == "none" or self.options.model_frequencies:
            return
        matches, by_position = match_names(theirs.names, ours.names) if theirs.kind == ours.kind else ({}, False)
        if doubt and matches and conditions is not None and not _is_balanced(conditions, len(theirs.names)):
            raise UserError(f"{doubt} Scores of the whole set need no matching with --model-frequencies.")
        if conditions is None or not matches or (ours.kind != "class" and len(matches) < len(ours.names)):
            self._note("The reference has none of the model's labels, so the samples follow its training data's.")
        elif ours.kind == "class":
            counts = conditions.bincount(minlength=len(theirs.names)).tolist()
            if unknown := [name for index, name in enumerate(theirs.names) if counts[index] and index not in matches]:
                raise UserError(
                    f"The reference has classes that the model lacks: {listed(unknown)}. Score against the model's "
                    "classes only, or add --model-frequencies to compare the two as they are."
                )
            weights = {ours_index: counts[index] for index, ours_index in matches.items() if counts[index]}
            self._plan([replace(self.maker.groups[index], weight=weights[index]) for index in sorted(weights)])
            if by_position and not doubt:
                self._note(BY_POSITION)
            if len(weights) < len(ours.names):
                self._note(
                    f"The reference has {len(weights)} of the model's {len(ours.names)} classes; only those count."
                )
        else:
            self._plan([Subset("", conditions[:, sorted(matches, key=matches.__getitem__)].float().numpy())])

    def batches(self, size: int, runtime: Runtime) -> Iterator[Batch]:
        step = self.maker.pass_size
        for start in range(runtime.rank * step, len(self), runtime.world_size * step):
            images = self._render(torch.arange(start, min(start + step, len(self))))
            yield from (Batch(start + at, [images[at : at + size]]) for at in range(0, len(images), size))

    def pictures(self, rows: Collection[int]) -> dict[int, np.ndarray]:
        return dict(zip(rows, self._render(torch.tensor(list(rows))), strict=True))

    def names(self, rows: Collection[int]) -> dict[int, str]:
        plan = self.plan
        return {row: f"{plan.subsets[int(plan.members[row])].name or 'sample'}/{plan.numbers[row]}" for row in rows}

    def _render(self, rows: Tensor) -> np.ndarray:
        images = self.maker.render(self.plan[rows].noise(self.maker.noise_shape), self.conditions[rows])
        size = self.framing.size
        if (not size or images.shape[1:3] == (size, size)) and (self.framing.channels != 1 or images.shape[3] == 1):
            return images
        return np.stack([self.framing(image) for image in images])

    def _plan(self, groups: list[Subset]) -> None:
        self.plan = make_plan(groups, self.provenance.count or 0, self.options.seed, self.options.truncation)
        self.conditions = self.plan.conditions()

    def _note(self, text: str) -> None:
        self.provenance = self.provenance.model_copy(update={"notes": (*self.provenance.notes, text)})


def _is_balanced(conditions: Tensor, classes: int) -> bool:
    return conditions.ndim == 1 and len(conditions.bincount(minlength=classes).unique()) == 1


class Enlargements(ImageSet):
    """A super-resolution model's images from the shrunk originals, each with its distance from its original."""

    def __init__(self, name: str, snapshot: Snapshot, originals: StoredImages, options: Options) -> None:
        size = originals.framing.size or 0
        if size % FACTOR or size < 16:
            raise UserError(f"Super-resolution needs a --size from 16 that {FACTOR} divides.")
        self.name, self.originals, self.options = name, originals, options
        self.generator, self.device = snapshot.generator, next(snapshot.generator.parameters()).device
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
                    f"{metric.__name__}{suffix}": metric(enlarged, originals)
                    for metric in (psnr, ms_ssim)
                    for suffix, enlarged in (("", images), ("_bicubic", bicubic))
                }
            yield Batch(batch.start, [images.permute(0, 2, 3, 1).cpu().numpy()], scores)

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
