"""A snapshot: one folder with all that sampling needs, fit for the Hugging Face Hub."""

import hashlib
import json
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from distgan.config.base import Section
from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.config.plugin_code import running_code
from distgan.config.plugins import require_trusted
from distgan.config.python_objects import PYTHON, object_digest, provided
from distgan.core.credentials import without_credentials_in
from distgan.core.errors import UserError, notify
from distgan.core.files import atomic, check_writable
from distgan.core.pretrained import public_name
from distgan.data.loading.prior import ConditionPrior
from distgan.models.build import build_generator
from distgan.models.decoded import with_decoder
from distgan.models.generator import Generator
from distgan.models.plain import PlainGenerator, bare
from distgan.runs.folder import RunFolder, read_object
from distgan.snapshots import hub
from distgan.snapshots.card import model_card
from distgan.snapshots.tensor_files import read_sealed, write_sealed
from distgan.snapshots.truncation import pick_statistics, picked_truncation

VERSION = 1
LATENTS_VERSION = 2
"""Of a generator of latents, whose output an earlier release would take for pixels."""
CONFIG = "config.json"

Network = Literal["generator", "raw_generator", "discriminator"]


class SnapshotConfig(Section):
    format: Literal["distgan-snapshot"] = "distgan-snapshot"
    version: int = VERSION
    step: NonNegativeInt
    networks: tuple[Network, ...]
    data: DataSpec
    generator: GeneratorSettings
    discriminator: DiscriminatorSettings | None = None
    origin: str | None = None
    truncation: float | None = None
    """Of a generator with statistics for each truncation, the one that it uses unless asked for another."""
    teachers: dict[str, str] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """The pretrained networks that it learned from, each with the extractor whose scores that can flatter."""


@dataclass(frozen=True)
class StoredSnapshot:
    """The files of a snapshot. Reading them runs none of the code that it names."""

    folder: Path
    config: SnapshotConfig
    hub_name: str | None

    def read(self, name: str) -> tuple[dict[str, Tensor], dict[str, str | None]]:
        """The tensors in one file, and its seal."""
        path = self.folder / f"{name}.safetensors"
        if self.hub_name:
            hub.fetch_beside(self.hub_name, self.folder, path.name)
        tensors, seal = read_sealed(path)
        if seal and seal.get("config") != _config_checksum(path.with_name(CONFIG)):
            raise UserError(
                f"The weights in '{path}' do not fit its {CONFIG}, which is changed or another snapshot's. "
                "Copy it again."
            )
        return tensors, seal

    def weights(self, network: Network) -> dict[str, Tensor] | None:
        return self.read(network)[0] if network in self.config.networks else None


@dataclass(frozen=True)
class Snapshot:
    generator: Generator
    settings: GeneratorSettings
    discriminator_settings: DiscriminatorSettings | None
    spec: DataSpec
    prior: ConditionPrior
    step: int
    folder: Path
    networks: tuple[Network, ...]
    origin: str | None = None
    truncations: dict[str, Tensor] | None = None
    teachers: dict[str, str] = field(default_factory=dict)


def check_new_folder(out: Path) -> None:
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"'{out}' exists and is not empty. Name a new folder for the snapshot.")
    check_writable(out, "OUT")


def save_snapshot(
    folder: Path,
    generator: nn.Module,
    generator_settings: GeneratorSettings,
    spec: DataSpec,
    prior: ConditionPrior,
    step: int,
    discriminator: nn.Module | None = None,
    discriminator_settings: DiscriminatorSettings | None = None,
    raw_generator: nn.Module | None = None,
    origin: str | None = None,
    truncations: dict[str, Tensor] | None = None,
    teachers: dict[str, str] | None = None,
) -> None:
    """Write a whole snapshot or none, to a new or empty folder."""
    offered: dict[Network, nn.Module | None] = {
        "generator": generator,
        "raw_generator": raw_generator,
        "discriminator": discriminator,
    }
    networks = {name: network for name, network in offered.items() if network is not None}
    spec = spec.in_pixels()
    config = SnapshotConfig(
        version=LATENTS_VERSION if spec.latents else VERSION,
        step=step,
        networks=tuple(networks),
        data=spec,
        generator=_publishable(generator_settings),
        discriminator=discriminator_settings and _publishable(discriminator_settings),
        origin=origin,
        teachers=teachers or {},
        truncation=picked_truncation(generator),
    )
    with atomic(folder) as partial:
        partial.mkdir()
        (partial / CONFIG).write_text(config.model_dump_json(indent=2) + "\n", encoding="utf-8")
        real_rows = "rows" in prior.tensors()
        card = model_card(generator, config.generator, spec, step, config.networks, origin, real_rows)
        (partial / "README.md").write_text(card, encoding="utf-8")
        seal = {"config": _config_checksum(partial / CONFIG), "code": running_code(generator_settings.architecture)}
        write_sealed(prior.tensors(), partial / "prior.safetensors", seal)
        if truncations:
            write_sealed(truncations, partial / "truncations.safetensors", seal)
        for name, network in networks.items():
            write_sealed(
                (bare(network) if isinstance(network, Generator) else network).state_dict(),
                partial / f"{name}.safetensors",
                seal,
            )


