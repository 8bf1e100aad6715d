"""A checkpoint on disk: tensors, a description, and the checksums of both."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from distgan.core.errors import UserError
from distgan.core.files import atomic, sha256_of
from distgan.runs.folder import read_object
from distgan.snapshots.tensor_files import write_tensors

VERSION = 1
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


def write_checkpoint(folder: Path, tensors: dict[str, Tensor], position: Position, attempt: dict[str, Any]) -> None:
    with atomic(folder) as partial:
        partial.mkdir()
        description = {"version": VERSION, "position": vars(position), "attempt": attempt}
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
    return None if intact else "its checksums do not match"


def read_position(folder: Path) -> Position:
    return Position(**read_object(folder / DESCRIPTION)["position"])


def read_attempt(folder: Path) -> dict[str, Any]:
    return read_object(folder / DESCRIPTION)["attempt"]


def read_tensors(folder: Path) -> dict[str, Tensor]:
    if not folder.is_dir():
        raise UserError(f"One machine cannot see {folder}. Put run.dir on a file system that all of them share.")
    return load_file(folder / TENSORS)


def _checksums(folder: Path) -> bytes:
    """As `sha256sum` prints them."""
    return "".join(f"{sha256_of(folder / name)}  {name}\n" for name in (DESCRIPTION, TENSORS)).encode()
