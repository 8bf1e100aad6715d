import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from distgan.config.data import DataSpec
from distgan.config.model import DiscriminatorSettings, GeneratorSettings
from distgan.core.errors import UserError
from distgan.models.build import build_discriminator, build_generator
from tests.networks import spec_of


def networks(spec, width=16, depth=4, d_depth=2, head="projection", initialise=True, **more):
    shared = {"architecture": "transformer", "width": width, "spectral_norm": False, "init": "glorot", **more}
    return (
        build_generator(GeneratorSettings(**shared, depth=depth, z_dim=64, embedding=64), spec, initialise),
        build_discriminator(DiscriminatorSettings(**shared, depth=d_depth, head=head), spec, initialise),
    )


def spec_with(channels, size, kind="class", classes=3):
    return DataSpec.model_construct(size=size, channels=channels, condition=spec_of(kind, width=classes).condition)


def count(network):
    return sum(value.numel() for value in network.parameters())


def test_the_sizes_are_those_published_for_cat():
    spec = spec_with(4, 32, classes=1000)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        medium, base = networks(spec, 768, 24, 12, initialise=False)
        medium(torch.zeros(1, 64), torch.zeros(1, dtype=torch.int64))
        huge, _ = networks(spec, 1280, 32, initialise=False)
    assert (round(count(medium) / 1e6), round(counter.get_total_flops() / 2e9)) == (261, 46)
    assert round(count(huge) / 1e6) == 960
    assert count(base) == 97_103_872  # GAT-B/2's D, for one latent at a time and with four tokens and scales


@torch.no_grad()
def test_drafts_and_logits_equal_those_of_gats_code():
    """It got these weights, without G's shifts. Its D ran once for each scale, with that scale's embedding added."""
    generator, discriminator = networks(spec_with(4, 16), width=48)
    for network in (generator, discriminator):
        for index, (name, value) in enumerate(sorted(network.named_parameters())):
            wave = (torch.arange(value.numel(), dtype=torch.float64) ** 2 % 1009 * 0.37 + index).sin().view(value.shape)
            value.copy_(wave * (100 if "mapping" in name else 1) * (value.shape[-1] ** -0.5 if value.ndim > 1 else 1))
            if "modulation" in name:
                value.unflatten(0, (-1, 48))[1::3] = 0
    z, labels = 8 * torch.nn.functional.normalize(torch.arange(128.0).view(2, 64).cos()), torch.tensor([2, 0])
    drafts = generator.drafts(z, labels)
    assert drafts[1, :, 2, 5, 11].tolist() == pytest.approx([0.57250, -0.84462, -0.80422, 1.14142], abs=1e-4)
    expected = [[-47.97616, -47.44275, -46.78653, -46.41658], [-48.28842, -47.69924, -47.07352, -46.71321]]
    assert_close(discriminator(drafts, labels), torch.tensor(expected), rtol=0, atol=2e-4)
    assert_close(generator(z, labels), drafts[:, -1])


def test_each_logit_depends_on_one_draft_and_an_image_stands_for_all_four():
    _, discriminator = networks(spec_of())
    drafts, labels = torch.randn(2, 4, 3, 16, 16), torch.arange(2)
    slopes = torch.autograd.functional.jacobian(lambda each: discriminator(each, labels)[0], drafts)
    assert torch.equal(slopes[:, 0].flatten(2).any(2), torch.eye(4, dtype=torch.bool)) and not slopes[:, 1].any()
    assert_close(discriminator(drafts[:, 0], labels), discriminator(drafts[:, :1].expand_as(drafts), labels))


@pytest.mark.parametrize(
    ("size", "channels", "kind", "shape", "scales"),
    [
        (4, 32, "class", {"width": 1, "depth": 1}, 2),
        (7, 4, "none", {"width": 50, "depth": 3, "d_depth": 5}, 3),
        (28, 1, "vector", {"patch": 3, "depth": 6}, 4),
        (100, 3, "multilabel", {"head": "acgan", "spectral_norm": True}, 4),
        (8, 3, "class", {"patch": 16, "head": "none"}, 1),
    ],
)
def test_any_side_channel_count_condition_and_shape(size, channels, kind, shape, scales):
    spec = spec_with(channels, size, kind)
    generator, discriminator = networks(spec, **shape)
    labels = torch.zeros(2, dtype=torch.int64) if kind in ("class", "none") else torch.rand(2, 3)
    z = torch.randn(2, 64)
    images, logits = generator(z, labels), discriminator(generator.drafts(z, labels), labels)
    assert images.shape == (2, channels, size, size) and images.is_contiguous() and logits.shape == (2, scales)
    assert discriminator.features(images).shape == (2, shape.get("width", 16))
    logits.sum().backward()
    assert all(value.grad.isfinite().all() for value in generator.parameters())


def test_the_length_of_a_vector_matters_and_one_at_the_mean_is_judged():
    generator, discriminator = networks(spec_of("vector", width=1))
    z, mean = torch.randn(1, 64).expand(2, -1), torch.full((2, 1), 0.5)
    images = generator(z, torch.tensor([[0.8], [1.1]]))
    assert (images[0] - images[1]).abs().mean() > 1e-3
    assert discriminator(torch.randn_like(images), mean).diff(dim=0).all()


@pytest.mark.parametrize(("head", "kind"), [("concat-input", "class"), ("projection", "image")])
def test_what_needs_feature_maps_is_refused(head, kind):
    with pytest.raises(UserError, match="has no feature maps"):
        build_discriminator(DiscriminatorSettings(architecture="transformer", head=head), spec_of(kind))
