"""StudioGAN's checkpoints, model=G-current-weights-step=2000.pth and its kin, with the YAML that trained them."""

import re
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from distgan.core.errors import UserError
from distgan.importers.checkpoint import PeerCheckpoint, by_role, renamed, unsupported
from distgan.importers.pickles import read_tensors

TOOL = "StudioGAN"
FILE = re.compile(r"model=(?P<role>G_ema|G|D)-(?P<series>\w+-weights-step=\d+)\.pth")

_G_SUPPORT: dict[str, tuple[Any, ...]] = {
    "backbone": ("resnet", "big_resnet", "big_resnet_deep_legacy", "big_resnet_deep_studiogan"),
    "g_cond_mtd": ("W/O", "cBN"),
    "g_act_fn": ("ReLU",),
    "z_prior": ("gaussian",),
    "info_type": ("N/A",),
    "apply_lo": (False,),  # its samples are refined through D
}
_D_SUPPORT: dict[str, tuple[Any, ...]] = {
    "d_cond_mtd": ("W/O", "PD", "AC", "D2DCE"),
    "aux_cls_type": ("W/O", "ADC"),
    "d_act_fn": ("ReLU",),
    "apply_d_sn": (True,),  # without it, D has BN
}
# What its YAML files leave out. Of the values above that is the first, but for `apply_d_sn`.
_DEFAULTS: dict[str, Any] = {key: known[0] for key, known in (_G_SUPPORT | _D_SUPPORT).items()} | {
    "name": "CIFAR10",
    "img_size": 32,
    "num_classes": 10,
    "normalize_d_embed": False,
    "apply_d_sn": False,
    "g_conv_dim": 64,
    "d_conv_dim": 64,
}
_HEADS = {"W/O": "none", "PD": "projection", "AC": "acgan", "D2DCE": "reacgan"}

_SHARED_RULES = [
    (r"weight_orig$", "weight"),
    (r"weight_u$", "u"),
    (r"\.conv2d0\.", ".shortcut."),
    (r"\.conv2d(\d)\.", r".conv\1."),
    (r"conv1x1_theta", "query"),
    (r"conv1x1_phi", "key"),
    (r"conv1x1_g", "value"),
    (r"conv1x1_attn", "output"),
    (r"\.sigma$", ".gate"),
]
_G_RULES = [
    *_SHARED_RULES,
    (r"^linear0\.", "stem."),
    (r"^bn4\.weight", "bn4.gain"),
    (r"^bn4\.", "output.norm."),
    (r"^conv2d5\.", "output.conv."),
    (r"running_mean$", "mean"),
    (r"running_var$", "variance"),
]


def read(files: dict[str, Path], generator_only: bool, config_file: Path | None) -> PeerCheckpoint:
    roles = by_role(files, generator_only)
    config = _read_config(config_file or _find_config(roles["generator"].parent))
    _refuse_variants(config, "discriminator" in roles)
    head = "adcgan" if config["aux_cls_type"] == "ADC" else _HEADS.get(config["d_cond_mtd"])
    d_rules = [
        *_SHARED_RULES,
        (r"^linear1\.", "head.linear."),
        (r"^linear2\.", "head.projector." if head == "reacgan" else "head.classifier."),
        (r"^embedding\.", "head.embedding."),
    ]
    weights = {}
    for role, path in roles.items():
        state = read_tensors(path).get("state_dict")
        if not isinstance(state, dict):
            raise UserError(f"'{path}' has no 'state_dict', which StudioGAN's checkpoints have. Copy it again.")
        tensors = renamed(state, "num_batches_tracked", d_rules if role == "discriminator" else _G_RULES, path)
        tensors = _as_tables(tensors) if config["backbone"] == "resnet" else tensors
        weights[role] = {key: tensor for key, tensor in tensors.items() if not key.endswith("weight_v")}

    def settings(network: str) -> dict[str, Any]:
        return {
            "width": config[f"{network}_conv_dim"],
            "depth": config.get(f"{network}_depth", 2),
            "learned_shortcuts": config["backbone"] == "big_resnet_deep_studiogan",
            "spectral_eps": 1e-6,
        }

    named = {"head_weight": "cond_lambda", "margin": "m_p", "temperature": "temperature"}
    losses = {ours: config[theirs] for ours, theirs in named.items() if theirs in config}
    return PeerCheckpoint(
        roles,
        weights,
        generator=settings("g") | {"bn_eps": 1e-4, "split_z": config["backbone"] == "big_resnet"},
        discriminator=settings("d") | losses | {"head": head, "rectified_shortcut": True},
        step=int(roles["generator"].stem.rpartition("=")[2]),
        size=config["img_size"],
        classes=config["num_classes"] if config["g_cond_mtd"] == "cBN" else 0,
        is_cifar10=config["name"] == "CIFAR10",
    )


def _find_config(folder: Path) -> Path:
    found = [path for path in folder.glob("*") if path.suffix in (".yaml", ".yml") and not path.name.startswith(".")]
    if len(found) != 1:
        raise UserError(
            f"StudioGAN's weights do not say which activation or head they were trained with, and '{folder}' holds "
            f"{len(found) or 'no'} YAML files. Name the run's config.yaml (its -cfg) with --config."
        )
    return found[0]


def _read_config(path: Path) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(path.read_bytes())
        stated = {key: value for part in ("DATA", "MODEL", "LOSS") for key, value in (tree.get(part) or {}).items()}
    except (yaml.YAMLError, AttributeError) as error:
        raise UserError(f"'{path}' is no StudioGAN config. Name the run's with --config. ({error})") from None
    return _DEFAULTS | {key: value for key, value in stated.items() if value != "N/A"}


def _refuse_variants(config: dict[str, Any], with_discriminator: bool) -> None:
    for key, known in (_G_SUPPORT | _D_SUPPORT if with_discriminator else _G_SUPPORT).items():
        if config[key] not in known:
            raise unsupported(TOOL, f"{key}: {config[key]}", key in _D_SUPPORT)
    method = config["d_cond_mtd"]
    clashes = {
        "aux_cls_type: ADC": config["aux_cls_type"] == "ADC" and method != "AC",
        "normalize_d_embed: True": config["normalize_d_embed"] and method == "AC",
        "g_cond_mtd: W/O": config["g_cond_mtd"] == "W/O" and method != "W/O",
    }
    for variant, clash in clashes.items():
        if clash and with_discriminator:
            raise unsupported(TOOL, f"{variant} together with d_cond_mtd: {method}", of_discriminator=True)


def _as_tables(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its SNGAN has a linear map of a one-hot class, which is a table transposed, or else plain BN, a table of one."""
    tables = {}
    for key, tensor in weights.items():
        if plain := re.fullmatch(r"(.*\.norm\d)\.(weight|bias)", key):
            part = "gain" if plain[2] == "weight" else "bias"
            tables[f"{plain[1]}.{part}.weight"] = tensor[None] - (part == "gain") * 1.0
        elif mapped := re.fullmatch(r"(.*\.norm\d\.(?:gain|bias))\.(weight|u)", key):
            tables[key] = tensor.T if mapped[2] == "weight" else weights[f"{mapped[1]}.weight_v"]
        else:
            tables[key] = tensor
    return tables
