"""What `distgan sample` was asked for, checked and carried out."""

import dataclasses
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from distgan.conditions import kind_of
from distgan.conditions.base import Subset
from distgan.core.errors import UserError
from distgan.core.files import check_output_file, check_writable, nearest_existing
from distgan.runtime.ranks import Runtime
from distgan.sampling import grids, sweeps, writers
from distgan.sampling.generation import Renderer, sampling_precision, threshold_for
from distgan.sampling.plans import Plan, make_plan
from distgan.snapshots.snapshot import Snapshot, load_snapshot

PICTURES = (".png", ".jpg", ".jpeg")
ANIMATIONS = (".gif", ".webp")
OTHER_FILES = (".npy", ".zip", ".tar", ".pt", ".pth", ".mp4", ".pdf", ".svg", ".bmp", ".tif", ".tiff", ".h5", ".json")
MOST_IMAGES = 10_000_000
MOST_PICTURE_PIXELS = 2**27
DEFAULT_COUNT = 1000


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    model: str
    out: Path
    classes: Sequence[str] = ()
    values: Sequence[str] = ()
    count: int | None = None
    seed: int = 0
    truncation: float | None = None
    walk: bool = False
    morph: bool = False
    sweep: str | None = None
    frames: int | None = None
    batch_size: int | None = None
    precision: str = "auto"
    compile: bool = False

    @property
    def suffix(self) -> str:
        return self.out.suffix.lower()

    @property
    def moves(self) -> int:
        return self.walk + self.morph + (self.sweep is not None)


def write_samples(request: SampleRequest, runtime: Runtime) -> int:
    """Collective. Returns the number of images made."""
    runtime.on_main(lambda: _check(request))
    snapshot = runtime.together(lambda: load_snapshot(request.model, runtime.device, truncation=request.truncation))
    request = dataclasses.replace(request, truncation=threshold_for(snapshot.generator, request.truncation))
    if len(set(runtime.gather(snapshot.step))) > 1:
        raise UserError(f"'{request.model}' got a new snapshot while the ranks were opening it. Run the command again.")
    subsets = kind_of(snapshot.spec.condition).select(snapshot.prior, request.classes, request.values)
    if request.count and request.count < len(subsets) and not request.morph:
        raise UserError(
            f"--count is the total, and {request.count} cannot cover the {len(subsets)} asked for. Raise it."
        )
    precision = sampling_precision(request.precision, runtime.device)
    render = Renderer(snapshot.generator, snapshot.spec.size, precision, request.compile)
    torch.manual_seed(hash((request.seed, runtime.rank)))  # for a user's generator that draws noise of its own
    if request.moves:
        return runtime.on_main(lambda: _write_sweep(request, snapshot, subsets, render))
    if request.suffix in PICTURES:
        return runtime.on_main(lambda: _write_grid(request, snapshot, subsets, render))
    return _write_set(request, snapshot, subsets, render, runtime)


def _check(request: SampleRequest) -> None:
    if request.moves > 1:
        raise UserError("--walk, --morph and --sweep exclude each other. Choose one.")
    if request.moves and request.suffix not in PICTURES + ANIMATIONS:
        raise UserError("A walk, morph or sweep is a strip or an animation. End --out in .png, .gif or .webp.")
    if not request.moves and (request.suffix in ANIMATIONS or request.frames):
        raise UserError("An animation and --frames need something to move. Add --walk, --morph or --sweep.")
    if request.truncation is not None and (request.sweep or "").partition("=")[0] == "truncation":
        raise UserError("A sweep of the truncation takes no --truncation beside it. Leave that out.")
    if request.truncation is not None and not request.truncation >= 0:
        raise UserError("--truncation is a threshold for z. Give 0 or more; 0.5 to 2 is usual.")
    if (request.count or 0) > MOST_IMAGES:
        raise UserError(f"One command makes at most {MOST_IMAGES:,} images. Run several, with other seeds.")
    if request.suffix in OTHER_FILES:
        raise UserError(f"Cannot write '{request.suffix}' files. End --out in .png, .gif or .npz, or name a folder.")
    if request.suffix in (*PICTURES, *ANIMATIONS, ".npz"):
        check_output_file(request.out, "--out")
    else:
        writers.check_folder_is_free(request.out)
        check_writable(request.out, "--out")
    if request.suffix == ".npz":
        writers.check_npz_is_replaceable(request.out)


