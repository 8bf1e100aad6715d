"""Many samples to a folder or an .npz: on all ranks, in bounded memory, whole or absent."""

import collections
import functools
import itertools
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch
from tqdm import tqdm

from distgan.core.errors import UserError
from distgan.core.files import PARTIAL_PREFIX, atomic, hidden_beside, locked, naming, remove_partials
from distgan.data.images import png
from distgan.runtime.ranks import Runtime
from distgan.sampling.generation import Renderer
from distgan.sampling.plans import Plan

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]|[. ]$')
_LONGEST_NAME = 200  # bytes
_NPZ_MARK = b"distgan samples, version 1"
_GATHERED = "samples"
_LITTER = (".DS_Store", "Thumbs.db")


def folder_names(names: Sequence[str]) -> list[str]:
    """One visible folder for each name, distinct from the others. Ordinary names stay as they are."""
    safe = [_UNSAFE.sub(lambda match: quote(match[0], safe="").replace(".", "%2E"), name) for name in names]
    safe = [name.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore") for name in safe]
    while (counts := collections.Counter(safe)) and (len(counts) < len(safe) or "" in counts):
        safe = [name if name and counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(safe)]
    return safe


def check_folder_is_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"'{folder}' is a file. Name a new folder.")
    held = (path for path in folder.glob("*") if not path.name.startswith(PARTIAL_PREFIX) and path.name not in _LITTER)
    if first := next(held, None):
        raise UserError(
            f"'{folder}' is not empty (it holds '{first.name}'), and old files would be scored with the new samples. "
            "Name a new folder, or delete this one."
        )


def save_folder(render: Renderer, plan: Plan, folder: Path, runtime: Runtime, batch_size: int) -> None:
    """CLASS/INDEX.png. The files gather in a hidden folder and move into view once all are there."""
    names = [""] if [subset.name for subset in plan.subsets] == [""] else folder_names([g.name for g in plan.subsets])

    def prepare() -> None:
        lock = folder / f"{PARTIAL_PREFIX}lock"
        held.enter_context(locked(lock, f"Another `distgan sample` is writing '{folder}'. Name another folder."))
        held.callback(lock.unlink, missing_ok=True)
        check_folder_is_free(folder)
        remove_partials(folder, _GATHERED)
        held.callback(shutil.rmtree, hidden, ignore_errors=True)
        hidden.mkdir()
        for name in {names[member] for member in plan.members.unique().tolist()} - {""}:
            (hidden / name).mkdir()  # fails, as it must, where the file system takes "Cat" for "cat"

    def write(member: int, number: int, pixels: np.ndarray) -> None:
        (hidden / names[member] / f"{number:06d}.png").write_bytes(png.encode(pixels))

    def write_share() -> None:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            writing: Iterable[None] = ()
            for part in _shares(plan, runtime, batch_size):
                images = part.images(render)
                list(writing)  # the batch before, which was written meanwhile
                writing = pool.map(write, part.members.tolist(), part.numbers.tolist(), images)
            list(writing)

    def reveal() -> None:
        check_folder_is_free(folder)
        for path in list(hidden.iterdir()):
            path.rename(folder / path.name)

    hidden = runtime.on_main(lambda: hidden_beside(folder / _GATHERED))
    with ExitStack() as held, naming(folder):
        runtime.on_main(prepare)
        runtime.on_each(write_share)
        runtime.on_main(reveal)


def check_npz_is_replaceable(path: Path) -> None:
    """A data set often has the same arrays as a set of samples, so ours carry a mark."""
    if not path.exists() or not path.stat().st_size:
        return
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if archive.comment == _NPZ_MARK:
            return
    raise UserError(f"--out would overwrite '{path}', which holds no samples of distgan's. Name a new file.")


def save_npz(
    render: Renderer, plan: Plan, class_names: Sequence[str], path: Path, runtime: Runtime, batch_size: int
) -> None:
    """`arr_0` is uint8 NHWC and `arr_1` holds the conditions, as guided-diffusion's evaluator reads them."""
    shares = _shares(plan, runtime, batch_size)
    batches = (piece for part in shares for piece in runtime.on_each(functools.partial(part.images, render)))
    if not runtime.is_main:
        collections.deque(batches, maxlen=0)  # the other ranks only make their shares
        return
    conditions = (plan[start : start + batch_size].conditions().numpy() for start in range(0, len(plan), batch_size))
    with atomic(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        _write_array(archive, "arr_0", len(plan), batches)
        _write_array(archive, "arr_1", len(plan), conditions)
        if class_names:
            _write_array(archive, "class_names", len(class_names), iter([np.array(class_names)]))
        archive.comment = _NPZ_MARK


def _write_array(archive: zipfile.ZipFile, name: str, length: int, pieces: Iterator[np.ndarray]) -> None:
    first = next(pieces)
    header = np.lib.format.header_data_from_array_1_0(first) | {"shape": (length, *first.shape[1:])}
    # A ZipInfo has a fixed date, so the same samples give the same file.
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for piece in itertools.chain([first], pieces):
            member.write(piece.tobytes())


def _shares(plan: Plan, runtime: Runtime, batch_size: int) -> Iterator[Plan]:
    """This rank's batches. All ranks get equally many, so the last can be empty."""
    stride = batch_size * runtime.world_size
    with tqdm(total=len(plan), unit="image", disable=None if runtime.is_main else True) as progress:
        for start in range(0, len(plan), stride):
            own = start + runtime.rank * batch_size
            yield plan[own : own + batch_size]
            progress.update(min(stride, len(plan) - start))
