"""BigGAN-PyTorch's checkpoints: G.pth, G_ema.pth, D.pth and state_dict.pth, perhaps with a suffix such as _best0."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from distgan.core.errors import UserError
from distgan.importers.checkpoint import PeerCheckpoint, by_role, renamed, unsupported
from distgan.importers.pickles import read_plain_values, read_tensors

TOOL = "BigGAN-PyTorch"
FILE = re.compile(r"(?![GD]_optim)(?P<role>G_ema|G|D|state_dict)(?:_(?P<series>.+))?\.pth")

_FOR_ITS_LOGS = r"\.sv\d+|\.u[1-9]\d*"
_SHARED_RULES = [
    (r"\.u0$", ".u"),
    (r"\.conv_sc\.", ".shortcut."),
    (r"\.theta\.", ".query."),
    (r"\.phi\.", ".key."),
    (r"\.g\.", ".value."),
    (r"\.o\.", ".output."),
    (r"\.gamma$", ".gate"),
]
_G_RULES = [
    *_SHARED_RULES,
    (r"^linear\.", "stem."),
    (r"^output_layer\.0\.", "output.norm."),
    (r"^output_layer\.2\.", "output.conv."),
    (r"stored_mean$", "mean"),
    (r"stored_var$", "variance"),
]
_D_RULES = [*_SHARED_RULES, (r"^linear\.", "head.linear."), (r"^embed\.", "head.embedding.")]


def read(files: dict[str, Path], generator_only: bool, bn_eps: float | None) -> PeerCheckpoint:
    state = read_plain_values(files["state_dict"]) if "state_dict" in files else {}
    config: dict[str, Any] = state.get("config") or {}
    roles = by_role(files, generator_only)
    _refuse_variants(config, "discriminator" in roles)
    stored = {role: read_tensors(path) for role, path in roles.items()}
    if "state_dict" in stored["generator"]:
        raise UserError(
            f"'{roles['generator']}' may be StudioGAN's. Give it its first name back, such as "
            "model=G_ema-best-weights-step=2000.pth."
        )
    keys = list(map(str, stored["generator"]))
    if config.get("cross_replica") or any(key.endswith(".bn.running_mean") for key in keys):
        raise unsupported(TOOL, "cross_replica, whose BN multiplies by the gain in training and adds it in eval mode")
    weights = {
        role: renamed(stored[role], _FOR_ITS_LOGS, _D_RULES if role == "discriminator" else _G_RULES, path)
        for role, path in roles.items()
    }
    decayed = {role: _divide_standing_sums(tensors) for role, tensors in weights.items()}

    # The converter for DeepMind's TF-Hub weights leaves out `sv0`, and builds its networks with 1e-4.
    from_tf_hub = any(key.endswith(".u0") for key in keys) and not any(key.endswith(".sv0") for key in keys)
    assumed = {"BN_eps": 1e-4, "SN_eps": 1e-4} if from_tf_hub else {"BN_eps": 1e-5, "SN_eps": 1e-8}
    notes = []
    if not config and bn_eps is None:
        notes.append(
            f"With no state_dict.pth, BN_eps is taken as {assumed['BN_eps']:g} and norm_style as bn, as in "
            f"{'the TF-Hub converter' if from_tf_hub else 'its launch scripts'}. --bn-eps changes the first."
        )
    if decayed["generator"]:
        notes.append("Averaging has spoilt the stored standing statistics, so they were taken anew, as its maker does.")
    config = assumed | config

    def settings(network: str) -> dict[str, Any]:
        width, depth = config.get(f"{network}_ch"), config.get(f"{network}_depth", 2)
        return {"width": width, "depth": depth, "spectral_eps": config["SN_eps"]}

    return PeerCheckpoint(
        roles,
        weights,
        generator=settings("G") | {"bn_eps": bn_eps or config["BN_eps"], "output_bn_eps": 1e-5},
        discriminator=settings("D"),
        step=state.get("itr", 0),
        size=config.get("resolution"),
        classes=config.get("n_classes"),
        is_cifar10=config.get("dataset") == "C10",
        needs_standing_statistics=decayed["generator"],
        notes=notes,
    )


def _refuse_variants(config: dict[str, Any], with_discriminator: bool) -> None:
    for key, known in (("model", ("BigGAN", "BigGANdeep")), ("norm_style", ("bn",))):
        if config.get(key, known[0]) not in known:
            raise unsupported(TOOL, f"{key}={config[key]}")
    for network in "GD" if with_discriminator else "G":
        if (name := config.get(f"{network}_nl", "relu")) not in ("relu", "inplace_relu", "ir"):
            raise unsupported(TOOL, f"{network}_nl={name}", network == "D")
        if (module := config.get(f"{network}_activation")) and type(module).__name__ != "ReLU":
            raise unsupported(TOOL, f"{network}_activation={type(module).__name__}", network == "D")


def _divide_standing_sums(weights: dict[str, Tensor]) -> bool:
    """`--mybn` stores standing statistics as sums and a count. Returns whether averaging has since decayed them."""
    decayed = False
    for key in [key for key in weights if key.endswith(".accumulation_counter")]:
        count = weights.pop(key).item()
        decayed |= count != round(count)
        for statistic in ("mean", "variance") if count else ():
            weights[key.replace("accumulation_counter", statistic)] /= count
    return decayed
