"""What each network pays for one micro-batch, with no thought of ranks or optimisers."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from distgan.config.plugins import resolve
from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.models.discriminator import Discriminator, Verdict
from distgan.models.generator import Generator, last_draft
from distgan.models.plain import bare, each_of, is_built_in, verdict
from distgan.objectives.adversarial import LOSSES, AdversarialLoss
from distgan.objectives.augmentation import Augmentation
from distgan.objectives.input_gradients import InputGradient
from distgan.objectives.registry import build_terms
from distgan.objectives.terms import Labelled, Pass, Statistics, Term, as_scalar
from distgan.runtime.groups import BatchGroup
from distgan.runtime.pullbacks import PulledBack

_NO_GRADIENT = re.compile("require grad|used in the graph|double backward")


class Judged(NamedTuple):
    loss: Tensor
    """The adversarial one."""
    means: Tensor
    """For the log."""
    on_real: list[Verdict]
    on_fake: list[Verdict]
    squared_gradients: dict[bool, Tensor]


class Objective:
    """`draws` are the random numbers of the augmentation, (N, 2, …): for each fake, and for its real partner."""

    channels_last = True
    """Of the images and the weights. It is faster, but a user's code may call `view`, which it breaks."""

    def __init__(
        self, generator: Generator, discriminator: nn.Module, settings: Settings, device: torch.device
    ) -> None:
        self.generator, self.discriminator, self.settings = generator, discriminator, settings
        adversarial = resolve("loss.adversarial", settings.loss.adversarial, LOSSES)
        self.adversarial: AdversarialLoss = adversarial() if isinstance(adversarial, type) else adversarial
        self.augment = Augmentation(settings.augment, settings.train.batch_size).to(device)
        self.d_terms, self.g_terms = build_terms(settings, generator, discriminator)
        for term in self.terms.values():
            term.to(device)
        through = settings.loss.penalty_at == "original"
        self.input_gradients = [PulledBack(InputGradient(d, self.augment, through)) for d in each_of(discriminator)]
        self.compiled_terms: dict[str, Callable[[Pass], Tensor]] = {}

    @property
    def terms(self) -> dict[str, Term]:
        return self.d_terms | self.g_terms

    @property
    def own_terms(self) -> list[str]:
        return [*self.settings.loss.d_terms, *self.settings.loss.g_terms]

    @property
    def g_reads_reals(self) -> bool:
        return bool(self.adversarial.paired or self.own_terms or any(t.reads_reals for t in self.g_terms.values()))

    @property
    def _first(self) -> Any:
        return each_of(self.discriminator)[0]

    def generate(self, z: Tensor, labels: Tensor, group: BatchGroup) -> Tensor:
        return self._laid_out(self.generator.drafts(z, labels, group))

    def frozen_features(self, batch: Labelled, draws: Tensor) -> Tensor | None:
        """Of the first discriminator's backbone, which alone can have one."""
        if not (isinstance(self._first, Discriminator) and self._first.has_backbone):
            return None
        return self._first.frozen_features(self.augmented(batch, draws).images)

    def d_loss(self, real: Labelled, fake: Labelled, draws: Tensor, frozen: Tensor | None = None) -> Judged:
        """Several discriminators, and several logits of one, count by their mean. `frozen` belongs to the fakes."""
        both = self.augmented(*_joined(real, fake, draws))
        if frozen is not None:
            frozen = torch.cat([frozen, self._first.frozen_features(both.images[len(frozen) :])])
        on_fake, on_real = zip(*(_halves(each, both, frozen) for each in each_of(self.discriminator)), strict=True)
        return self._d_judged(list(on_real), list(on_fake), {})

    def penalised_d_loss(
        self, sides: Collection[bool], noise: Tensor | None, real: Labelled, fake: Labelled, draws: Tensor
    ) -> Judged:
        """`d_loss`, with |∇D|² at the real (True) or the fake images or both. Given `noise`, that is an estimate."""
        if len(sides) == 2 and noise is None and all(map(is_built_in, each_of(self.discriminator))):
            on_both, lengths = self._with_squared_gradients(*_joined(real, fake, draws))
            on_fake, on_real = zip(*map(_split, on_both), strict=True)
            return self._d_judged(
                list(on_real), list(on_fake), dict(zip((False, True), lengths.chunk(2, 1), strict=True))
            )
        verdicts, squares = {}, {}
        for is_real, batch in ((True, _against_each_draft(real, fake)), (False, fake)):
            own_draws = draws[:, int(is_real)]
            if is_real not in sides:
                verdicts[is_real] = self.verdicts(batch, own_draws)
            elif noise is not None:
                verdicts[is_real], squares[is_real] = self.differences(batch, own_draws, noise)
            else:
                verdicts[is_real], squares[is_real] = self._with_squared_gradients(batch, own_draws)
        return self._d_judged(verdicts[True], verdicts[False], squares)

    def _with_squared_gradients(self, batch: Labelled, draws: Tensor) -> tuple[list[Verdict], Tensor]:
        results = [each(*batch, draws, self.channels_last) for each in self.input_gradients]
        return [Verdict(*rest) for _, *rest in results], torch.stack([lengths for lengths, *_ in results])

    def differences(self, batch: Labelled, draws: Tensor, noise: Tensor) -> tuple[list[Verdict], Tensor]:
        """The verdicts, and ((D(x + σε) − D(x)) / σ)², whose mean over ε is near |∇D|² (Lin et al., 2025)."""
        loss, seen = self.settings.loss, self.augmented(batch, draws)
        noise = noise[:, None] if batch.images.ndim == 5 else noise  # no logit sees two drafts, so they may share it
        if loss.penalty_at == "original":
            moved = self.augmented(Labelled(batch.images + loss.penalty_sigma * noise, batch.labels), draws).images
        else:
            moved = self._laid_out(seen.images + loss.penalty_sigma * noise)
        both = Labelled(torch.cat([moved, seen.images]), torch.cat([seen.labels, seen.labels]))
        pairs = [_halves(each, both) for each in each_of(self.discriminator)]
        slopes = [(there.logits - here.logits).reshape(len(noise), -1) / loss.penalty_sigma for there, here in pairs]
        return [here for _, here in pairs], torch.stack([each.square().mean(1) for each in slopes])

    def g_loss(self, real: Labelled, fake: Labelled, draws: Tensor, frozen: Tensor | None = None) -> Judged:
        on_fake = self._verdicts(fake, draws[:, 0], frozen)
        with torch.no_grad():
            on_real = self._verdicts(real, draws[:, 1]) if self.adversarial.paired else []
        fakes = [each.logits.flatten() for each in on_fake]
        reals = [each.logits.flatten() for each in on_real] or [each[:0].detach() for each in fakes]
        loss = torch.stack([self.adversarial.generator(*pair) for pair in zip(fakes, reals, strict=True)]).mean()
        return Judged(loss, loss.detach()[None], on_real, on_fake, {})

    def make_pass(
        self,
        real: Labelled,
        fake: Labelled,
        z: Tensor,
        judged: Judged,
        draws: Tensor,
        group: BatchGroup,
        step: int,
        pixels: Tensor | None = None,
    ) -> Pass:
        """`pixels` are those of real latents, as uint8 NHWC."""
        images = self._laid_out(real.images) if self.own_terms else real.images
        networks = bare(self.generator), self.discriminator
        augmented = functools.partial(self._augmented_side, draws)
        seen_pixels = functools.partial(self._seen_pixels, images, pixels, draws)
        fakes = self._laid_out(last_draft(fake.images)), fake.images, fake.labels
        given = images, real.labels, *fakes, z, *networks, *judged[2:]
        return Pass(*given, group, augmented, seen_pixels, step)

    def term(self, name: str, p: Pass) -> Tensor:
        value = self.compiled_terms.get(name, functools.partial(self.eager_term, name))(p)
        return as_scalar(name, value, p.on_fake[0].logits)

    def eager_term(self, name: str, p: Pass) -> Tensor:
        """A term may differentiate the pass itself, as a penalty does. It then gets one that allows that."""
        with sdpa_kernel(SDPBackend.MATH):  # flash attention has no second derivative
            for of_its_own in (False, True):
                try:
                    if of_its_own:
                        return self.terms[name](self._differentiable(p, of_generator=name in self.g_terms))
                    with _not_differentiated(p):
                        return self.terms[name](p)
                except RuntimeError as error:
                    if not _NO_GRADIENT.search(cause := str(error)):
                        raise
        raise UserError(
            f"The term '{name}' asks for a gradient that a pass lacks. There is one for images and z, but none for the "
            f"other network's parameters, nor for the weights of distgan's layers. ({cause})"
        )

    def observe(self, means: Tensor) -> None:
        """Follow an update of D, given what `d_loss` reported on the whole batch."""
        statistics = Statistics(*means.view(len(Statistics._fields), -1))
        self.augment.observe(statistics.real_sign)
        for term in self.terms.values():
            term.observe(statistics)

    def augmented(self, batch: Labelled, draws: Tensor) -> Labelled:
        images, labels = self.augment(*batch, draws)
        return Labelled(self._laid_out(images), labels)

    def _augmented_side(self, draws: Tensor, batch: Labelled, real: bool) -> Labelled:
        return self.augmented(batch, draws[:, int(real)])

    def _seen_pixels(self, real: Tensor, pixels: Tensor | None, draws: Tensor) -> Tensor:
        pictures = real if pixels is None else pixels.permute(0, 3, 1, 2) / 127.5 - 1
        return self.augment.moved(pictures, draws[:, 1], real.shape[-1])

    def _verdicts(self, batch: Labelled, draws: Tensor, frozen: Tensor | None = None) -> list[Verdict]:
        seen = self.augmented(batch, draws)
        return [verdict(each, *seen, frozen) for each in each_of(self.discriminator)]

    verdicts = _verdicts  # compiled by itself under this name, and as a part of `g_loss` under the other

    def _d_judged(self, on_real: list[Verdict], on_fake: list[Verdict], squares: dict[bool, Tensor]) -> Judged:
        rows = []
        for (real, *_), (fake, *_) in zip(on_real, on_fake, strict=True):
            loss = self.adversarial.discriminator(real.flatten(), fake.flatten())
            margin = real - fake if self.adversarial.paired else real
            rows.append(torch.stack(Statistics(loss, real.mean(), fake.mean(), margin.sign().mean())))
        statistics = torch.stack(rows, 1)
        return Judged(statistics[0].mean(), statistics.detach().flatten(), on_real, on_fake, squares)

    def _differentiable(self, p: Pass, of_generator: bool) -> Pass:
        """The pass again, uncompiled, from inputs that take a gradient."""
        z, real, fake = (tensor.detach().requires_grad_() for tensor in (p.z, p.real, p.fake))
        drafts = p.drafts
        if of_generator:
            drafts = Objective.generate(self, z, p.fake_labels, p.group)
            fake = last_draft(drafts)
        drafts = torch.cat([drafts[:, :-1], fake[:, None]], 1) if drafts.ndim == 5 else fake  # so that D reads `fake`
        seen = p.augmented(Labelled(real, p.real_labels), True), p.augmented(Labelled(drafts, p.fake_labels), False)
        on_real, on_fake = ([verdict(each, *batch) for each in each_of(self.discriminator)] for batch in seen)
        return dataclasses.replace(p, z=z, real=real, fake=fake, drafts=drafts, on_real=on_real, on_fake=on_fake)

    def _laid_out(self, images: Tensor) -> Tensor:
        return images if self.channels_last else images.contiguous()


