"""What each network pays for one micro-batch. These are the functions that get compiled."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from distgan.config.plugins import resolve
from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.models.discriminator import Discriminator, Verdict
from distgan.models.generator import Generator
from distgan.models.layers import upsample
from distgan.models.spectral import weighted_layers
from distgan.objectives.adversarial import LOSSES, AdversarialLoss
from distgan.objectives.augmentation import augment
from distgan.objectives.regularisers import gradient_penalty, lecam
from distgan.runtime.groups import Group

Labelled = tuple[Tensor, Tensor]
"""Images in [-1, 1] and their conditions."""

# Mirrorings and turns that are applied much more often than this show up in the samples (Karras et al., 2020).
MAX_GEOMETRY_PROBABILITY = 0.8


class Game:
    def __init__(
        self, generator: Generator, discriminator: Discriminator, settings: Settings, device: torch.device
    ) -> None:
        if "geometry" in settings.augment.policy and not settings.augment.adaptive:
            raise UserError("Applied always, `geometry` hides from D which way is up. Set augment.adaptive=true.")
        if settings.augment.adaptive and not settings.augment.policy:
            raise UserError("augment.adaptive has nothing to apply. Set augment.policy=color,translation,cutout.")
        if settings.loss.orthogonal and not weighted_layers(generator):
            raise UserError("loss.orthogonal acts on the layers of distgan.models.layers, and this generator has none.")
        self.generator, self.discriminator, self.settings = generator, discriminator, settings
        self.adversarial: AdversarialLoss = resolve("loss.adversarial", settings.loss.adversarial, LOSSES)()
        self.anchors = torch.zeros(2, device=device)
        self.probability = torch.full((), float(not settings.augment.adaptive), device=device)

    def state(self) -> dict[str, Tensor]:
        state = {"lecam_anchors": self.anchors}
        return state | {"augment_probability": self.probability} if self.settings.augment.adaptive else state

    def compile(self, compiler: Callable) -> None:
        for name in ("generate", "d_loss", "g_loss"):
            setattr(self, name, compiler(getattr(self, name)))

    def generate(self, z: Tensor, conditions: Tensor, group: Group) -> Tensor:
        return self.generator(z, conditions, group)

    def d_loss(
        self, real: Labelled, fake: Labelled, draws: Tensor, lecam_weight: Tensor, group: Group
    ) -> tuple[Tensor, Tensor]:
        """The loss, and a report: the adversarial loss, the mean real and fake logits, and D's overfitting."""
        on_fake, on_real = self._judge_together(fake, real, draws)
        loss = adversarial = self.adversarial.discriminator(on_real.logits, on_fake.logits)
        if on_real.extra is not None and on_fake.extra is not None:
            head, encode = self.discriminator.head, self.discriminator.encode
            loss = loss + head.loss(on_real.extra, encode(real[1]), "real", group)
            loss = loss + head.loss(on_fake.extra, encode(fake[1]), "fake", group)
        if self.settings.loss.lecam:
            loss = loss + lecam_weight * lecam(on_real.logits, on_fake.logits, self.anchors[0], self.anchors[1])
        margin = on_real.logits - on_fake.logits if self.adversarial.paired else on_real.logits
        report = torch.stack([adversarial, on_real.logits.mean(), on_fake.logits.mean(), margin.sign().mean()])
        return loss, report.detach()

    def g_loss(self, real: Labelled | None, fake: Labelled, draws: Tensor, group: Group) -> tuple[Tensor, Tensor]:
        """The loss, and a report of its adversarial part."""
        on_fake = self.discriminator.judge(*self._augment(fake, draws[:, 0]))
        with torch.no_grad():
            on_real = self.discriminator(*self._augment(real, draws[:, 1])) if real else on_fake.logits[:0]
        loss = adversarial = self.adversarial.generator(on_fake.logits, on_real)
        if on_fake.extra is not None:
            y = self.discriminator.encode(fake[1])
            loss = loss + self.discriminator.head.loss(on_fake.extra, y, "generator", group)
        return loss, adversarial.detach()[None]

    def penalty(self, batch: Labelled, draws: Tensor) -> Tensor:
        """Never compiled, because the compiler cannot differentiate twice."""
        images, conditions = self._augment(batch, draws)
        images = images.detach().requires_grad_()
        return gradient_penalty(self.discriminator(images, conditions), images)

    def observe(self, report: Tensor) -> None:
        """Follow the whole batch's report of a D step."""
        self.anchors.lerp_(report[1:3], 1 - self.settings.loss.lecam_decay)
        settings = self.settings.augment
        if settings.adaptive:
            pace = self.settings.train.batch_size / settings.ramp_images
            ceiling = MAX_GEOMETRY_PROBABILITY if "geometry" in settings.policy else 1
            self.probability.add_((report[3] - settings.target).sign(), alpha=pace).clamp_(0, ceiling)

    def _judge_together(self, fake: Labelled, real: Labelled, draws: Tensor) -> tuple[Verdict, Verdict]:
        both = torch.cat([fake[0], real[0]]), torch.cat([fake[1], real[1]])
        logits, extra = self.discriminator.judge(*self._augment(both, draws.transpose(0, 1).flatten(0, 1)))
        extras = (None, None) if extra is None else extra.chunk(2)
        on_fake, on_real = (Verdict(*half) for half in zip(logits.chunk(2), extras, strict=True))
        return on_fake, on_real

    def _augment(self, batch: Labelled, draws: Tensor) -> Labelled:
        images, conditions = batch
        policy = self.settings.augment.policy
        if policy and conditions.ndim == 4:  # a small image has to move with the large one
            enlarged = augment(upsample(upsample(conditions)), policy, draws, self.probability)
            conditions = F.avg_pool2d(enlarged, 4)
        return augment(images, policy, draws, self.probability), conditions