def open_snapshot(model: str | PathLike[str]) -> StoredSnapshot:
    """A run's newest snapshot, a snapshot folder or a Hub name."""
    hub_name = hub.name_in(model)
    folder = hub.fetch(hub_name, CONFIG) if hub_name else find_snapshot(model)
    return StoredSnapshot(folder, _read_config(folder / CONFIG), hub_name)


def load_snapshot(
    model: str | PathLike[str],
    device: str | torch.device | None = None,
    freeze: bool = True,
    module: nn.Module | None = None,
    truncation: float | None = None,
    decoded: bool = True,
) -> Snapshot:
    """Without `freeze`, G follows its weights. They go into `module`, if the user has passed one.

    `truncation` picks the statistics of a generator that has several. Unless `decoded`, one of latents gives those.
    """
    stored = open_snapshot(model)
    config, settings = stored.config, stored.config.generator
    weights, seal = stored.read("generator")
    if module is not None:
        generator: Generator = PlainGenerator(module, settings, config.data.for_networks())
    else:
        settings = settings.model_copy(
            update={"architecture": require_trusted(settings.architecture, seal.get("code"))}
        )
        with torch.random.fork_rng(devices=[]):  # a plug-in's layers may draw first weights
            generator = build_generator(settings, config.data, initialise=False).requires_grad_(False).cpu()
    if module is None and settings.architecture not in provided:
        passed = config.generator.architecture.startswith(PYTHON)
        if seal.get("code") not in (
            None,
            object_digest(bare(generator)) if passed else running_code(settings.architecture),
        ):
            notify(
                f"warning: {settings.architecture} has been edited since '{stored.folder}' was trained. "
                "Its images may differ."
            )
    fill(bare(generator), weights, stored.folder)
    truncations = None
    if config.truncation is not None:
        truncations = stored.read("truncations")[0]
        pick_statistics(bare(generator), truncations, config.truncation if truncation is None else truncation)
    generator.to(device).eval()
    generator = generator.freeze() if freeze else generator
    return Snapshot(
        generator=with_decoder(generator) if decoded else generator,
        settings=settings,
        discriminator_settings=config.discriminator,
        spec=config.data,
        prior=ConditionPrior.from_tensors(stored.read("prior")[0]),
        step=config.step,
        folder=stored.folder,
        networks=config.networks,
        origin=config.origin,
        truncations=truncations,
        teachers=config.teachers,
    )


def fill(network: nn.Module, weights: dict[str, Tensor], source: str | PathLike[str]) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise UserError(
            f"The weights in '{source}' do not fit this {type(network).__name__}. Build a module of your own as for "
            f"training; otherwise copy the snapshot and its {CONFIG} again. ({cause})"
        ) from None


def is_model(path: str | PathLike[str]) -> bool:
    """Whether a local path is a snapshot or a run, even one that has no snapshot yet."""
    folder = Path(path).expanduser()
    return _is_snapshot(folder) or RunFolder(folder).is_run()


def find_snapshot(model: str | PathLike[str]) -> Path:
    path = Path(model).expanduser()
    if _is_snapshot(path):
        return path
    if not path.exists():
        raise UserError(f"There is no run or snapshot at '{model}'.{hub.suggestion(path)}")
    run = RunFolder(path)
    if snapshots := run.snapshot_folders():
        return snapshots[max(snapshots)]
    if run.is_run():
        raise UserError(f"The run '{model}' has no snapshot yet. It writes one every `snapshot.every` steps.")
    if any(each.suffix in (".pth", ".pkl") or each.name.endswith("_model.bin") for each in (path, *path.glob("*"))):
        raise UserError(f"'{model}' looks like another tool's checkpoint. Convert it with `distgan import` first.")
    near = [folder for folder in (*path.parents[:2], *sorted(path.glob("*"))) if is_model(folder)]
    hint = f"Did you mean '{near[0]}'?" if near else "Name a run's folder, or one under its `snapshots`."
    raise UserError(f"'{model}' is neither a run nor a snapshot. {hint}")


def _is_snapshot(folder: Path) -> bool:
    return (folder / "generator.safetensors").is_file() or (folder / "prior.safetensors").is_file()


def _publishable(settings: Any) -> Any:
    """A plug-in is stored by its file's name alone, and its options without the credentials of a URL."""
    names: dict[str, Any] = {
        key: Path(getattr(settings, key)).name for key in ("architecture", "head") if hasattr(settings, key)
    }
    if getattr(settings, "backbone", None):
        names["backbone"] = public_name(settings.backbone)
    if getattr(settings, "others", None):
        names["others"] = tuple(Path(name).name for name in settings.others)
    return settings.model_copy(update=names | {"options": without_credentials_in(settings.options)})


def _read_config(path: Path) -> SnapshotConfig:
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or stored.get("format") != "distgan-snapshot":
            raise ValueError("it is not distgan's")
        known = LATENTS_VERSION if "latents" in stored.get("data", ()) else VERSION
        if stored["version"] > known:
            raise UserError(
                f"'{path.parent}' is a snapshot of version {stored['version']}, and this distgan reads up to "
                f"{known}. Upgrade distgan."
            )
        return SnapshotConfig.model_validate(stored)
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"'{path}' is no snapshot's config. Copy the whole snapshot again. ({error})") from None


def _config_checksum(path: Path) -> str:
    """The names of the classes stay the user's to edit."""
    stored = read_object(path)
    condition = stored.get("data", {}).get("condition", {})
    condition["names"] = len(condition.get("names", ()))
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
