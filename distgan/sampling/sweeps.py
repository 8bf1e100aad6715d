"""Sequences in which one thing changes: z, the condition or the truncation."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distgan.conditions import kind_of
from distgan.conditions.base import Kind, Subset
from distgan.conditions.parsing import find_index, parse_number
from distgan.core.errors import UserError
from distgan.sampling.generation import Renderer
from distgan.sampling.grids import draw_sheet, rows_of, save_picture
from distgan.sampling.plans import Plan
from distgan.snapshots.snapshot import Snapshot
from distgan.snapshots.truncation import pick_statistics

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
    changes_generator: bool = False
    """`at` does, so each point is rendered before the next is asked for."""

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
        return "", plan.truncated(z, plan.truncation), conditions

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


def vary(plan: Plan, shape: Sequence[int], snapshot: Snapshot, request: str) -> Sweep:
    """`truncation` or one component of the condition, as `NAME` or `NAME=FROM:TO`."""
    kind, prior, tables = kind_of(snapshot.spec.condition), snapshot.prior, snapshot.truncations
    names = kind.names if kind.has_rows else ()
    name, _, span = (request, "", "") if request in names or "=" not in request else request.rpartition("=")
    z, conditions = plan.noise(shape), plan.conditions()
    if name == "truncation" and name not in names:
        column, (first, last) = None, _parse_span(span or ("1:0" if tables else "2:0"))
        if min(first, last) < 0:
            raise UserError("A sweep of the truncation takes thresholds of 0 or more.")
    elif names and prior.rows is not None:
        column = find_index(name, names)
        first, last = _parse_span(span) if span else map(float, prior.rows[:, column].aminmax())
    else:
        raise UserError(f"This model has no value '{name}' to sweep. Use --sweep truncation, --walk or --morph.")

    def at(leg: int, share: float) -> tuple[str, Tensor, Tensor]:
        value = first + share * (last - first)
        if column is None and tables:
            pick_statistics(snapshot.generator, tables, value)
            return f"{value:.3g}", z, conditions
        if column is None:
            return f"±{value:.3g}", plan.truncated(z, value), conditions
        return f"{value:.4g}", z, conditions.index_fill(1, torch.tensor(column), value)

    return Sweep(plan, 1, at, changes_generator=column is None and bool(tables))


def save_sweep(render: Renderer, sweep: Sweep, frames: int, path: Path, animated: bool) -> None:
    """A strip has a row for each image and a column for each point. An animation has a grid for each point."""
    plan, (headings, z, conditions) = sweep.plan, zip(*sweep.points(frames), strict=True)
    if sweep.changes_generator:
        images = np.concatenate([render(*inputs) for _, *inputs in sweep.points(frames)])
    else:
        images = render(torch.cat(z), torch.cat(conditions))
    images = images.reshape(len(headings), -1, *images.shape[1:])
    if animated:
        first, *rest = (draw_sheet(rows_of(plan, grid), [text]) for text, grid in zip(headings, images, strict=True))
        rest += [] if sweep.closed else rest[-2::-1]  # an open path is played there and back
        save_picture(first, path, save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0, quality=90)
    else:
        order = sorted(enumerate(plan.members.tolist()), key=lambda pair: pair[1])
        save_picture(draw_sheet([(plan.subsets[member].caption, images[:, n]) for n, member in order], headings), path)


def _parse_span(span: str) -> tuple[float, float]:
    if span.count(":") != 1:
        raise UserError(f"'{span}' is not a range. Write FROM:TO, such as 0.5:2.")
    first, last = map(parse_number, span.split(":"))
    return first, last
