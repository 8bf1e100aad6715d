"""The ways to show a discriminator its condition. Each is written once, for all trunks."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.conditions import kind_of
from distgan.conditions.base import Kind
from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings
from distgan.models.discriminator import Head, Place, Role, Trunk, Verdict
from distgan.models.layers import Conv, Embedding, Linear, area_resize
from distgan.runtime.groups import BatchGroup
from distgan.runtime.precision import widen


def _projected(embedded: Tensor, features: Tensor, realness: Tensor) -> Tensor:
    """yᵀVφ(x) + ψ(φ(x)) (Miyato and Koyama, 2018)."""
    return (embedded * features).sum(1) + realness


class ProjectionHead(nn.Module):
    """`Projection` for a trunk and a loop of your own: logits (N,) from features (N, in_features) and labels."""

    def __init__(self, in_features: int, num_classes: int, bias: bool = True, spectral: bool = True) -> None:
        super().__init__()
        self.linear = Linear(in_features, 1, bias=bias, spectral=spectral)
        self.embedding = Embedding(num_classes, in_features, spectral=spectral)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return _projected(self.embedding(labels), features, self.linear(features)[:, 0])


class Unconditional(Head):
    """ψ(φ(x)), which the other heads add to."""

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__(settings, spec, trunk)
        self.linear = Linear(trunk.width, 1, settings, settings.head_bias)

    def realness(self, features: Tensor) -> Tensor:
        return self.linear(features)[:, 0]

    def forward(self, features: Tensor, y: Tensor) -> Verdict:
        return Verdict(self.realness(features))


class Projection(Unconditional):
    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__(settings, spec, trunk)
        self.embedding = Embedding(len(spec.condition.names), trunk.width, settings)

    @classmethod
    def variant(cls, kind: Kind, trunk: type[Trunk]) -> type[Head]:
        if cls is not Projection:
            return cls
        if kind.spatial and not (trunk.projection and "image" in trunk.projection.kinds):
            return SpatialProjection
        return trunk.projection or (cls if kind.names else Unconditional)

    def forward(self, features: Tensor, y: Tensor) -> Verdict:
        return Verdict(_projected(self.embedding(y), features, self.realness(features)))


class SpatialProjection(Unconditional):
    """The inner product of a small image with a map of its size from the trunk's middle."""

    kinds = ("image",)
    visits = "middle"

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__(settings, spec, trunk)
        self.to_image = Conv(trunk.middle_width, spec.channels, 3, settings)

    def visit(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
        projected = widen(self.to_image(x))
        if projected.shape != y.shape:  # a trunk other than `superres`
            projected = area_resize(projected, y.shape[2:])
        return x, (projected * y).sum((1, 2, 3)) / y[0].numel() ** 0.5


class HiddenConcatenation(Unconditional):
    """The embedded condition is tiled and joined to a map as further channels."""

    kinds = ("class", "multilabel", "vector", "image")
    visits: ClassVar[Place] = "middle"

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__(settings, spec, trunk)
        rows = len(spec.condition.names)
        self.embedding = Embedding(rows, self.joined_channels(settings, spec), settings) if rows else None

    @classmethod
    def joined_channels(cls, settings: DiscriminatorSettings, spec: DataSpec) -> int:
        if kind_of(spec.condition).spatial:
            return spec.channels
        return settings.head_width or (128 if cls.visits == "middle" else min(len(spec.condition.names), 128))

    def visit(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.embedding is None:
            joined = F.interpolate(y, x.shape[2:])
        else:
            joined = self.embedding(y)[..., None, None].expand(-1, -1, *x.shape[2:])
        return torch.cat([x, joined.to(x.dtype)], 1).contiguous(memory_format=torch.channels_last), None


class InputConcatenation(HiddenConcatenation):
    visits = "input"


class AuxiliaryClassifier(Unconditional):
    """AC-GAN (Odena et al., 2017): D learns to tell the condition of real images, and G to make it easy to tell."""

    kinds: ClassVar[tuple[str, ...]] = ("class", "multilabel", "vector")
    outputs_per_class = 1

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__(settings, spec, trunk)
        self.kind = kind_of(spec.condition)
        self.loss_weight = 1.0 if settings.head_weight is None else settings.head_weight
        self.classifier = Linear(trunk.width, len(spec.condition.names) * self.outputs_per_class, settings, bias=False)

    def forward(self, features: Tensor, y: Tensor) -> Verdict:
        return Verdict(self.realness(features), self.classifier(features))

    def loss(self, extra: Tensor, y: Tensor, role: Role, group: BatchGroup) -> Tensor:
        if role == "fake":
            return extra.new_zeros(())
        return self.loss_weight * self.kind.prediction_loss(extra, y)


class DiscriminativeClassifier(AuxiliaryClassifier):
    """ADC-GAN (Hou et al., 2022): the classifier has a real and a fake version of each class."""

    kinds = ("class",)
    outputs_per_class = 2

    def loss(self, extra: Tensor, y: Tensor, role: Role, group: BatchGroup) -> Tensor:
        as_real, as_fake = -(extra.log_softmax(1).unflatten(1, (-1, 2)) * y[..., None]).sum(1).mean(0)
        return self.loss_weight * {"real": as_real, "fake": as_fake, "generator": as_real - as_fake}[role]


class RebootedClassifier(Unconditional):
    """ReACGAN (Kang et al., 2021): an image is drawn to its class, and pushed from the others in its BN group."""

    kinds = ("class",)

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__(settings, spec, trunk)
        self.loss_weight = 0.5 if settings.head_weight is None else settings.head_weight
        self.margin, self.temperature = settings.margin, settings.temperature
        self.projector = Linear(trunk.width, settings.head_width or 512, settings)
        self.embedding = Embedding(len(spec.condition.names), settings.head_width or 512, settings)

    def forward(self, features: Tensor, y: Tensor) -> Verdict:
        pair = torch.stack([self.projector(features), self.embedding(y)], 1)
        return Verdict(self.realness(features), F.normalize(pair, dim=2))

    def loss(self, extra: Tensor, y: Tensor, role: Role, group: BatchGroup) -> Tensor:
        if role == "fake":
            return extra.new_zeros(())
        images, proxies = extra.unbind(1)

        def with_members(values: Tensor) -> Tensor:
            return (values.unflatten(0, (-1, group.share)) @ group.members(values).mT).flatten(0, 1)

        positive = ((images * proxies).sum(1) - self.margin).clamp_max(0) / self.temperature
        negatives = (with_members(images) - (1 - self.margin)).clamp_min(0) / self.temperature
        negatives = negatives.masked_fill(with_members(y) > 0, -torch.inf)
        return self.loss_weight * (torch.cat([positive[:, None], negatives], 1).logsumexp(1) - positive).mean()
