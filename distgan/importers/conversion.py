"""From another tool's checkpoint to a snapshot."""

import shlex
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from distgan.config.data import Condition, DataSpec
from distgan.core.errors import UserError
from distgan.data.loading.prior import ConditionPrior
from distgan.data.text import decode_text
from distgan.importers import biggan, deepmind, r3gan, shapes, studiogan
from distgan.importers.checkpoint import CIFAR10, PeerCheckpoint, reading_shapes
from distgan.models.build import build_discriminator, build_generator
from distgan.models.normalisation import take_standing_statistics
from distgan.runs.sources import suited_preset
from distgan.snapshots.snapshot import check_new_folder, save_snapshot
from distgan.snapshots.truncation import pick_statistics

_OPTIONS = {biggan: "--bn-eps", studiogan: "--config", deepmind: "--config --truncation", r3gan: ""}
_NAME_IT = "Name the folder with the .pth files, a .pkl of R3GAN, or a pytorch_model.bin."


def import_checkpoint(
    source: Path,
    out: Path,
    config: Path | None = None,
    class_names: Path | None = None,
    generator_only: bool = False,
    bn_eps: float | None = None,
    truncation: float | None = None,
) -> str:
    """Write the snapshot, and say what went into it."""
    check_new_folder(out)
    if bn_eps is not None and not 0 < bn_eps < 1:
        raise UserError(f"--bn-eps must lie between 0 and 1, such as 1e-5, not {bn_eps}.")
    tool, files = _find_files(source)
    for option, value in (("--bn-eps", bn_eps), ("--config", config), ("--truncation", truncation)):
        if value is not None and option not in _OPTIONS[tool]:
            raise UserError(f"{option} does not apply to a checkpoint of {tool.TOOL}. Leave it out.")
    if tool is studiogan:
        peer = studiogan.read(files, generator_only, config)
    elif tool is r3gan:
        peer = r3gan.read(files["network-snapshot"], generator_only)
    elif tool is deepmind:
        peer = deepmind.read(files["pytorch_model"], config)
    else:
        peer = biggan.read(files, generator_only, bn_eps)

    with reading_shapes(peer.files["generator"]):
        g_settings, size, classes = shapes.generator_settings(peer.weights["generator"], peer.generator)
        classes = 0 if peer.classes == 0 and classes == 1 else classes  # plain BN, held as tables of one row
        for what, stated, found in (("image size", peer.size, size), ("number of classes", peer.classes, classes)):
            if stated not in (None, found):
                raise ValueError(f"its config gives the {what} as {stated}, and its weights as {found}")
    spec = _data_spec(peer, size, classes, class_names)
    prior = ConditionPrior.uniform(len(spec.condition.names))
    networks: dict[str, nn.Module] = {}
    d_settings = None
    for role, path in peer.files.items():
        with reading_shapes(path):
            if role == "discriminator":
                d_settings = shapes.discriminator_settings(peer.weights[role], peer.discriminator)
                networks[role] = build_discriminator(d_settings, spec, initialise=False)
            else:
                networks[role] = build_generator(g_settings, spec, initialise=False)
            shapes.fill(networks[role].eval(), peer.weights[role], path)
    if peer.needs_standing_statistics:
        random = torch.Generator().manual_seed(0)
        batches = ((torch.randn(32, g_settings.z_dim, generator=random), prior.draw(32, random)) for _ in range(16))
        take_standing_statistics(networks["generator"], batches)
    if tables := peer.truncations and shapes.in_stages(networks["generator"], peer.truncations):
        truncation = 1.0 if truncation is None else truncation
        pick_statistics(networks["generator"], tables, truncation)
        peer.notes.append(f"It uses the statistics of truncation {truncation:g}, unless --truncation picks others.")

    others: dict[str, Any] = networks | {
        "discriminator_settings": d_settings,
        "origin": tool.TOOL,
        "truncations": tables,
    }
    save_snapshot(out.resolve(), generator_settings=g_settings, spec=spec, prior=prior, step=peer.step, **others)
    kind = f"{len(spec.condition.names)} classes" if spec.condition.names else "unconditional"
    sources = [f"  {role.replace('_', ' ')}: {path.name}" for role, path in peer.files.items()]
    preset, start = suited_preset(g_settings.architecture), shlex.quote(f"train.init_from={out}")
    peer.notes.append(f"To fine-tune it: distgan train {preset} data.path=SHARDS run.dir=RUN {start}")
    return "\n".join([f"Imported {tool.TOOL}'s model ({size} pixels, {kind}) to {out}", *sources, *peer.notes])


