"""R3GAN and R3GAN2 against published sizes, the authors' numbers, and the plain form of their blocks."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from distgan.conditions import kind_of
from distgan.config.loading import load_settings
from distgan.data.loading.prior import ConditionPrior
from distgan.models.build import build_discriminator, build_generator
from distgan.models.families import bottlenecks
from distgan.models.families.r3gan2 import Normalised
from distgan.sampling.plans import make_plan
from tests.networks import advanced, float64, make_trainer, spec_of

FFHQ = "generator.width=96 generator.multipliers=8,4,2,1 discriminator.width=96 discriminator.multipliers=1,2,4,8"

# What R3GAN2's own code gives in float64 for `narrow_r3gan2`: two pixels, a norm, logits, losses, gradient norms.
AUTHORS = [
    0.0874611755,
    -0.361940818,
    57.3396615,
    -0.259223152,
    0.0490449647,
    -0.0755345481,
    -0.611463268,
    0.279479925,
    0.118567452,
    0.718557817,
    0.690015903,
    0.518823326,
    0.164183038,
]


def networks(preset, overrides, spec):
    settings = load_settings(preset, overrides.split())
    return build_generator(settings.generator, spec), build_discriminator(settings.discriminator, spec)


@pytest.mark.parametrize(
    "preset, overrides, size, channels, classes, counts",
    [
        ("r3gan-cifar10", "", 32, 3, 10, [20_781_952, 21_280_512]),
        ("r3gan-imagenet32", "", 32, 3, 1000, [82_914_304, 86_548_992]),
        ("r3gan-imagenet64", "", 64, 3, 1000, [103_570_432, 107_205_120]),
        ("r3gan-cifar10", FFHQ, 256, 3, 0, [23_057_952, 23_009_568]),
        ("r3gan2-cifar10", "", 32, 3, 10, [17_335_425, 17_720_832]),
        ("r3gan2-imagenet256", "", 32, 32, 1000, [17_413_633, 18_242_560]),
        ("r3gan2-m-imagenet256", "", 32, 32, 1000, [60_977_665, 63_748_096]),
    ],
)
def test_parameter_counts_are_the_published_ones(preset, overrides, size, channels, classes, counts):
    with torch.device("meta"):
        pair = networks(preset, overrides, spec_of("class" if classes else "none", size, channels, classes))
    assert [sum(value.numel() for value in network.parameters()) for network in pair] == counts


@pytest.mark.parametrize("side", [2, 7, 8])
def test_resampling_is_the_filter_with_zero_padding_and_has_its_derivatives(side):
    x = torch.randn(2, 3, side, side, dtype=torch.float64, requires_grad=True)
    taps = torch.tensor([1, 3, 3, 1], dtype=torch.float64)
    kernel = (torch.outer(taps, taps) / 64).expand(3, 1, 4, 4)
    assert_close(bottlenecks.downsample(x), F.conv2d(x, kernel, stride=2, padding=1, groups=3))
    assert_close(bottlenecks.upsample(x), F.conv_transpose2d(x, 4 * kernel, stride=2, padding=1, groups=3))
    for resample in (bottlenecks.downsample, bottlenecks.upsample):
        assert torch.autograd.gradcheck(resample, x, fast_mode=True)
        assert torch.autograd.gradgradcheck(resample, x, fast_mode=True)


def waves(shape, phase):
    return torch.sin(torch.arange(torch.Size(shape).numel()).square() * 0.37 + phase).view(shape)


def narrow_r3gan2():
    """With weights and inputs that a formula gives."""
    narrow = " ".join(f"{name}.width=8 {name}.group_width=4" for name in ("generator", "discriminator"))
    pair = networks("r3gan2-cifar10", narrow, spec_of(size=32))
    for network in pair:
        for phase, (_, value) in enumerate(sorted(network.named_parameters())):
            value.data = waves(value.shape, phase + 1)
    return *pair, waves((3, pair[0].z_dim), 0), waves((3, 3, 32, 32), 1), torch.arange(3)


def test_r3gan2_gives_the_authors_numbers():
    with float64():
        generator, discriminator, z, real, labels = narrow_r3gan2()
        fake = generator(z, labels)
        on_real, on_fake = discriminator(real.requires_grad_(), labels), discriminator(fake, labels)
        (slope,) = torch.autograd.grad(on_real.sum(), real, create_graph=True)
        d_loss = (F.softplus(on_fake - on_real) + slope.square().sum((1, 2, 3))).mean()
        g_loss = F.softplus(on_real - on_fake).mean()
        found = [fake[0, 0, 0, 0], fake[2, 1, 17, 5], fake.norm(), *on_real, *on_fake, d_loss, g_loss]
        for loss, network in ((d_loss, discriminator), (g_loss, generator)):
            gradients = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True)
            found.append(torch.nn.utils.get_total_norm(gradients))
    assert [value.item() for value in found] == pytest.approx(AUTHORS, rel=1e-6)


def test_truncation_leaves_r3gan2_s_maps_of_noise_alone():
    generator = narrow_r3gan2()[0]
    subsets = kind_of(generator.spec.condition).subsets(ConditionPrior.uniform(3))
    whole, cut = (
        make_plan(subsets, 4, 0, each, generator.noise_dim)[1:].noise([generator.z_dim]) for each in (None, 0.5)
    )
    assert cut[:, :64].abs().max() < 0.5 and torch.equal(cut[:, 64:], whole[:, 64:])


def test_r3gan2_s_stored_rows_stay_centred_and_of_unit_size():
    trainer = advanced(make_trainer("burn_in.images=0", config="r3gan2-cifar10"), 2)
    layers = [
        each
        for each in (*trainer.generator.modules(), *trainer.discriminator.modules())
        if isinstance(each, Normalised)
    ]
    for layer in layers:
        rows = layer.weight.detach().flatten(1)
        assert_close(rows.square().mean(1).sqrt(), torch.ones(len(rows)), rtol=0, atol=1e-3)
    assert sum(bool(layer.weight.flatten(1).mean(1).abs().max() > 1e-5) for layer in layers) == 2  # at the image


@pytest.mark.parametrize("preset", ["r3gan-cifar10", "r3gan2-cifar10"])
@pytest.mark.parametrize("kind, size, channels", [("none", 4, 16), ("vector", 25, 1), ("multilabel", 12, 3)])
def test_any_size_channels_and_condition_take_a_step(preset, kind, size, channels):
    changing = (
        "generator.multipliers=2,1",
        "discriminator.multipliers=1,2",
        "generator.depth=1",
        "discriminator.depth=1",
    )
    trainer = make_trainer(*changing, "augment.policy=ada-latent", config=preset, spec=spec_of(kind, size, channels))
    metrics = advanced(trainer).take_metrics()
    assert metrics["g_grad_norm"] > 0 and metrics["d_grad_norm"] > 0 and metrics["r1"] > 0
