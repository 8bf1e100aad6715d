"""A frozen convolutional network from timm, whose feature maps a discriminator judges (Sauer et al., 2021)."""

import copy
import logging
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from distgan.core.errors import UserError, first_line
from distgan.core.pretrained import MODEL_FILES, backbone_folder
from distgan.models.layers import area_resize
from distgan.runs.folder import read_object

MAPS = 4  # the deepest ones, usually at strides 4 to 32


class Backbone(nn.Module):
    """From NCHW in [-1, 1] to all its maps in one row for each image, which can be joined and split as images are."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: str, side: int) -> None:
        super().__init__()
        self.side, device = side, torch.get_default_device()
        with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.no_grad():
            network, facts = _load(backbone_folder(model))
            probe = torch.randn(1, 3, side, side, dtype=next(network.parameters()).dtype)
            self.network = _folded(network, probe).requires_grad_(False)
            self.shapes = [tuple(each.shape[1:]) for each in self.network(probe)[-MAPS:]]
        self.network.to(device)
        self.register_buffer("mean", 2 * torch.tensor(facts["mean"]).view(3, 1, 1) - 1, persistent=False)
        self.register_buffer("std", 2 * torch.tensor(facts["std"]).view(3, 1, 1), persistent=False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        x = (_resized(images, self.side) - self.mean) / self.std  # which also makes three channels of one
        maps = self.network(x.contiguous(memory_format=torch.channels_last))[-MAPS:]
        return in_one_row(maps)


def in_one_row(maps: list[Tensor]) -> Tensor:
    return torch.cat([each.permute(0, 2, 3, 1).flatten(1) for each in maps], 1)


def as_maps(rows: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    parts = rows.split([channels * height * width for channels, height, width in shapes], 1)
    return [
        part.contiguous().view(len(rows), height, width, channels).permute(0, 3, 1, 2)
        for part, (channels, height, width) in zip(parts, shapes, strict=True)
    ]


def _resized(images: Tensor, side: int) -> Tensor:
    if images.shape[-1] > side:
        return area_resize(images, (side, side))
    return images if images.shape[-1] == side else F.interpolate(images, side, mode="bilinear")


def _load(folder: Path) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)  # of the classifier's weights, which go unused
    config = read_object(folder / MODEL_FILES[0])
    name, facts = config.get("architecture"), config.get("pretrained_cfg", {})
    if name not in timm.list_models() or not {"mean", "std"} <= facts.keys():
        raise UserError(f"'{folder}' holds no model of timm's. Name one such as those at hf.co/timm.")
    try:
        overlay = {"state_dict": load_file(folder / MODEL_FILES[1])}
        network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, features_only=True)
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"The weights in '{folder}' are damaged ({first_line(error)}). Download them again.") from None
    if getattr(network, "output_fmt", "NCHW") != "NCHW" or facts.get("fixed_input_size"):
        raise UserError(f"{name} cannot be discriminator.backbone. Name a convolutional network.")
    return network.eval(), facts


def _folded(network: nn.Module, probe: Tensor) -> nn.Module:
    """With each batch norm in the convolution that is listed before it, unless that changes what it computes."""
    folded = copy.deepcopy(network)
    for parent in list(folded.modules()):
        for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                if conv.out_channels != norm.num_features:
                    return network
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, getattr(norm, "act", nn.Identity()))  # timm's norms hold their activation
    ours, theirs = folded(probe)[-1], network(probe)[-1]
    return folded if (ours - theirs).norm() <= 1e-3 * theirs.norm() else network
