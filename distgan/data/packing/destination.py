"""The folder that `pack` fills. It deletes or replaces only the files there that it has a record of."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from distgan.core.errors import UserError
from distgan.core.files import locked, remove, write_json, write_text
from distgan.data.images.contact_sheet import is_contact_sheet, place_for_sheet
from distgan.data.remote.locations import INDEX, LATENTS, MANIFEST, UNFINISHED
from distgan.data.shards.manifest import Manifest, local_manifest
from distgan.data.sources.items import is_litter, some

LOCK = "lock"
"""The first file in the work folder, and so the sign that `pack` made that folder."""
_MOVING = "moving.json"
"""In the work folder: the old and the new set's files, for the moment in which no manifest lists them."""


def check_destination(out: Path) -> Manifest | None:
    """The manifest of the set that is there."""
    if not out.exists():
        return None
    if not out.is_dir():
        raise UserError(f"{out} is a file. Give a new or empty folder for the shards.")
    work = out / UNFINISHED
    if work.exists() and (not work.is_dir() or (any(work.iterdir()) and not (work / LOCK).exists())):
        raise UserError(f"`pack` needs the name {work} for its work, and did not make what is there. Move that.")
    if manifest := local_manifest(str(out)):
        return manifest
    own = {name.partition("/")[0] for name in _own_files(out)}
    if others := sorted(path.name for path in out.iterdir() if not is_litter(path.name) and path.name not in own):
        raise UserError(f"{out} holds other files ({some(others, 3)}). Give a new or empty folder for the shards.")
    return None


@contextmanager
def working_in(out: Path) -> Iterator[Path]:
    work = out.absolute() / UNFINISHED
    with locked(work / LOCK, f"Another `distgan pack` is writing {out}. Wait for it, or choose another folder."):
        yield work


def clear_leftovers(out: Path) -> None:
    """Of a `pack` that was killed while it moved its files in."""
    if not local_manifest(str(out)):
        _delete(out, _own_files(out))


def publish(manifest: Manifest, out: Path) -> None:
    """Moves the files from the work folder. The manifest comes last, so a set that has one is whole."""
    work, old, new = out / UNFINISHED, _own_files(out), _files_of(manifest)
    if taken := [name for name in new if name not in old and ((out / name).exists() or (out / name).is_symlink())]:
        raise UserError(
            f"The new set would replace {some(taken)} in {out}, which `pack` did not write. Move that, or choose "
            "another folder."
        )
    write_text(work / _MOVING, json.dumps([*old, *new]))
    _delete(out, [MANIFEST, *old])
    for name in new:
        (out / name).parent.mkdir(exist_ok=True)
        (work / name).replace(out / name)
    write_json(out / MANIFEST, manifest.model_dump())
    remove(work)


def _files_of(manifest: Manifest) -> list[str]:
    beside = _files_of(latents) if (latents := manifest.of_latents()) else []
    return [INDEX, *(shard.name for shard in manifest.shards), *(f"{LATENTS}/{name}" for name in beside)]


def _own_files(out: Path) -> list[str]:
    record, sheet = out / UNFINISHED / _MOVING, place_for_sheet(out)
    if manifest := local_manifest(str(out)):
        names = _files_of(manifest)
    else:
        names = json.loads(record.read_text()) if record.exists() else []
    return [*names, *[sheet.name] * is_contact_sheet(sheet)]


def _delete(out: Path, names: Sequence[str]) -> None:
    for name in names:
        (out / name).unlink(missing_ok=True)
    if any(name.startswith(f"{LATENTS}/") for name in names):
        with suppress(OSError):  # it may also hold files of the user's
            (out / LATENTS).rmdir()
