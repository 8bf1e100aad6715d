"""From settings to networks."""

import torch
from torch import Tensor, nn

from distgan.conditions.image import FACTOR
from distgan.config.data import Condition, DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings, NetworkSettings
from distgan.config.plugins import resolve
from distgan.config.settings import Settings
from distgan.models import heads
from distgan.models.deep import DeepGenerator, DeepTrunk
from distgan.models.discriminator import Discriminator, Head, Trunk
from distgan.models.generator import Generator
from distgan.models.resnet import ResNetGenerator, ResNetTrunk
from distgan.models.spectral import weighted_layers
from distgan.models.superres import SuperResolutionGenerator, SuperResolutionTrunk

GENERATORS: dict[str, type[Generator]] = {
    "resnet": ResNetGenerator,
    "deep": DeepGenerator,
    "superres": SuperResolutionGenerator,
}
TRUNKS: dict[str, type[Trunk]] = {"resnet": ResNetTrunk, "deep": DeepTrunk, "superres": SuperResolutionTrunk}
HEADS: dict[str, type[Head]] = {
    "projection": heads.Projection,
    "concat-input": heads.InputConcatenation,
    "concat-hidden": heads.HiddenConcatenation,
    "acgan": heads.AuxiliaryClassifier,
    "reacgan": heads.RebootedClassifier,
    "adcgan": heads.DiscriminativeClassifier,
    "none": heads.Unconditional,
}


def model_spec(settings: Settings, data: DataSpec) -> DataSpec:
    """Super-resolution makes its condition from the image, whatever labels the data has."""
    spatial = settings.generator.architecture == "superres"
    return data.model_copy(update={"condition": Condition(kind="image")}) if spatial else data


def blank_conditions(spec: DataSpec, count: int) -> Tensor:
    if spec.condition.kind == "image":
        return torch.zeros(count, spec.channels, spec.size // FACTOR, spec.size // FACTOR)
    if spec.condition.kind in ("class", "none"):
        return torch.zeros(count, dtype=torch.int64)
    return torch.zeros(count, len(spec.condition.names))


def build_generator(settings: GeneratorSettings, spec: DataSpec, initialise: bool = True) -> Generator:
    """Pass `initialise=False` if weights will be loaded: orthogonal ones take seconds to draw."""
    generator = resolve("generator.architecture", settings.architecture, GENERATORS)(settings, spec)
    if initialise:
        _initialise(generator, settings)
    return generator


def build_discriminator(settings: DiscriminatorSettings, spec: DataSpec, initialise: bool = True) -> Discriminator:
    head = resolve("discriminator.head", settings.head, HEADS)
    if head is heads.Projection:
        head = {"none": heads.Unconditional, "image": heads.SpatialProjection}.get(spec.condition.kind, head)
    trunk = resolve("discriminator.architecture", settings.architecture, TRUNKS)
    discriminator = Discriminator(settings, spec, trunk, head)
    if initialise:
        _initialise(discriminator, settings)
    return discriminator


def _initialise(network: nn.Module, settings: NetworkSettings) -> None:
    for layer in weighted_layers(network):
        layer.initialise(settings.init)
