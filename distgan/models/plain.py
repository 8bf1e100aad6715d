"""A user's plain torch modules as the two networks: `G(z, labels)` gives images, and `D(images, labels)` logits."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrizations import _SpectralNorm

from distgan.config.data import DataSpec
from distgan.config.model import GeneratorSettings
from distgan.core.errors import UserError
from distgan.models.discriminator import Discriminator, Verdict
from distgan.models.generator import Generator, last_draft
from distgan.runtime.groups import BatchGroup
from distgan.runtime.precision import widen

T = TypeVar("T", bound=nn.Module)


class PlainGenerator(Generator):
    """Lets sampling and scoring treat the module as any generator. Only `module` is trained and stored."""

    def __init__(self, module: nn.Module, settings: GeneratorSettings, spec: DataSpec) -> None:
        super().__init__(settings, spec)
        z_dim = getattr(module, "z_dim", None)
        if not isinstance(z_dim, int):
            raise UserError(
                f"{type(module).__name__} must say how long z is. Give it an attribute such as z_dim = 128."
            )
        self.module, self.z_dim = module, z_dim

    def forward(self, z: Tensor, labels: Tensor | None = None, group: BatchGroup | None = None) -> Tensor:
        if labels is None and not self.spec.condition.names:
            labels = z.new_zeros(len(z), dtype=torch.int64)
        return widen(self.module(z, labels))


class Discriminators(nn.ModuleList):
    """Several that judge the same images."""

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return joined([verdict(each, images, labels) for each in self])

    def features(self, *batch: Tensor) -> Tensor:
        """Those of the first."""
        return cast(Discriminator, self[0]).features(*batch)


def bare(generator: Generator) -> nn.Module:
    """The network as its author wrote it."""
    return generator.module if isinstance(generator, PlainGenerator) else generator


def each_of(discriminator: nn.Module) -> list[nn.Module]:
    return list(discriminator) if isinstance(discriminator, Discriminators) else [discriminator]


def plain_modules(generator: Generator, discriminator: nn.Module) -> list[nn.Module]:
    plain = [each for each in each_of(discriminator) if not isinstance(each, Discriminator)]
    return [generator.module, *plain] if isinstance(generator, PlainGenerator) else plain


def is_built_in(network: nn.Module) -> bool:
    """No code of a user's runs in it, so its samples are independent and it follows no Python values."""
    known = ("distgan.models.", "torch.nn.modules.")
    modules = (type(module).__module__ for module in network.modules())
    return isinstance(network, Discriminator) and all(name.startswith(known) for name in modules)


def verdict(discriminator: nn.Module, images: Tensor, labels: Tensor, frozen: Tensor | None = None) -> Verdict:
    if isinstance(discriminator, Discriminator):
        return discriminator.judge(images, labels, frozen)
    return Verdict(widen(discriminator(last_draft(images), labels)))


def joined(verdicts: list[Verdict]) -> Tensor:
    """The logits of several discriminators side by side."""
    if len(verdicts) == 1:
        return verdicts[0].logits
    return torch.cat([each.logits.reshape(len(each.logits), -1) for each in verdicts], 1)


def copy_of(network: T) -> T:
    """torch refuses to copy a tensor that has a history, such as the weight that its `spectral_norm` leaves."""
    values = (value for layer in network.modules() for value in vars(layer).values())
    detached = {id(value): value.detach() for value in values if torch.is_tensor(value) and value.grad_fn}
    return copy.deepcopy(network, detached)


@contextmanager
def torch_statistics_retaken(generator: Generator, stale: bool) -> Iterator[None]:
    """Freezes it. If they are `stale`, torch's batch norms and spectral norms start over in the passes within."""
    training = [layer for layer in generator.modules() if layer.training and stale]
    momenta = {layer: layer.momentum for layer in training if isinstance(layer, _BatchNorm)}
    generator.freeze()
    for layer in training:
        layer.training = layer in momenta or isinstance(layer, _SpectralNorm) or hasattr(layer, "weight_u")
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None
    yield
    for layer, momentum in momenta.items():
        layer.momentum = momentum
    generator.eval()
