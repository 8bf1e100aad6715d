import pytest
import torch
from torch.testing import assert_close

from distgan.config.loading import load_settings
from distgan.core.errors import UserError
from distgan.models.build import build_discriminator, build_generator
from distgan.runtime.groups import BatchGroup
from distgan.training.networks import describe
from tests.networks import spec_of

STUDIO = (
    *("generator.width=96", "generator.z_dim=80", "generator.split_z=true", "generator.embedding=128"),
    *("generator.attention=16", "discriminator.width=48", "discriminator.attention=16"),
)


@pytest.mark.parametrize(
    ("preset", "overrides", "counts"),
    [
        ("sngan-cifar10", (), "G 4,304,387, D 1,055,104"),
        ("sngan-imagenet128", (), "G 41,996,931, D 30,041,857"),
        ("biggan-cifar10", (), "G 4,304,387, D 4,207,361"),
        ("biggan-cifar10", STUDIO, "G 9,416,196, D 2,415,170"),
        ("biggan-imagenet128", (), "G 70,433,988, D 87,982,370"),
        ("biggan-imagenet256", (), "G 82,097,604, D 99,225,890"),
        ("biggan-imagenet512", (), "G 82,468,068, D 99,401,282"),
    ],
)
def test_presets_have_the_published_parameter_counts(preset, overrides, counts):
    settings = load_settings(preset, overrides)
    spec = spec_of(size=settings.data.size or 32, width=1000 if "imagenet" in preset else 10)
    assert counts in describe(settings, spec, 1)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [8, 28, 32, 48, 50, 64, 100, 512])
@pytest.mark.parametrize("preset", ["tiny", "biggan-imagenet128"])
def test_any_size_width_and_channel_count(preset, size, channels):
    settings = load_settings(preset, ["generator.width=3", "discriminator.width=1"])
    spec, labels = spec_of(size=size, channels=channels), torch.tensor([0, 2])
    generator = build_generator(settings.generator, spec)
    with torch.no_grad():
        images = generator(torch.randn(2, generator.z_dim), labels)
        logits = build_discriminator(settings.discriminator, spec)(images, labels)
    assert images.shape == (2, channels, size, size) and images.abs().max() <= 1
    assert logits.shape == (2,) and logits.isfinite().all()


def test_freezing_changes_no_image_and_does_not_outlive_its_weights():
    settings = load_settings("biggan-cifar10", ["generator.width=2"]).generator
    generator, other = (build_generator(settings, spec_of()).eval() for _ in range(2))
    z, labels = torch.randn(3, 128), torch.arange(3)
    expected = generator(z, labels)
    assert_close(generator.freeze()(z, labels), expected)
    generator.load_state_dict(other.state_dict())
    assert_close(generator(z, labels), other(z, labels))
    generator.train()(z, labels).sum().backward()
    assert generator.stem.weight.grad.abs().sum() > 0


def test_a_head_that_cannot_serve_the_condition_is_refused():
    settings = load_settings("tiny", ["discriminator.head=reacgan"]).discriminator
    with pytest.raises(UserError, match="reacgan needs a condition of kind class"):
        build_discriminator(settings, spec_of("vector"))


def test_a_generator_keeps_to_its_bn_group_where_the_batch_allows():
    settings = load_settings("tiny", ["generator.width=2", "generator.spectral_norm=false"]).generator
    generator, labels = build_generator(settings, spec_of()), torch.arange(4) % 3
    z = torch.randn(4, generator.z_dim)
    halves, odd = torch.cat([generator(z[:2], labels[:2]), generator(z[2:], labels[2:])]), generator(z[:3], labels[:3])
    generator.bn_group = BatchGroup(2)
    assert_close(generator(z, labels), halves)
    assert_close(generator(z[:3], labels[:3]), odd)
