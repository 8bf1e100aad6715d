"""BigGAN-deep. Its numbers are checked against BigGAN-PyTorch's in tests/importers."""

import pytest
import torch

from distgan.config.data import Condition, DataSpec
from distgan.config.loading import load_settings
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.models.build import build_discriminator, build_generator


def spec_of(size, classes):
    return DataSpec(size=size, channels=3, condition=Condition(kind="class", names=tuple(map(str, range(classes)))))


def test_the_preset_has_compare_gans_parameter_counts():
    settings, spec = load_settings("biggan-deep-imagenet128"), spec_of(128, 1000)
    with torch.device("meta"):
        networks = (
            build_generator(settings.generator, spec, False),
            build_discriminator(settings.discriminator, spec, False),
        )
    assert [sum(p.numel() for p in network.parameters()) for network in networks] == [50_244_484, 34_590_210]


@pytest.mark.parametrize("head", ["projection", "concat-input", "concat-hidden"])
@pytest.mark.parametrize(("size", "depth", "learned"), [(8, 1, False), (50, 2, False), (32, 3, True)])
def test_every_parameter_learns_at_any_size_depth_and_head(head, size, depth, learned):
    torch.manual_seed(0)
    shared, spec = {"architecture": "deep", "width": 8, "depth": depth, "learned_shortcuts": learned}, spec_of(size, 3)
    generator = build_generator(GeneratorSettings(**shared), spec)
    discriminator = build_discriminator(DiscriminatorSettings(head=head, **shared), spec)
    images = generator(torch.randn(3, generator.z_dim), torch.arange(3))
    discriminator(images, torch.arange(3)).square().sum().backward()
    assert images.shape == (3, 3, size, size)
    for name, parameter in [*generator.named_parameters(), *discriminator.named_parameters()]:
        assert parameter.grad.isfinite().all() and (parameter.ndim == 1 or parameter.grad.any()), name
