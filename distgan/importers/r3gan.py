"""R3GAN's network-snapshot-KIMG.pkl: a plain pickle of the modules G_ema, G and D."""

import math
import mmap
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distgan.core.errors import UserError
from distgan.importers.checkpoint import PeerCheckpoint, by_role, reading_shapes, unsupported
from distgan.importers.pickles import reading
from distgan.importers.records import Foreign, Record, read_records, state_dict

TOOL = "R3GAN"
FILE = re.compile(r"(?P<role>network-snapshot)-(?P<series>\w+)\.pkl")

# Until November 2024 its package was BaselineGAN, and its wrappers were in networks_baseline.
_PACKAGE = r"(R3GAN|BaselineGAN)\."
_CLASSES = (
    rf"(training\.networks(_baseline)?|{_PACKAGE}Networks)\.(Generator|Discriminator)"
    rf"|{_PACKAGE}Networks\.(Convolution|ResidualBlock|(Up|Down)sampleLayer|(Generat|Discriminat)(iveBasis|orStage))"
    rf"|{_PACKAGE}(Resamplers\.Interpolative(Up|Down)sampler|FusedOperators\.BiasedActivation)(CUDA|Reference)"
)
_OTHER_MODELS = {
    rf"{_PACKAGE}\w+\.\w+": "R3GAN2, or of another variant of R3GAN",
    r"torch_utils\.persistence\.\w+": "StyleGAN2-ADA, StyleGAN3 or their kin, which holds source code",
    r"(dnnlib\.tflib\.network|tfutil)\.Network": "StyleGAN or ProGAN for TensorFlow",
}
_LAYERS = {
    "LinearLayer1.Layer.weight": "expand.weight",
    "NonLinearity1.Bias": "expand.bias",
    "LinearLayer2.Layer.weight": "grouped.weight",
    "NonLinearity2.Bias": "grouped.bias",
    "LinearLayer3.Layer.weight": "contract.weight",
}
_FILTER = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 8


def read(path: Path, generator_only: bool) -> PeerCheckpoint:
    content = _read_pickle(path)
    files = by_role({name: path for name in ("G_ema", "G", "D") if name in content}, generator_only)
    names = {"generator": "G_ema" if "G_ema" in content else "G", "raw_generator": "G", "discriminator": "D"}
    with reading_shapes(path):
        weights = {role: _in_our_names(state_dict(content[names[role]]), role != "discriminator") for role in files}
        stated, ours = content[names["generator"]].state, weights["generator"]
        generator = _settings(ours, "stages") | {"z_dim": stated["z_dim"]}
        generator["embedding"] = ours["stem.weight"].shape[1] - stated["z_dim"] or 64  # for classes that come later
        data = (content.get("training_set_kwargs") or {}).get("path")
        moments = (content.get("G_opt_state") or {}).get("state") or {}
        return PeerCheckpoint(
            files,
            weights,
            generator,
            _settings(weights["discriminator"], "trunk.stages") if "discriminator" in weights else {},
            step=int(moments.get(0, {}).get("step", 0)),
            size=stated["img_resolution"],
            classes=stated["c_dim"],
            is_cifar10=isinstance(data, str) and "cifar" in data.lower(),
        )


def _read_pickle(path: Path) -> dict[str, Any]:
    # A map gives no more bytes than there are, where a file would first reserve as many as are asked for.
    with reading(path), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        try:
            content = read_records(stream, _CLASSES)  # type: ignore[arg-type]
        except Foreign as error:
            for pattern, model in _OTHER_MODELS.items():
                if re.fullmatch(pattern, str(error)):
                    raise UserError(
                        f"'{path}' is a pickle of {model} ({error}). Of such pickles distgan reads only R3GAN's."
                    ) from None
            raise Foreign(f"GLOBAL {error}") from None
    content = {"G_ema": content} if isinstance(content, Record) else content
    if not isinstance(content, dict) or not isinstance(content.get("G_ema", content.get("G")), Record):
        raise UserError(f"'{path}' holds no module G_ema or G. Name one of R3GAN's network-snapshot-….pkl files.")
    return content


def _in_our_names(theirs: dict[str, Tensor], is_generator: bool) -> dict[str, Tensor]:
    """Their 1×1 between two widths belongs to the stage at the higher resolution, and ours to that at the lower."""
    trunk, head = ("", "") if is_generator else ("trunk.", "head.")
    stages = {key.split(".")[2] for key in theirs if key.startswith("Model.MainLayers.")}
    ours = {}
    for key, tensor in theirs.items():
        tensor = tensor.float()
        match key.removeprefix("Model.").split(".", 4):
            case ["MainLayers", stage, _, block, layer] if layer in _LAYERS:
                key = f"{trunk}stages.{stage}.blocks.{int(block) - is_generator}.{_LAYERS[layer]}"
            case ["MainLayers", stage, _, _, "LinearLayer.Layer.weight"]:
                key = f"{trunk}stages.{int(stage) + (-1 if is_generator else 1)}.transition.weight"
            case ["MainLayers", *_, "Resampler.Kernel"]:
                if not torch.equal(tensor, _FILTER.outer(_FILTER)):
                    raise unsupported(TOOL, "ResamplingFilter other than [1, 2, 1]", not is_generator)
                continue
            case ["MainLayers", *_, "Basis" | "Basis.weight"]:
                key = f"{trunk}basis.weight"
            case ["MainLayers", *_, "LinearLayer.weight"]:
                key = "stem.weight" if is_generator else "head.linear.weight"
            case ["EmbeddingLayer", "weight"]:
                key, tensor = f"{head}embedding.weight", tensor.T
            case ["AggregationLayer" | "ExtractionLayer", "Layer", "weight"]:
                key = f"{trunk}stages.{(len(stages) - 1) * is_generator}.transition.weight"
        ours[key] = tensor
    return ours


def _settings(weights: dict[str, Tensor], stages: str) -> dict[str, Any]:
    firsts = [key.removesuffix("grouped.weight") for key in weights if key.endswith(".blocks.0.grouped.weight")]
    widths = [len(weights[f"{block}contract.weight"]) for block in firsts]
    groups = [weights[f"{block}grouped.weight"].shape[1] for block in firsts]
    return {
        "architecture": "r3gan",
        "width": math.gcd(*widths),
        "multipliers": [width // math.gcd(*widths) for width in widths],
        "depth": sum(key.startswith(f"{stages}.0.") and key.endswith(".grouped.weight") for key in weights),
        "group_width": groups if len(set(groups)) > 1 else groups[0],
    }
