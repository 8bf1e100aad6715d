import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from distgan.config.model import DiscriminatorSettings
from distgan.models.build import build_discriminator
from distgan.models.discriminator import Discriminator, Trunk
from distgan.models.heads import Projection
from distgan.objectives.adversarial import Softplus
from distgan.runtime.groups import BatchGroup
from tests.networks import spec_of

LABELS = torch.tensor([0, 1, 2, 0, 0, 1])
ONE_HOT = F.one_hot(LABELS).float()


def judged(head, kind="class", conditions=LABELS, **more):
    """A discriminator, its verdict, and the inputs of its stages followed by the features."""
    torch.manual_seed(0)
    settings = DiscriminatorSettings(width=2, head=head, spectral_norm=False, **more)
    discriminator, seen = build_discriminator(settings, spec_of(kind, size=32)), []
    for module in (*discriminator.trunk.stages, discriminator.head):
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return discriminator.head, discriminator.judge(torch.randn(6, 3, 32, 32), conditions), seen


def test_projection():
    head, verdict, seen = judged("projection")
    expected = [head.embedding.weight[y] @ phi + head.linear(phi)[0] for phi, y in zip(seen[-1], LABELS, strict=True)]
    assert_close(verdict.logits, torch.stack(expected))


def test_spatial_projection():
    small = torch.randn(6, 3, 8, 8)
    head, verdict, seen = judged("projection", "image", small, architecture="superres")
    projected = F.conv2d(seen[4], head.to_image.weight, head.to_image.bias, padding=1)
    assert_close(verdict.logits, (projected * small).sum((1, 2, 3)) / math.sqrt(192) + head.linear(seen[-1])[:, 0])


@pytest.mark.parametrize(("name", "stage", "width"), [("concat-input", 0, 3), ("concat-hidden", 2, 128)])
def test_concatenations_tile_the_embedding(name, stage, width):
    head, verdict, seen = judged(name)
    joined = seen[stage][:, -width:]
    assert_close(joined, head.embedding.weight[LABELS][..., None, None].expand_as(joined))
    assert_close(verdict.logits, head.linear(seen[-1])[:, 0])


def test_acgan():
    head, verdict, seen = judged("acgan", head_weight=0.3)
    expected = -0.3 * (seen[-1] @ head.classifier.weight.T).softmax(1)[range(6), LABELS].log().mean()
    losses = [head.loss(verdict.extra, ONE_HOT, role, BatchGroup(6)) for role in ("real", "generator", "fake")]
    assert_close(losses, [expected, expected, torch.zeros(())])


def test_adcgan():
    head, verdict, _ = judged("adcgan")
    as_real, as_fake = (F.cross_entropy(verdict.extra, 2 * LABELS + fake) for fake in (0, 1))
    losses = [head.loss(verdict.extra, ONE_HOT, role, BatchGroup(6)) for role in ("real", "fake", "generator")]
    assert_close(losses, [as_real, as_fake, as_real - as_fake])


@pytest.mark.parametrize("group", [6, 3])
def test_reacgan(group):
    head, verdict, seen = judged("reacgan", head_width=5)
    f, v = F.normalize(head.projector(seen[-1])).detach(), F.normalize(head.embedding.weight).detach()
    terms = []
    for i, y in enumerate(LABELS):
        others = [j for j in range(6) if LABELS[j] != y and j // group == i // group]
        positive = math.exp(min(f[i] @ v[y] - 0.98, 0) / 0.5)
        terms.append(-math.log(positive / (positive + sum(math.exp(max(f[i] @ f[j] - 0.02, 0) / 0.5) for j in others))))
    assert head.loss(verdict.extra, ONE_HOT, "real", BatchGroup(group)).item() == pytest.approx(0.5 * sum(terms) / 6)


class PointTrunk(Trunk):
    """A small network on points, which come as 1×1 images."""

    def __init__(self, settings, spec, at_input, at_middle):
        super().__init__(settings, spec, at_input, at_middle)
        self.width = 48
        self.stages = nn.ModuleList([nn.Conv2d(spec.channels, 48, 1), nn.SiLU(), nn.Conv2d(48, 48, 1)])


def error_of_the_learned_ratio(spec, real, fake, log_ratio):
    """The RMS error over the RMS of the true log density ratio."""
    torch.manual_seed(0)
    discriminator = Discriminator(DiscriminatorSettings(spectral_norm=False), spec, PointTrunk, Projection)
    for layer in (discriminator.head.linear, discriminator.head.embedding):
        layer.initialise("normal")
    optimiser = torch.optim.Adam(discriminator.parameters())
    for step in range(500):
        optimiser.param_groups[0]["lr"] = 1e-2 * (1 - step / 500)
        logits = [discriminator(x[..., None, None], y) for x, y in (real(1024), fake(1024))]
        optimiser.zero_grad()
        Softplus().discriminator(*logits).backward()
        optimiser.step()
    x, y = (torch.cat(parts) for parts in zip(real(2000), fake(2000), strict=True))
    truth = log_ratio(x, y)
    return ((discriminator(x[..., None, None], y) - truth).norm() / truth.norm()).item()


def test_the_projection_head_recovers_the_density_ratio_of_class_mixtures():
    means = {"real": torch.eye(3), "fake": torch.eye(3).roll(1, 0) * 0.6}
    shares = {"real": torch.tensor([0.5, 0.3, 0.2]), "fake": torch.full((3,), 1 / 3)}

    def sampler(side):
        def draw(count):
            y = torch.multinomial(shares[side], count, replacement=True)
            return means[side][y] + torch.randn(count, 3), y

        return draw

    def log_density(side, x, y):
        return shares[side][y].log() - (x - means[side][y]).square().sum(1) / 2

    def log_ratio(x, y):
        return log_density("real", x, y) - log_density("fake", x, y)

    assert error_of_the_learned_ratio(spec_of(), sampler("real"), sampler("fake"), log_ratio) < 0.06


def test_the_projection_head_recovers_the_density_ratio_with_a_continuous_condition():
    """y given x is Gaussian, with one variance on both sides and means that differ."""
    centres = {"real": 0.0, "fake": 0.3}
    means = {"real": lambda x: x[:, :1].sin(), "fake": lambda x: 0.5 * x[:, 1:2]}

    def sampler(side):
        def draw(count):
            x = centres[side] + torch.randn(count, 3)
            return x, means[side](x) + torch.randn(count, 1)

        return draw

    def log_density(side, x, y):
        joint = torch.cat([x - centres[side], y - means[side](x)], 1)
        return MultivariateNormal(torch.zeros(4), torch.eye(4)).log_prob(joint)

    def log_ratio(x, y):
        return log_density("real", x, y) - log_density("fake", x, y)

    assert error_of_the_learned_ratio(spec_of("vector", width=1), sampler("real"), sampler("fake"), log_ratio) < 0.1


@pytest.mark.parametrize("head", ["projection", "concat-hidden"])
def test_features_are_what_the_head_judges(head):
    discriminator = build_discriminator(DiscriminatorSettings(width=2, head=head), spec_of()).eval()
    images, seen = torch.randn(6, 3, 16, 16), []
    discriminator.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert discriminator(images, LABELS).shape == (6,)
    assert_close(discriminator.features(images, LABELS), seen[0])
    if head == "projection":
        assert_close(discriminator.features(images), seen[0])
    else:
        with pytest.raises(ValueError, match=r"features\(images, labels\)"):
            discriminator.features(images)
