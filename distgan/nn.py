"""The layers that can be used alone, in any torch model and training loop."""

from distgan.models.heads import ProjectionHead
from distgan.models.layers import Attention, Conv2d, Embedding, Linear
from distgan.models.normalisation import ConditionalBatchNorm2d

__all__ = ["Attention", "ConditionalBatchNorm2d", "Conv2d", "Embedding", "Linear", "ProjectionHead"]
