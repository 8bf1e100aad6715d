"""Sequences in which one thing changes: z, the condition or the truncation."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distgan.conditions.base import Kind, Subset
from distgan.conditions.parsing import find_index, parse_number
from distgan.core.errors import UserError
from distgan.core.files import atomic
from distgan.data.loading.prior import ConditionPrior
from distgan.sampling.generation import Renderer, truncate
from distgan.sampling.grids import draw_sheet, rows_of, save_picture
from distgan.sampling.plans import Plan

_STOP_STRIDE = 2**24  # between the image numbers of a walk's stops; beyond any count
_WALK_STOPS = 4
_FRAME_MILLISECONDS = 60


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A path of some legs. `at(leg, share)` gives a heading, and z and conditions for each image of the plan."""

    plan: Plan
    legs: int
    at: Callable[[int, float], tuple[str, Tensor, Tensor]]
    closed: bool = False

    def length(self, frames: int) -> int:
        return self.legs * (frames - 1) + (not self.closed)

    def points(self, frames: int) -> Iterator[tuple[str, Tensor, Tensor]]:
        for index in range(self.length(frames)):
            leg = min(index // (frames - 1), self.legs - 1)
            yield self.at(leg, index / (frames - 1) - leg)


def walk(plan: Plan, shape: Sequence[int], loop: bool) -> Sweep:
    """From each image to other noise, along arcs: every point is as normal as the ends, unlike a straight line's."""
    count = _WALK_STOPS if loop else 2
    stops = [
        dataclasses.replace(plan, numbers=plan.numbers + stop * _STOP_STRIDE, truncation=None).noise(shape)
        for stop in range(count)
    ]
    conditions = plan.conditions()

    def at(leg: int, share: float) -> tuple[str, Tensor, Tensor]:
        z = math.cos(share * math.pi / 2) * stops[leg] + math.sin(share * math.pi / 2) * stops[(leg + 1) % count]
        return "", truncate(z, plan.truncation), conditions

    return Sweep(plan, count if loop else 1, at, closed=loop)


def morph(plan: Plan, shape: Sequence[int], kind: Kind, stops: Sequence[Subset], loop: bool) -> Sweep:
    """Hold z and go from condition to condition. For classes that mixes their BN gains and biases in every layer."""
    z = plan.noise(shape)
    ends = [kind.mixable(dataclasses.replace(plan, subsets=[stop]).conditions()) for stop in stops]

    def at(leg: int, share: float) -> tuple[str, Tensor, Tensor]:
        following = (leg + 1) % len(stops)
        nearer = stops[following if share > 0.5 else leg].caption
        heading = nearer if loop or share in (0, 1) else f"{share:.0%}"
        return heading, z, torch.lerp(ends[leg], ends[following], share)

    return Sweep(plan, len(stops) - (not loop), at, closed=loop)


def vary(plan: Plan, shape: Sequence[int], kind: Kind, prior: ConditionPrior, request: str) -> Sweep:
    """`truncation` or one component of the condition, as `NAME` or `NAME=FROM:TO`."""
    names = kind.names if kind.has_rows else ()
    name, _, span = (request, "", "") if request in names or "=" not in request else request.rpartition("=")
    z, conditions = plan.noise(shape), plan.conditions()

    if name == "truncation" and name not in names:
        first, last = _parse_span(span or "2:0")
        if min(first, last) < 0 or plan.truncation is not None:
            raise UserError("A sweep of the truncation takes thresholds of 0 or more, and no --truncation beside it.")

        def truncated(leg: int, share: float) -> tuple[str, Tensor, Tensor]:
            threshold = first + share * (last - first)
            return f"±{threshold:.3g}", truncate(z, threshold), conditions

        return Sweep(plan, 1, truncated)

    if not names or prior.rows is None:
        raise UserError(f"This model has no value '{name}' to sweep. Use --sweep truncation, --walk or --morph.")
    column = find_index(name, names)
    seen = prior.rows[:, column]
    first, last = _parse_span(span) if span else (seen.min().item(), seen.max().item())

    def varied(leg: int, share: float) -> tuple[str, Tensor, Tensor]:
        value = first + share * (last - first)
        return f"{value:.4g}", z, conditions.index_fill(1, torch.tensor(column), value)

    return Sweep(plan, 1, varied)


def save_strip(render: Renderer, sweep: Sweep, frames: int, path: Path) -> None:
    """A row for each image, a column for each point."""
    headings, images = _render(render, sweep, frames)
    captions = [sweep.plan.subsets[member].caption for member in sweep.plan.members.tolist()]
    rows = [(captions[index], images[:, index]) for index in sweep.plan.members.argsort(stable=True).tolist()]
    save_picture(draw_sheet(rows, headings), path)


def save_animation(render: Renderer, sweep: Sweep, frames: int, path: Path) -> None:
    """A grid for each point. An open path is played there and back."""
    headings, images = _render(render, sweep, frames)
    sheets = [
        draw_sheet(rows_of(sweep.plan, frame), [heading]) for heading, frame in zip(headings, images, strict=True)
    ]
    rest = sheets[1:] if sweep.closed else sheets[1:] + sheets[-2:0:-1]
    with atomic(path) as partial:
        sheets[0].save(partial, save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0, quality=90)


def _render(render: Renderer, sweep: Sweep, frames: int) -> tuple[Sequence[str], np.ndarray]:
    headings, z, conditions = zip(*sweep.points(frames), strict=True)
    images = render(torch.cat(z), torch.cat(conditions))
    return headings, images.reshape(len(headings), -1, *images.shape[1:])


def _parse_span(span: str) -> tuple[float, float]:
    if span.count(":") != 1:
        raise UserError(f"'{span}' is not a range. Write FROM:TO, such as 0.5:2.")
    first, last = map(parse_number, span.split(":"))
    return first, last