def _find_files(source: Path) -> tuple[ModuleType, dict[str, Path]]:
    """The tool, and the files of one checkpoint by the tool's word for each. A file stands for its checkpoint."""
    if not source.exists():
        raise UserError(f"'{source}' does not exist. {_NAME_IT}")
    checkpoints: dict[tuple[ModuleType, str], dict[str, Path]] = {}
    for path in sorted((source if source.is_dir() else source.parent).iterdir()):
        for tool in _OPTIONS:
            if found := tool.FILE.fullmatch(path.name):
                checkpoints.setdefault((tool, found["series"] or ""), {})[found["role"]] = path
    if source.is_file():
        own = [(tool, files) for (tool, _), files in checkpoints.items() if source in files.values()]
        renamed = {".bin": (deepmind, {"pytorch_model": source}), ".pkl": (r3gan, {"network-snapshot": source})}
        return own[0] if own else renamed.get(source.suffix, (biggan, {"G_ema": source}))
    if not checkpoints and len(pickles := list(source.glob("*.pkl"))) == 1:
        return _find_files(pickles[0])
    if not checkpoints:
        below = (path for pattern in ("*", "*/*", "*/*/*") for path in sorted(source.glob(pattern)))
        deeper = next(
            (path for path in below if path.suffix in (".pth", ".pkl") or deepmind.FILE.match(path.name)), None
        )
        raise UserError(
            f"'{source}' holds neither BigGAN-PyTorch's G.pth or G_ema.pth, StudioGAN's model=G-….pth, R3GAN's "
            "network-snapshot-….pkl nor a pytorch_model.bin. " + (f"Did you mean '{deeper}'?" if deeper else _NAME_IT)
        )
    latest = [key for key in checkpoints if key[1] == "" or key[1].startswith("current-")]
    if not latest and all(tool is r3gan for tool, _ in checkpoints):  # digits sort before the published `final`
        latest = [max(checkpoints, key=lambda key: key[1].zfill(12) if key[1].isdigit() else key[1])]
    if len(candidates := latest or list(checkpoints)) > 1:
        examples = ", ".join(list(checkpoints[key].values())[-1].name for key in candidates[:6])
        raise UserError(f"'{source}' holds several checkpoints. Name a file of the one that you want: {examples}.")
    return candidates[0][0], checkpoints[candidates[0]]


def _data_spec(peer: PeerCheckpoint, size: int, classes: int, class_names: Path | None) -> DataSpec:
    names = CIFAR10 if peer.is_cifar10 and classes == 10 else tuple(map(str, range(classes)))
    if class_names:
        names = _read_names(class_names)
        if len(names) != classes:
            raise UserError(f"'{class_names}' names {len(names)} classes, and the model has {classes}. Give one each.")
    channels = len(peer.weights["generator"].get("output.conv.weight", ()))
    condition = Condition(kind="class" if classes else "none", names=names)
    return DataSpec(size=size, channels=1 if channels == 1 else 3, condition=condition)


def _read_names(path: Path) -> tuple[str, ...]:
    if path.is_dir():  # both tools number the class folders in sorted order
        return tuple(sorted(child.name for child in path.iterdir() if child.is_dir() and child.name[0] != "."))
    text = decode_text(path.read_bytes(), f"'{path}'", remedy="Save it as UTF-8, with one class name on each line.")
    return tuple(filter(None, map(str.strip, text.splitlines())))
