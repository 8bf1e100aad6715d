"""What a set of shards says about itself. Needs no NumPy, so that `submit` can check the data at once."""

import json
import os
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from distgan.config.base import Section
from distgan.config.data import DataSettings, DataSpec, Latents
from distgan.core.errors import UserError
from distgan.data.remote.locations import (
    LATENTS,
    MANIFEST,
    as_folder,
    expand_braces,
    is_remote,
    join,
    local_path,
    local_shards,
    shown,
)

FORMAT = "distgan-shards"
VERSION = 1
LATENTS_VERSION = 2
"""Of a set with latents, on whose pixels an earlier release must not train instead."""


class ShardEntry(Section):
    name: str = Field(pattern=r"^[^/]+$")
    count: NonNegativeInt
    bytes: NonNegativeInt
    sha256: str | None = None


class LatentFiles(Section):
    """In the folder `latents`: the same samples in the same order, with an index of their own."""

    index_checksum: str
    shards: tuple[ShardEntry, ...]


class Manifest(Section):
    format: Literal["distgan-shards"] = "distgan-shards"
    version: int = VERSION
    count: PositiveInt
    spec: DataSpec
    class_counts: tuple[int, ...] = ()
    """Images of each class, or with each label."""
    sizes: dict[str, int] = Field(default_factory=dict)
    """How many stored images have each WIDTHxHEIGHT."""
    encoding: str | None = None
    seed: int | None = None
    source_checksum: str | None = None
    left_out: tuple[str, ...] = ()
    obstacle: str | None = None
    """Why another tool's shards must be packed before training."""
    index_checksum: str
    shards: tuple[ShardEntry, ...]
    latents: LatentFiles | None = Field(None, exclude_if=lambda value: value is None)

    def of_latents(self) -> "Manifest | None":
        """As if the folder of the latents were a set of its own."""
        return self.model_copy(update={**dict(self.latents), "latents": None}) if self.latents else None


def parse_manifest(data: bytes, where: str) -> Manifest | None:
    """None for the manifest of another tool."""
    try:
        fields = json.loads(data)
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            return None
        known = LATENTS_VERSION if "latents" in fields else VERSION
        if isinstance(version := fields.get("version"), int) and version > known:
            raise UserError(f"{where} has format version {version}, and this distgan reads {known}. Upgrade it.")
        manifest = Manifest.model_validate(fields)
    except (ValueError, RecursionError) as error:
        detail = (
            f"{error.errors()[0]['loc']}: {error.errors()[0]['msg']}" if isinstance(error, ValidationError) else error
        )
        raise UserError(f"{where} is damaged ({detail}). Copy or pack the set again.") from None
    counts = {sum(shard.count for shard in files.shards) for files in (manifest, manifest.latents or manifest)}
    if counts != {manifest.count} or bool(manifest.latents) != bool(manifest.spec.latents):
        raise UserError(f"{where} is damaged: its counts do not add up. Copy or pack the set again.")
    return manifest


def local_manifest(folder: str) -> Manifest | None:
    path = join(folder, MANIFEST)
    return parse_manifest(Path(path).read_bytes(), path) if os.path.isfile(path) else None


def size_fault(name: str, found: int | None, expected: int) -> str | None:
    if found == expected:
        return None
    state = "is missing" if found is None else f"was cut or changed: it has {found:,} bytes, not {expected:,}"
    return f"The shard {name} {state}. Copy or pack it again."


def local_size(path: str) -> int | None:
    return os.path.getsize(path) if os.path.isfile(path) else None


def local_faults(folder: str, manifest: Manifest) -> list[str]:
    sizes = {join(folder, shard.name): shard.bytes for shard in manifest.shards}
    faults = [fault for path, size in sizes.items() if (fault := size_fault(path, local_size(path), size))]
    return faults + (local_faults(join(folder, LATENTS), latents) if (latents := manifest.of_latents()) else [])


def given(path: str | Path | None) -> str:
    if not path:
        raise UserError("No data was given. Set data.path to a folder written by `distgan pack`, or to other shards.")
    return str(path)


def check_data_present(path: str | Path | None) -> Manifest | None:
    """Before a job is queued. A URL is only checked for its form: a login node may have other access than the job."""
    if is_remote(path := given(path)):
        expand_braces(path)
        return None
    if not (manifest := local_manifest(folder := as_folder(local_path(path)))):
        local_shards(folder)
    elif faults := local_faults(folder, manifest):
        raise UserError(faults[0])
    return manifest


def latents_to_train_on(stored: DataSpec, settings: DataSettings) -> Latents | None:
    place = shown(str(settings.path))
    if settings.latents and not stored.latents:
        raise UserError(
            f"These settings train in latents (data.latents), and {place} holds only pixels. Encode them with "
            f"`distgan pack {place} OUT --size {stored.size} --latents stabilityai/sd-vae-ft-ema`."
        )
    if settings.latents is False or not stored.latents:
        return None
    for name in ("size", "channels"):
        if (asked := getattr(settings, name)) not in (None, held := getattr(stored, name)):
            raise UserError(
                f"data.{name}={asked}, but {place} holds latents of images with {name} {held}, which cannot be "
                f"fitted. Set data.{name}={held}, or pack again with --{name} {asked}."
            )
    return stored.latents.model_copy(update={"scale": settings.latent_std})
