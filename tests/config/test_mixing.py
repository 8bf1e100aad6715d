"""`train.micro_batch` changes no mathematics, or is refused."""

import pytest
from torch import nn

from distgan.core.errors import UserError
from distgan.models.discriminator import Head, Verdict
from distgan.models.families.resnet import ResNetGenerator
from distgan.models.normalisation import PlainBatchNorm
from tests.networks import make_trainer


class Plain(Head):
    def __init__(self, settings, spec, trunk):
        super().__init__(settings, spec, trunk)
        self.linear, self.norm = nn.Linear(trunk.width, 1), PlainBatchNorm(trunk.width, 1e-5)

    def forward(self, features, y):
        return Verdict(self.linear(self.mix(features))[:, 0])

    def mix(self, features):
        return features


class Deviation(Plain):
    def mix(self, features):
        return features + features.std(0).mean()


class Normalised(Plain):
    def mix(self, features):
        return self.norm(features[..., None, None]).flatten(1)


class Ungrouped(ResNetGenerator):
    def synthesise(self, z, y, group):
        return super().synthesise(z, y, None)


@pytest.mark.parametrize(
    "part", ["discriminator.head=:Deviation", "discriminator.head=:Normalised", "generator.architecture=:Ungrouped"]
)
def test_a_plug_in_that_mixes_samples_is_not_split_into_passes(part):
    with pytest.raises(UserError, match=f"your {part.partition('.')[0]}, train.micro_batch=2"):
        make_trainer(part.replace(":", f"{__name__}:"), "train.bn_group=2", "train.micro_batch=2")


def test_one_that_keeps_them_apart_is():
    assert (
        make_trainer(f"discriminator.head={__name__}:Plain", "train.bn_group=2", "train.micro_batch=2").plan.passes > 1
    )
