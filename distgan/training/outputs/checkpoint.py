"""A checkpoint on disk: tensors, a description, and the checksums of both."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from distgan.core.errors import UserError
from distgan.core.files import atomic, sha256_of
from distgan.runs.folder import RunFolder, read_object
from distgan.runs.ledger import Ledger
from distgan.snapshots.tensor_files import checksum, read_sealed, write_sealed, write_tensors

VERSION = 2
TENSORS, DESCRIPTION, CHECKSUMS = "state.safetensors", "checkpoint.json", "SHA256SUMS"


@dataclass(frozen=True)
class Position:
    """How far a run has come. With the tensors, this is all that a resume needs."""

    step: int = 0
    samples: int = 0
    """Real images drawn so far by all ranks."""
    seconds: float = 0.0
    line: dict[str, float] | None = None
    """This step's line of the log. The checkpoint comes first, since a score may take longer than the job has."""


def write_frozen(run: RunFolder, tensors: dict[str, Tensor], ledger: Ledger) -> str | None:
    """Once for all checkpoints, which hold the name that this gives."""
    if not tensors:
        return None
    path = run.frozen / f"{checksum(tensors)}.safetensors"
    if _frozen_damage(path):
        with ledger.writing(path) as partial:
            write_sealed(tensors, partial, {})
    return path.name


def write_checkpoint(
    folder: Path, tensors: dict[str, Tensor], position: Position, attempt: dict[str, Any], frozen: str | None = None
) -> None:
    with atomic(folder) as partial:
        partial.mkdir()
        description = {"version": VERSION, "position": vars(position), "attempt": attempt, "frozen": frozen}
        (partial / DESCRIPTION).write_text(json.dumps(description, indent=2))
        write_tensors({name: tensor.contiguous() for name, tensor in tensors.items()}, partial / TENSORS)
        (partial / CHECKSUMS).write_bytes(_checksums(partial))


def find_damage(folder: Path) -> str | None:
    version = read_object(folder / DESCRIPTION).get("version")
    if isinstance(version, int) and version > VERSION:
        raise UserError(f"{folder} has format {version}, and this release reads up to {VERSION}. Upgrade distgan.")
    try:
        intact = (folder / CHECKSUMS).read_bytes() == _checksums(folder)
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    if not intact:
        return "its checksums do not match"
    return _frozen_damage(frozen) if (frozen := _frozen_file(folder)) else None


def read_position(folder: Path) -> Position:
    return Position(**read_object(folder / DESCRIPTION)["position"])


def read_attempt(folder: Path) -> dict[str, Any]:
    return read_object(folder / DESCRIPTION)["attempt"]


def read_tensors(folder: Path) -> dict[str, Tensor]:
    if not folder.is_dir():
        raise UserError(f"One machine cannot see {folder}. Put run.dir on a file system that all of them share.")
    tensors, frozen = load_file(folder / TENSORS), _frozen_file(folder)
    if read_object(folder / DESCRIPTION)["version"] == 1:
        return _from_version_1(tensors)
    return tensors | read_sealed(frozen)[0] if frozen else tensors


def part_of(tensors: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    """Those of one part, such as `generator`, by their names within it."""
    return {name.removeprefix(f"{part}."): value for name, value in tensors.items() if name.startswith(f"{part}.")}


def _frozen_file(folder: Path) -> Path | None:
    name = read_object(folder / DESCRIPTION).get("frozen")
    return RunFolder(folder.parents[1]).frozen / Path(name).name if name else None


def _frozen_damage(path: Path) -> str | None:
    try:
        read_sealed(path)
    except UserError:
        return f"its frozen weights, {path}, are missing or damaged"
    return None


def _from_version_1(old: dict[str, Tensor]) -> dict[str, Tensor]:
    """That had one Adam for each network, and a fixed list of metrics."""
    names = ("d_loss", "real_logit", "fake_logit", "real_sign", "d_grad_norm", "g_loss", "g_grad_norm")
    new = {f"metrics.sum.{name}": total for name, total in zip(names, old.pop("metrics.sums"), strict=True)}
    new["terms.lecam.anchors"] = old.pop("game.lecam_anchors")[:, None]
    for name, value in old.items():
        if moment := re.fullmatch(r"(._optimiser)\.(first|second)_moment\.(.*)", name):
            new[f"{moment[1]}.Adam.exp_avg{'_sq' * (moment[2] == 'second')}.{moment[3]}"] = value
            new[f"{moment[1]}.Adam.step.{moment[3]}"] = old[f"{moment[1]}.updates"]
        elif not name.endswith("_optimiser.updates"):
            new[name.replace("game.augment_probability", "augment.probability")] = value
    return new


def _checksums(folder: Path) -> bytes:
    """As `sha256sum` prints them."""
    return "".join(f"{sha256_of(folder / name)}  {name}\n" for name in (DESCRIPTION, TENSORS)).encode()
