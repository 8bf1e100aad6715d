"""Safetensors files that notice their own damage."""

import json
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from distgan.core.errors import UserError

_SEAL = "distgan"  # one key, since safetensors writes several in any order


def write_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(None, str(error).rpartition("error: ")[2], str(path)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def write_sealed(tensors: dict[str, Tensor], path: Path, seal: dict[str, str | None]) -> None:
    """The header holds the tensors' checksum beside `seal`, so it travels wherever the file does."""
    # Copies, since safetensors refuses views of one flat buffer.
    copies = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
    write_tensors(copies, path, {_SEAL: json.dumps(seal | {"tensors": checksum(copies)})})


def read_sealed(path: Path) -> tuple[dict[str, Tensor], dict[str, str | None]]:
    """The seal is empty for a file that was written without one."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            seal = dict(json.loads((file.metadata() or {}).get(_SEAL, "{}")))
        if seal and seal.get("tensors") != checksum(tensors):
            raise ValueError("its checksum does not match")
    except (FileNotFoundError, SafetensorError, ValueError, TypeError) as error:
        raise UserError(
            f"'{path}' is missing, truncated or damaged. Copy it again, or name an earlier snapshot. ({error})"
        ) from None
    return tensors, seal


def checksum(tensors: dict[str, Tensor]) -> str:
    hasher = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        dtype = str(tensor.dtype).removeprefix("torch.")
        hasher.update(json.dumps([name, dtype, list(tensor.shape)]).encode())
        hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
