"""A discriminator is a trunk that makes features and a head that judges them, given the condition."""

from typing import ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.conditions.base import Kind
from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings
from distgan.core.errors import UserError
from distgan.models.backbone import Backbone
from distgan.models.conditioning import ConditionEncoder
from distgan.models.generator import last_draft
from distgan.runtime.groups import BatchGroup
from distgan.runtime.precision import full_precision, widen

Place = Literal["input", "middle"] | None
Role = Literal["real", "fake", "generator"]


class Verdict(NamedTuple):
    logits: Tensor
    """(N,), or (N, scales)."""
    extra: Tensor | None = None
    """(N, …), for the head's own loss."""
    tokens: Tensor | None = None
    """What `Trunk.tokens` gives."""


class Trunk(nn.Module):
    """An architecture subclasses this and sets the three attributes.

    A head joins `at_input` channels to the input of the first stage, and `at_middle` to that of stage len // 2.
    """

    stages: nn.ModuleList
    middle_width: int
    """Channels that reach the middle stage, without the joined ones."""
    width: int
    """Channels that leave the last stage."""
    projection: "ClassVar[type[Head] | None]" = None
    """The family's own form of the head `projection`, if it has one."""
    backbone: Backbone
    """If it has this frozen network, what that makes of the images goes to each stage, as a second argument."""
    takes_drafts = False
    """The first stage also takes all of a generator's drafts, (N, K, C, H, W), and not only the last."""

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, at_input: int, at_middle: int) -> None:
        super().__init__()

    def pool(self, x: Tensor) -> Tensor:
        """(N, width); or (N, scales, width), with the finest last, for the head to judge one by one."""
        return widen(F.relu(x)).sum((2, 3))

    def tokens(self, x: Tensor) -> Tensor | None:
        """A transformer's last tokens at the finest scale, (N, 1 + patches, width)."""
        return None


class Head(nn.Module):
    """A head subclasses this and writes `forward(features, y) -> Verdict`; y is the encoded condition."""

    kinds: ClassVar[tuple[str, ...]] = ("class", "none", "multilabel", "vector")
    """The conditions that it serves."""
    visits: ClassVar[Place] = None
    """Where in the trunk `visit` is called."""

    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: Trunk) -> None:
        super().__init__()

    @classmethod
    def variant(cls, kind: Kind, trunk: type[Trunk]) -> "type[Head]":
        """The class that does this head's work for a kind of condition and a trunk."""
        return cls

    @classmethod
    def joined_channels(cls, settings: DiscriminatorSettings, spec: DataSpec) -> int:
        return 0

    def visit(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
        """The map that the trunk goes on with, and a term to add to the logits."""
        raise NotImplementedError

    def loss(self, extra: Tensor, y: Tensor, role: Role, group: BatchGroup) -> Tensor:
        """Added to D's loss for its `real` and its `fake` images, and to the `generator`'s."""
        raise NotImplementedError


class Discriminator(nn.Module):
    def __init__(self, settings: DiscriminatorSettings, spec: DataSpec, trunk: type[Trunk], head: type[Head]) -> None:
        super().__init__()
        self.encode = ConditionEncoder(spec.condition)
        head = head.variant(self.encode.kind, trunk)
        if spec.condition.kind not in head.kinds:
            raise UserError(
                f"discriminator.head={settings.head} needs a condition of kind {' or '.join(head.kinds)}, and this "
                f"data has '{spec.condition.kind}'. The head `projection` serves every kind."
            )
        joined = head.joined_channels(settings, spec)
        self.joins_labels = joined > 0
        self.trunk = trunk(settings, spec, joined * (head.visits == "input"), joined * (head.visits == "middle"))
        self.has_backbone = isinstance(getattr(self.trunk, "backbone", None), Backbone)
        self.head = head(settings, spec, self.trunk)
        self.visited_stage = {"input": 0, "middle": len(self.trunk.stages) // 2, None: None}[head.visits]

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """The logits: (N,), or (N, scales) from a trunk with several."""
        images = images.flatten(1).view(images.shape)  # so that their gradient is contiguous, as a penalty may assume
        return self.judge(images, labels).logits

    def frozen_features(self, images: Tensor) -> Tensor | None:
        """No update changes them, so one pass can serve several calls of `judge`."""
        return self.trunk.backbone(last_draft(images)) if self.has_backbone else None

    def judge(self, images: Tensor, labels: Tensor, frozen: Tensor | None = None) -> Verdict:
        """The logits, and what the head's own loss needs."""
        y = self.encode(labels)
        features, term, tokens = self._through_trunk(images, y, frozen)
        with full_precision(features):
            if features.ndim == 2:
                logits, extra, *_ = self.head(features, y)
            else:
                scales = [self.head(each, y) for each in features.unbind(1)]
                logits, extra = torch.stack([each.logits for each in scales], 1), scales[-1].extra
        return Verdict(logits if term is None else logits + term, extra, tokens)

    def features(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """What the head sees, (N, width). Only a head that joins the labels to the trunk's maps needs them."""
        if labels is None and self.joins_labels:
            raise ValueError("This discriminator joins the labels to its feature maps: call features(images, labels).")
        features = self._through_trunk(images, None if labels is None else self.encode(labels))[0]
        return features if features.ndim == 2 else features[:, -1]

    def _through_trunk(
        self, images: Tensor, y: Tensor | None, frozen: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, term = images, None
        frozen = self.frozen_features(images) if frozen is None else frozen
        if not self.trunk.takes_drafts:
            x = last_draft(images).contiguous(memory_format=torch.channels_last)
        for index, stage in enumerate(self.trunk.stages):
            if index == self.visited_stage and y is not None:
                x, term = self.head.visit(x, y)
            x = stage(x) if frozen is None else stage(x, frozen)
        with full_precision(x):
            return self.trunk.pool(x), term, self.trunk.tokens(x)
