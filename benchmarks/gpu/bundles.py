"""Folders of files as numbered parts that are small enough to carry. The node has only Python's own library."""

import hashlib
import io
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT, KEPT = ROOT / "gpu-kit", ROOT / ".cache"
WHEELS = KEPT / "gpu-check/wheels"
PART_BYTES = 56 * 2**20  # so that one and the checkout fit in 64 MiB


def write_bundle(name: str, files: Mapping[str, Path], kit: Path) -> list[Path]:
    """`files` are keyed by the paths that they will have under .cache."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", dereference=True) as tar:
        for place, path in files.items():
            tar.add(path, place)
    data, starts = packed.getvalue(), range(0, packed.tell(), PART_BYTES)
    kit.mkdir(parents=True, exist_ok=True)
    for outdated in kit.glob(f"{name}-*.*-of-*"):
        outdated.unlink()
    parts = [kit / f"{name}-{_digest(data)}.{number}-of-{len(starts)}" for number in range(1, len(starts) + 1)]
    for part, start in zip(parts, starts, strict=True):
        part.write_bytes(data[start : start + PART_BYTES])
    return parts


def unpack_bundles(kit: Path, into: Path) -> list[str]:
    """Each bundle that has arrived whole. Gives what is wrong with the others."""
    found = (re.fullmatch(r"(\w+-(\w+))\.\d+-of-(\d+)", path.name) for path in kit.glob("*"))
    problems = []
    for name, digest, count in sorted({match.groups() for match in found if match}):
        parts = [kit / f"{name}.{number}-of-{count}" for number in range(1, int(count) + 1)]
        if missing := [part.name for part in parts if not part.exists()]:
            problems.append(f"{kit} lacks {', '.join(missing)}.")
        elif _digest(data := b"".join(part.read_bytes() for part in parts)) != digest:
            problems.append(f"A part of {kit / name} is damaged. Copy them again.")
        else:
            with tarfile.open(fileobj=io.BytesIO(data)) as tar:
                tar.extractall(into, filter="data")
    return problems


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
