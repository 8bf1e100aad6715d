"""A network's loss is the adversarial one plus named terms. A term is a function of one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distgan.core.errors import UserError
from distgan.models.discriminator import Verdict
from distgan.models.plain import joined
from distgan.runtime.groups import BatchGroup


class Labelled(NamedTuple):
    images: Tensor
    """NCHW in [-1, 1]."""
    labels: Tensor


class Statistics(NamedTuple):
    """Means over a batch, with an entry for each discriminator."""

    d_loss: Tensor
    real_logit: Tensor
    fake_logit: Tensor
    real_sign: Tensor
    """How far D overfits: the mean sign of its real logits."""


@dataclass
class Pass:
    """One micro-batch on one rank. The images are as they were before augmentation, and the logits as after it."""

    real: Tensor
    real_labels: Tensor
    fake: Tensor
    """It carries a gradient to G only in G's pass."""
    drafts: Tensor
    """What D got: `fake`, or (N, K, C, H, W) from a generator that makes drafts, of which `fake` is the last."""
    fake_labels: Tensor
    z: Tensor
    generator: nn.Module
    discriminator: nn.Module
    on_real: list[Verdict]
    on_fake: list[Verdict]
    squared_gradients: dict[bool, Tensor]
    """|∇D|² at the real (True) or the fake images, for each discriminator and image, where R1 or R2 is due."""
    group: BatchGroup
    augmented: Callable[[Labelled, bool], Labelled]
    """Real (True) or fake images as D saw those of this pass."""
    seen_pixels: Callable[[], Tensor]
    """The real images, mirrored and shifted as D saw them. Latents have their pixels only for the alignment term."""
    _step: int

    @property
    def real_logits(self) -> Tensor:
        """G's pass has no need of them, so there they cost a call of D."""
        if self.on_real:
            return joined(self.on_real)
        with torch.no_grad():
            return self.discriminator(*self.augmented(Labelled(self.real, self.real_labels), True))

    @property
    def fake_logits(self) -> Tensor:
        return joined(self.on_fake)

    @property
    def step(self) -> int:
        """How many steps are finished."""
        if torch.compiler.is_compiling():
            torch._dynamo.graph_break("it reads `step`")  # compiled code would keep one value
        return self._step


class Term(nn.Module):
    """Subclass this for a term that has a schedule or a state. Its buffers are saved, and its parameters trained."""

    every = 1
    """It applies at every so many steps, scaled up to match."""
    differentiates = False
    """It calls `torch.autograd.grad`. So it is never compiled, and gets a backward pass of its own to save memory."""
    of_weights = False
    """It reads no images, so once serves for all passes of an update."""
    reads_reals = False
    """G's pass has real images only if one of its terms says this. A term of your own always gets them."""

    def forward(self, p: Pass) -> Tensor:
        raise NotImplementedError

    def begin_step(self, step: int) -> None:
        """Runs in Python before each step, also where the step is compiled. Write a schedule into a buffer here."""

    def observe(self, statistics: Statistics) -> None:
        """Follows each update of D, with the means over all ranks."""


class FunctionTerm(Term):
    def __init__(self, function: Callable[[Pass], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, p: Pass) -> Tensor:
        return self.function(p)


def as_scalar(name: str, value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Real | np.ndarray) and np.asarray(value).size == 1:  # as from a term that skips a step
        return like.new_full((), np.asarray(value).item())
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise UserError(f"The term '{name}' gave {found}. It must give a scalar, such as a mean over the batch.")
    return value.reshape(()).to(like)
