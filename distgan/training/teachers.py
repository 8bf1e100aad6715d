"""The pretrained networks that a model learns from, each with the judge whose scores that can flatter."""

from typing import Any

from distgan.config.settings import Settings
from distgan.core.pretrained import public_name
from distgan.models.families import TRUNKS, Trait
from distgan.snapshots.snapshot import open_snapshot


def aligns(settings: Settings) -> bool:
    return bool(settings.loss.alignment) and TRUNKS.has(settings.discriminator.architecture, Trait.TOKENS)


def teachers_of(settings: Settings, earlier: dict[str, Any]) -> dict[str, str]:
    """With those of the run's `earlier` start, or of the model that it fine-tunes."""
    source, d = settings.train.init_from, settings.discriminator
    teachers = dict(open_snapshot(source).config.teachers if source and not earlier else earlier.get("teachers", {}))
    if d.backbone and "backbone" not in TRUNKS.unread(d.architecture):
        teachers[public_name(d.backbone)] = "inception"  # timm's networks have learned ImageNet, as Inception has
    if aligns(settings):
        teachers[public_name(settings.loss.alignment_network)] = "dinov2"
    return teachers
