"""From settings to networks."""

from typing import Any

from torch import nn

from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings, NetworkSettings
from distgan.config.plugins import resolve
from distgan.core.errors import UserError
from distgan.models.discriminator import Discriminator, Trunk
from distgan.models.families import GENERATORS, HEADS, TRUNKS
from distgan.models.families.resizing import laid_out
from distgan.models.generator import Generator
from distgan.models.plain import Discriminators, PlainGenerator, copy_of
from distgan.models.spectral import weighted_layers


def build_generator(
    settings: GeneratorSettings, spec: DataSpec, initialise: bool = True, copy: bool = True
) -> Generator:
    """Pass `initialise=False` if weights will be loaded: orthogonal ones take seconds to draw.

    A module that the user has passed is copied, unless it is to be trained.
    """
    family, spec = resolve("generator.architecture", settings.architecture, GENERATORS), spec.for_networks()
    if not (isinstance(family, type) and issubclass(family, Generator)):
        return PlainGenerator(_plain("generator.architecture", family, settings.options, copy), settings, spec)
    generator = family(laid_out(settings, spec.size), spec)
    if initialise:
        _initialise(generator, settings)
    return generator


def build_discriminator(
    settings: DiscriminatorSettings, spec: DataSpec, initialise: bool = True, copy: bool = True
) -> nn.Module:
    trunk, spec = resolve("discriminator.architecture", settings.architecture, TRUNKS), spec.for_networks()
    if isinstance(trunk, type) and issubclass(trunk, Trunk):
        settings = laid_out(settings, spec.size)
        first: nn.Module = Discriminator(settings, spec, trunk, resolve("discriminator.head", settings.head, HEADS))
        if initialise:
            _initialise(first, settings)
    else:
        first = _plain("discriminator.architecture", trunk, settings.options, copy)
    key = "discriminator.others"
    others = [_plain(key, resolve(key, name, {}), {}, copy) for name in settings.others]
    return Discriminators([first, *others]) if others else first


def _plain(key: str, source: Any, options: dict[str, Any], copy: bool) -> nn.Module:
    if isinstance(source, nn.Module):
        return copy_of(source) if copy else source
    try:
        module = source(**options)
    except TypeError as error:
        raise UserError(f"{key} cannot be built from the options {options}: {error}.") from None
    if not isinstance(module, nn.Module):
        raise UserError(f"{key} must be a torch module, or a class or function that gives one.")
    return module


def _initialise(network: nn.Module, settings: NetworkSettings) -> None:
    for layer in weighted_layers(network):
        layer.initialise(settings.init)
