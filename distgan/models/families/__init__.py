"""The built-in architectures and heads. A new one is a file in this folder and a line here.

A class is imported when it is asked for, so `submit` can read these tables without torch.
"""

from collections import UserDict
from collections.abc import Collection
from enum import Enum
from pkgutil import resolve_name
from typing import Any, NamedTuple

from distgan.config.data import Condition, DataSpec
from distgan.config.settings import Settings


class Trait(Enum):
    DOUBLES = "has a stage for each doubling of the side"
    TOKENS = "works on patches; its generator makes drafts"
    BOTTLENECKS = "is built as R3GAN is: one width by default, z before the condition, and a head without a bias"
    ONE_SHAPE = "can be fine-tuned only at the size and channels that it was trained at"


class Family(NamedTuple):
    source: str
    reads: str = ""
    """Of the settings that only some families read, those that this one does. The others are refused with it."""
    condition: Condition | None = None
    """What a generator takes in place of the data's labels."""
    traits: Collection[Trait] = ()


class Registry(UserDict[str, Any]):
    """From a setting's value to a class."""

    def __getitem__(self, name: str) -> Any:
        return resolve_name(f"distgan.models.{self.data[name].source}")

    def has(self, name: str, trait: Trait) -> bool:
        """A plug-in has none."""
        return name in self.data and trait in self.data[name].traits

    def unread(self, name: str) -> dict[str, str]:
        """The settings that the family `name` ignores, each with the families that read it."""
        readers: dict[str, list[str]] = {}
        for other, family in self.data.items():
            for setting in family.reads.split():
                readers.setdefault(setting, []).append(other)
        return {setting: " or ".join(names) for setting, names in readers.items() if name not in names}


_WEIGHTS = "init spectral_norm spectral_eps"
_BATCH_NORMED = f"{_WEIGHTS} multipliers bn_eps output_bn_eps"
_BOTTLENECKS = "multipliers depth group_width"
_ATTENDING = "attention attention_stages"
_RESIDUAL_TRUNK = f"{_WEIGHTS} multipliers rectified_shortcut {_ATTENDING}"

_DOUBLING, _TOKENS, _R3GAN = [Trait.DOUBLES], [Trait.TOKENS], [Trait.DOUBLES, Trait.BOTTLENECKS]

GENERATORS = Registry(
    resnet=Family(
        "families.resnet:ResNetGenerator",
        f"{_BATCH_NORMED} {_ATTENDING} embedding split_z spectral_tables",
        traits=_DOUBLING,
    ),
    deep=Family(
        "families.deep:DeepGenerator",
        f"{_BATCH_NORMED} {_ATTENDING} embedding depth learned_shortcuts",
        traits=_DOUBLING,
    ),
    light=Family("families.light:LightGenerator", f"{_WEIGHTS} multipliers bn_eps embedding", traits=[Trait.ONE_SHAPE]),
    superres=Family("families.superres:SuperResolutionGenerator", _BATCH_NORMED, condition=Condition(kind="image")),
    light_superres=Family(
        "families.superres:LightSuperResolutionGenerator", f"{_WEIGHTS} depth", condition=Condition(kind="image")
    ),
    transformer=Family(
        "families.transformer.generator:TransformerGenerator", f"{_WEIGHTS} embedding depth patch", traits=_TOKENS
    ),
    r3gan=Family("families.r3gan:R3GANGenerator", f"{_BOTTLENECKS} embedding", traits=_R3GAN),
    r3gan2=Family("families.r3gan2:R3GAN2Generator", f"{_BOTTLENECKS} embedding", traits=_R3GAN),
)
TRUNKS = Registry(
    resnet=Family("families.resnet:ResNetTrunk", f"{_RESIDUAL_TRUNK} wide thin_first pool_to_4", traits=_DOUBLING),
    deep=Family("families.deep:DeepTrunk", f"{_RESIDUAL_TRUNK} pool_to_4 depth learned_shortcuts", traits=_DOUBLING),
    light=Family("families.light:LightTrunk", f"{_WEIGHTS} backbone backbone_size", traits=[Trait.ONE_SHAPE]),
    superres=Family("families.superres:SuperResolutionTrunk", f"{_RESIDUAL_TRUNK} wide thin_first"),
    transformer=Family(
        "families.transformer.discriminator:TransformerTrunk", f"{_WEIGHTS} depth patch", traits=_TOKENS
    ),
    r3gan=Family("families.r3gan:R3GANTrunk", _BOTTLENECKS, traits=_R3GAN),
    r3gan2=Family("families.r3gan2:R3GAN2Trunk", _BOTTLENECKS, traits=_R3GAN),
)
HEADS = Registry(
    {
        "projection": Family("heads:Projection"),
        "concat-input": Family("heads:InputConcatenation", "head_width"),
        "concat-hidden": Family("heads:HiddenConcatenation", "head_width"),
        "acgan": Family("heads:AuxiliaryClassifier", "head_weight"),
        "reacgan": Family("heads:RebootedClassifier", "head_width head_weight margin temperature"),
        "adcgan": Family("heads:DiscriminativeClassifier", "head_weight"),
        "none": Family("heads:Unconditional"),
    }
)


def own_condition(architecture: str) -> Condition | None:
    return GENERATORS.data[architecture].condition if architecture in GENERATORS else None


def model_spec(settings: Settings, data: DataSpec) -> DataSpec:
    """The data as the networks see it."""
    condition = own_condition(settings.generator.architecture) or data.condition
    return data.for_networks().model_copy(update={"condition": condition})
