"""From uint8 images to features, by a protocol."""

import pickle
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distgan.core.errors import UserError
from distgan.core.files import sha256_of
from distgan.evaluation import downloads
from distgan.evaluation.extractors import inception
from distgan.evaluation.extractors.clean_fid import CleanFidExtractor
from distgan.evaluation.extractors.resizing import resize
from distgan.evaluation.options import PROTOCOLS, Options
from distgan.models.dinov2 import Dinov2
from distgan.runtime.precision import plain_float32
from distgan.runtime.ranks import Runtime

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _read_state(path: Path) -> dict[str, Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, ValueError, LookupError, pickle.UnpicklingError):
        raise downloads.damaged_inception(path) from None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise downloads.damaged_inception(path)
    return state


class InceptionExtractor:
    CLASSES = 1008
    RAMP_SUM, RAMP_NORM = 408.9421, 16.53389  # of the 2015 network's features for the image arange(…) % 256

    def __init__(self, protocol: str, device: torch.device, precision: str) -> None:
        self.protocol, self.device = PROTOCOLS[protocol], device
        self.weights = downloads.find_inception()
        self.widths: dict[str, int] = {"inception": 2048, "spatial": 17 * 17 * inception.SPATIAL_CHANNELS}
        state = _read_state(self.weights.path)
        try:
            self.classifier: Tensor | None = state["fc.weight"].float() if "fc.weight" in state else None
            if self.classifier is not None and len(self.classifier) != self.CLASSES:
                raise self._other_network(f"its classifier has {len(self.classifier)} classes, not {self.CLASSES}")
            self.network = inception.Inception(state, device, DTYPES[precision])
            self.is_standard = self.weights.sha256 == downloads.INCEPTION_SHA256 or self._gives_known_answer()
        except KeyError as error:
            raise self._other_network(f"it lacks {error}") from None

    def prepare(self, images: Tensor) -> Tensor:
        resized = resize(images, inception.SIDE, self.protocol.filter)
        return resized.sub_(self.protocol.centre).div_(self.protocol.centre).expand(-1, 3, -1, -1)

    def __call__(self, prepared: Tensor) -> dict[str, Tensor]:
        pooled, spatial = self.network(prepared)
        return {"inception": pooled, "spatial": spatial}

    def _gives_known_answer(self) -> bool:
        ramp = (torch.arange(3 * inception.SIDE**2, device=self.device) % 256).view(1, 3, inception.SIDE, -1)
        with plain_float32(self.device):
            features = self.network((ramp - 128) / 128)[0]
        if not features.isfinite().all():
            raise self._other_network("its features are not finite")
        tolerance = 1e-4 if self.network.dtype == torch.float32 else 5e-2
        ratios = (features.sum() / self.RAMP_SUM, features.norm() / self.RAMP_NORM)
        return all(abs(ratio - 1) < tolerance for ratio in ratios)

    def _other_network(self, reason: str) -> UserError:
        return UserError(
            f"'{self.weights.path}' is not the 2015 Inception that FID is defined with: {reason}. "
            f"torchvision's and timm's inception_v3 are another network. {downloads.GET_INCEPTION}"
        )


class Dinov2Extractor:
    """The class token, from 8-bit bicubic 224 × 224 with ImageNet's normalisation, whatever the protocol."""

    def __init__(self, device: torch.device, precision: str) -> None:
        self.weights = downloads.find_dinov2()
        folder = self.weights.path.parent
        self.network = Dinov2(folder).to(device)
        self.network.model.to(DTYPES[precision])
        self.config_sha256 = sha256_of(folder / "config.json")
        self.widths: dict[str, int] = {"dinov2": self.network.width}

    def prepare(self, images: Tensor) -> Tensor:
        return resize(images, Dinov2.SIDE, "bicubic", rounded=True).expand(-1, 3, -1, -1)

    def __call__(self, prepared: Tensor) -> dict[str, Tensor]:
        return {"dinov2": self.network(prepared)[:, 0].float()}


class Extractors:
    """The networks that some `needs` of metrics call for, and no others."""

    def __init__(self, needs: frozenset[str], options: Options, runtime: Runtime) -> None:
        self.options, self.runtime, self.device = options, runtime, runtime.device
        protocol, device, precision = options.protocol_name, runtime.device, options.precision
        self.inception = InceptionExtractor(protocol, device, precision) if needs - {"dinov2"} else None
        dinov2 = Dinov2Extractor(device, precision) if "dinov2" in needs else None
        named = {name: net for name, net in (("inception", self.inception), ("dinov2", dinov2)) if net}
        self.config_sha256 = dinov2.config_sha256 if dinov2 else None
        self.hashes = {name: network.weights.sha256 for name, network in named.items()}
        self.made_by = {"protocol": protocol, "weights": self.hashes, "precision": precision}
        self.networks: list[Any] = list(named.values())
        if self.inception and "clean_fid" in needs:
            self.networks.append(CleanFidExtractor(_read_state(self.inception.weights.path), protocol, device))
        self.widths = {space: width for network in self.networks for space, width in network.widths.items()}

    def __call__(self, groups: list[Tensor], spaces: Collection[str]) -> dict[str, Tensor]:
        """One batch, as groups of uint8 NCHW images that may differ in size and channels."""
        features: dict[str, Tensor] = {}
        groups = [group.to(self.device, non_blocking=True) for group in groups]
        for network in self.networks:
            if network.widths.keys().isdisjoint(spaces):
                continue
            with plain_float32(self.device):
                prepared = torch.cat([network.prepare(group) for group in groups])
            with plain_float32(self.device, tf32=self.options.precision == "tf32"):
                features |= network(prepared)
        return features
