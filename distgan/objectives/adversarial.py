"""The adversarial losses. Each takes one discriminator's logits, flattened, and gives a mean."""

import torch.nn.functional as F
from torch import Tensor


class AdversarialLoss:
    paired = False
    """Fake i has the condition of real image i, and `generator` gets the real logits too."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        raise NotImplementedError

    def generator(self, fake: Tensor, real: Tensor) -> Tensor:
        """`real` is empty unless the loss is paired."""
        raise NotImplementedError


class Hinge(AdversarialLoss):
    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return F.relu(1 - real).mean() + F.relu(1 + fake).mean()

    def generator(self, fake: Tensor, real: Tensor) -> Tensor:
        return -fake.mean()


class Softplus(AdversarialLoss):
    """Cross-entropy on a sigmoid, in the form that stays finite for any logit."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return F.softplus(-real).mean() + F.softplus(fake).mean()

    def generator(self, fake: Tensor, real: Tensor) -> Tensor:
        return F.softplus(-fake).mean()


class Relativistic(AdversarialLoss):
    """Each image is judged against its partner (Jolicoeur-Martineau, 2019)."""

    paired = True

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return F.softplus(fake - real).mean()

    def generator(self, fake: Tensor, real: Tensor) -> Tensor:
        return F.softplus(real - fake).mean()


LOSSES: dict[str, type[AdversarialLoss]] = {"hinge": Hinge, "softplus": Softplus, "relativistic": Relativistic}