def _write_grid(request: SampleRequest, snapshot: Snapshot, subsets: list[Subset], render: Renderer) -> int:
    _check_picture(request.count or 1, snapshot.spec.size)
    plan = grids.grid_plan(snapshot.spec, snapshot.prior, request.seed, subsets, request.count)
    _check_picture(len(plan), snapshot.spec.size)
    images = dataclasses.replace(plan, truncation=request.truncation).images(render)
    grids.save_picture(grids.draw_sheet(grids.rows_of(plan, images)), request.out)
    return len(plan)


def _write_sweep(request: SampleRequest, snapshot: Snapshot, subsets: list[Subset], render: Renderer) -> int:
    spec, prior, kind = snapshot.spec, snapshot.prior, kind_of(snapshot.spec.condition)
    animated = request.suffix in ANIMATIONS
    frames = request.frames or (24 if animated else 9)
    _check_picture((request.count or 1) * frames, spec.size)

    def plan_for(rows: Sequence[Subset]) -> Plan:
        usual = len(rows) * (4 if animated else 1) if len(rows) > 1 else 9 if animated else 6
        return make_plan(rows, request.count or usual, request.seed, request.truncation, render.generator.noise_dim)

    if request.morph:
        stops = subsets or kind.overview(prior, 10 if animated else 2)
        if len(stops) < 2:
            raise UserError("--morph needs a conditional model and two or more --classes or --values to go between.")
        held = dataclasses.replace(stops[0], name="", prefix="")
        sweep = sweeps.morph(plan_for([held]), render.noise_shape, kind, stops, animated)
        try:
            render(*sweep.at(0, 0.5)[1:])
        except (RuntimeError, IndexError, TypeError, ValueError) as error:  # from a user's module
            raise UserError(
                f"--morph mixes labels as rows of floats, which this generator does not take ({error}). Use --walk, "
                "or look its labels up with distgan.nn.Embedding."
            ) from None
    else:
        usual = kind.overview(prior, 10) if kind.has_classes else kind.subsets(prior)
        plan = plan_for(subsets or usual)
        if request.sweep is None:
            sweep = sweeps.walk(plan, render.noise_shape, animated)
        else:
            sweep = sweeps.vary(plan, render.noise_shape, snapshot, request.sweep)
    count = len(sweep.plan) * sweep.length(frames)
    _check_picture(count, spec.size)
    sweeps.save_sweep(render, sweep, frames, request.out, animated)
    return count


def _write_set(
    request: SampleRequest, snapshot: Snapshot, subsets: list[Subset], render: Renderer, runtime: Runtime
) -> int:
    kind = kind_of(snapshot.spec.condition)
    count = request.count or max(DEFAULT_COUNT, len(subsets))
    subsets = subsets or kind.subsets(snapshot.prior)
    plan = make_plan(subsets, count, request.seed, request.truncation, render.generator.noise_dim)
    passes = math.ceil(request.batch_size / render.pass_size) if request.batch_size else 8
    batch_size = render.pass_size * min(passes, math.ceil(count / render.pass_size / runtime.world_size))
    if request.suffix == ".npz":
        runtime.on_main(lambda: _check_space(request.out, count * snapshot.spec.size**2 * snapshot.spec.channels))
        class_names = kind.names if kind.has_classes else ()
        writers.save_npz(render, plan, class_names, request.out, runtime, batch_size)
    else:
        writers.save_folder(render, plan, request.out, runtime, batch_size)
    return count


def _check_space(out: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(nearest_existing(out)).free):
        raise UserError(f"'{out}' needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. Write elsewhere.")


def _check_picture(count: int, size: int) -> None:
    if count > (most := MOST_PICTURE_PIXELS // max(size, 64) ** 2):
        raise UserError(
            f"A picture holds at most {most:,} images of this size, not {count:,}. Lower --count or --frames, or "
            "write to a folder or an .npz."
        )