@contextmanager
def _not_differentiated(p: Pass) -> Iterator[None]:
    """That would use up what the step's own backward pass needs, or need a second derivative of compiled code."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError("double backward")

    with ExitStack() as hooks:
        for tensor in (p.fake, p.drafts, *(each.logits for each in (*p.on_real, *p.on_fake))):
            if tensor.grad_fn:
                hooks.callback(tensor.register_hook(refuse).remove)
        yield


def _against_each_draft(real: Labelled, fake: Labelled) -> Labelled:
    """In the fakes' shape and layout, so that the two can share a batch, or compiled code."""
    if fake.images.ndim == 4:
        return real
    return Labelled(real.images[:, None].expand_as(fake.images).contiguous(), real.labels)


def _joined(real: Labelled, fake: Labelled, draws: Tensor) -> tuple[Labelled, Tensor]:
    """One batch with the fakes first, and its draws."""
    pairs = zip(fake, _against_each_draft(real, fake), strict=True)
    return Labelled(*map(torch.cat, pairs)), draws.transpose(0, 1).flatten(0, 1)


def _halves(discriminator: nn.Module, both: Labelled, frozen: Tensor | None = None) -> tuple[Verdict, Verdict]:
    """On the fakes and on the real images. A plain module may have batch norm, which must see the two apart."""
    if not isinstance(discriminator, Discriminator):
        fake, real = zip(both.images.chunk(2), both.labels.chunk(2), strict=True)
        on_real = verdict(discriminator, *real)
        return verdict(discriminator, *fake), on_real
    return _split(discriminator.judge(*both, frozen))


def _split(on_both: Verdict) -> tuple[Verdict, Verdict]:
    parts = [(None, None) if part is None else part.chunk(2) for part in on_both]
    on_fake, on_real = (Verdict(*half) for half in zip(*parts, strict=True))
    return on_fake, on_real
