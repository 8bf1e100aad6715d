"""The built-in terms."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgan.core.errors import UserError
from distgan.models.discriminator import Discriminator, Role, Verdict
from distgan.models.plain import each_of
from distgan.models.spectral import as_matrix, weighted_layers
from distgan.objectives.terms import Pass, Statistics, Term
from distgan.runtime.precision import full_precision


class GradientPenalty(Term):
    """γ/2·|∇D|²: R1 on real images, R2 on fakes (Mescheder et al., 2018). The pass brings the gradient's length."""

    gamma: Tensor

    def __init__(self, gamma: Callable[[int], float], every: int, on_real: bool) -> None:
        super().__init__()
        self.schedule, self.every, self.on_real = gamma, every, on_real
        self.register_buffer("gamma", torch.tensor(gamma(0)), persistent=False)

    def begin_step(self, step: int) -> None:
        self.gamma.fill_(self.schedule(step))

    def forward(self, p: Pass) -> Tensor:
        return self.gamma / 2 * p.squared_gradients[self.on_real].mean()


class LeCam(Term):
    """Holds each side's logits near the other side's running mean (Tseng et al., 2021)."""

    anchors: Tensor
    applied: Tensor

    def __init__(self, weight: float, decay: float, start: int, discriminators: int) -> None:
        super().__init__()
        self.weight, self.decay, self.start = weight, decay, start
        self.register_buffer("anchors", torch.zeros(2, discriminators))
        self.register_buffer("applied", torch.zeros(()), persistent=False)

    def begin_step(self, step: int) -> None:
        self.applied.fill_(self.weight * (step >= self.start))

    def observe(self, statistics: Statistics) -> None:
        self.anchors.lerp_(torch.stack([statistics.real_logit, statistics.fake_logit]), 1 - self.decay)

    def forward(self, p: Pass) -> Tensor:
        gaps = [
            F.relu(real.logits - fake_anchor).square().mean() + F.relu(real_anchor - fake.logits).square().mean()
            for real, fake, (real_anchor, fake_anchor) in zip(p.on_real, p.on_fake, self.anchors.T, strict=True)
        ]
        return self.applied * torch.stack(gaps).mean()


class Orthogonal(Term):
    """½‖WWᵀ ⊙ (1 − I)‖² for each of G's weights but its embeddings (Brock et al., 2019)."""

    of_weights = True

    def __init__(self, weight: float, generator: nn.Module) -> None:
        super().__init__()
        self.weight = weight
        if not self.matrices(generator):
            raise UserError("loss.orthogonal acts on convolutions and linear layers, and this generator has none.")

    @staticmethod
    def matrices(generator: nn.Module) -> list[Tensor]:
        ours = [layer for layer in weighted_layers(generator) if layer is not getattr(generator, "embedding", None)]
        torchs = [layer for layer in generator.modules() if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)]
        return [as_matrix(weight) for layer in (*ours, *torchs) for weight in layer.parameters() if weight.ndim > 1]

    def forward(self, p: Pass) -> Tensor:
        penalties = []
        with full_precision(p.fake):
            for matrix in self.matrices(p.generator):
                gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix  # of equal norm
                penalties.append(gram.square().sum() - matrix.square().sum(1).square().sum())
        return self.weight / 2 * torch.stack(penalties).sum()


class HeadLoss(Term):
    """The loss that a head such as AC-GAN's has of its own. Only the first discriminator can have a head."""

    def __init__(self, of_generator: bool) -> None:
        super().__init__()
        self.of_generator = of_generator

    def forward(self, p: Pass) -> Tensor:
        discriminator = each_of(p.discriminator)[0]
        assert isinstance(discriminator, Discriminator)

        def loss(verdict: Verdict, labels: Tensor, role: Role) -> Tensor:
            if verdict.extra is None:
                return verdict.logits.new_zeros(())
            return discriminator.head.loss(verdict.extra, discriminator.encode(labels), role, p.group)

        if self.of_generator:
            return loss(p.on_fake[0], p.fake_labels, "generator")
        return loss(p.on_real[0], p.real_labels, "real") + loss(p.on_fake[0], p.fake_labels, "fake")
