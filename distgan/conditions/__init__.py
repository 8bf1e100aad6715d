"""What differs between the kinds of condition, with one class for each. Importing it loads no torch."""

from distgan.conditions.base import Kind, Unconditional
from distgan.conditions.kinds import Classes, Labels, SmallImage, Vector
from distgan.config.data import Condition

KINDS = {"none": Unconditional, "class": Classes, "multilabel": Labels, "vector": Vector, "image": SmallImage}


def kind_of(condition: Condition) -> Kind:
    return KINDS[condition.kind](condition.names)
