"""DeepMind's BigGAN-deep generators, as pytorch-pretrained-BigGAN stores them: pytorch_model.bin and config.json."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from distgan.core.errors import UserError
from distgan.importers.checkpoint import PeerCheckpoint, reading_shapes, renamed, unsupported
from distgan.importers.pickles import read_tensors

TOOL = "pytorch-pretrained-BigGAN"
FILE = re.compile(r"(?:(?P<series>.+)-)?(?P<role>pytorch_model)\.bin")

_RULES = [
    (r"^embeddings\.", "embedding."),
    (r"^generator\.gen_z\.", "stem."),
    (r"^generator\.layers\.(\d+)", r"blocks.\1.0"),
    (r"^generator\.weight", "output.norm.gain"),  # its `bn.` has gone by now
    (r"^generator\.conv_to_rgb\.", "output.conv."),
    (r"^generator\.", "output.norm."),
    *(
        (rf"\.{theirs}_{n}\.", f".{ours}{n + 1}.")
        for theirs, ours in (("bn", "norm"), ("conv", "conv"))
        for n in range(4)
    ),
    (r"\.scale\.", ".gain."),
    (r"\.offset\.", ".bias."),
    (r"snconv1x1_theta", "query"),
    (r"snconv1x1_phi", "key"),
    (r"snconv1x1_g", "value"),
    (r"snconv1x1_o_conv", "output"),
    (r"\.gamma$", ".gate"),
    (r"running_means$", "mean"),
    (r"running_vars$", "variance"),
]


def read(path: Path, config_file: Path | None) -> PeerCheckpoint:
    prefix = path.name.rpartition("pytorch_model.bin")[0]  # as in biggan-deep-128-pytorch_model.bin
    config = _read_config(config_file or path.with_name(f"{prefix}config.json"))
    with reading_shapes(path):
        upsamples = [bool(layer[0]) for layer in config["layers"]]
        depth = upsamples.index(True) + 1
        if upsamples != upsamples[:depth] * (len(upsamples) // depth):
            raise unsupported(TOOL, "stages of unequal depth")
        weights = _in_our_layout(_normalised(renamed(read_tensors(path), "num_batches_tracked", _RULES, path)))
        tables = {key: table for key, table in weights.items() if key.endswith((".mean", ".variance"))}
        if any(table.shape[:-1] != (config["n_stats"],) for table in tables.values()):
            raise ValueError(f"its statistics do not have the {config['n_stats']} rows that its config gives")
        return PeerCheckpoint(
            {"generator": path},
            {"generator": weights | {key: table[-1] for key, table in tables.items()}},
            generator={"width": config["channel_width"], "depth": depth, "bn_eps": config["eps"]},
            discriminator={},
            size=config["output_dim"],
            classes=config["num_classes"],
            truncations=tables,
        )


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        return {"eps": 1e-4, "n_stats": 51} | config | {"layers": config["layers"]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise UserError(
            f"'{path}' is missing, or is no config of {TOOL}. Put the model's config.json beside its weights, or name "
            "it with --config."
        ) from None


def _normalised(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """σ comes from the stored vectors, which need not have converged. So it is divided out, once and for all."""
    weights = dict(stored)
    for name in [key.removesuffix("_orig") for key in stored if key.endswith("weight_orig")]:
        weight, u, v = (weights.pop(f"{name}_{part}") for part in ("orig", "u", "v"))
        weights[name] = weight / (u @ (weight.flatten(1) @ v))
    return weights


def _in_our_layout(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Theirs has z before the embedding, a first map with channels last, and spare outputs beyond the three colours."""
    weights["embedding.weight"] = weights["embedding.weight"].T
    for key in weights:
        if key.endswith(("stem.weight", ".gain.weight", ".bias.weight")):
            weights[key] = weights[key].roll(weights["embedding.weight"].shape[1], 1)
        if key.startswith("stem."):
            weights[key] = weights[key].unflatten(0, (16, -1)).transpose(0, 1).flatten(0, 1)
        if key.startswith("output.conv."):
            weights[key] = weights[key][:3]
    return weights
