"""The terms that the settings ask for. A new built-in one takes a line here."""

import re
from collections.abc import Callable

from torch import nn

from distgan.config.plugins import resolve
from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.models.discriminator import Discriminator, Head
from distgan.models.families.transformer.discriminator import TransformerTrunk
from distgan.models.families.transformer.generator import TransformerGenerator
from distgan.models.generator import Generator
from distgan.models.plain import bare, each_of
from distgan.objectives.regularisers import GradientPenalty, HeadLoss, LeCam, Orthogonal
from distgan.objectives.schedules import gamma_factor
from distgan.objectives.sketch import Sketch
from distgan.objectives.supervision import Alignment, Consistency, Reconstruction
from distgan.objectives.terms import FunctionTerm, Statistics, Term

_LOGGED = re.compile(
    "|".join([*Statistics._fields, "[gd]_(loss|grad_norm|sigma_max|lr|loss_scale)", "augment_probability"])
    + "|r[12]_gamma|beta2|ema_half_life|step|seconds|images_per_second|data_wait|peak_memory_gb|scoring|best_.*"
)


def build_terms(settings: Settings, generator: Generator, discriminator: nn.Module) -> tuple[dict[str, Term], ...]:
    """Those of D's loss and those of G's, by the names that they have in the log."""
    loss, discriminators = settings.loss, each_of(discriminator)
    first = discriminators[0]
    head_has_loss = isinstance(first, Discriminator) and type(first.head).loss is not Head.loss

    def scheduled(gamma: float) -> Callable[[int], float]:
        return lambda step: gamma * gamma_factor(settings, step)

    trunk = getattr(first, "trunk", None)
    makes_drafts = isinstance(generator, TransformerGenerator) and len(generator.outputs) > 1
    enlarges = generator.encode.kind.spatial
    built_in: dict[str, dict[str, object]] = {
        "d": {
            "d_head": head_has_loss and HeadLoss(of_generator=False),
            "lecam": loss.lecam and LeCam(loss.lecam, loss.lecam_decay, loss.lecam_start, len(discriminators)),
            "r2": loss.r2 and GradientPenalty(scheduled(loss.r2), loss.penalty_every, on_real=False),
            "r1": loss.r1 and GradientPenalty(scheduled(loss.r1), loss.penalty_every, on_real=True),
            "alignment": loss.alignment and isinstance(trunk, TransformerTrunk) and Alignment(loss, trunk),
        },
        "g": {
            "g_head": head_has_loss and HeadLoss(of_generator=True),
            "orthogonal": loss.orthogonal and Orthogonal(loss.orthogonal, bare(generator)),
            "sketch": loss.sketch and not enlarges and Sketch(settings, generator.spec, generator.z_dim),
            "reconstruction": loss.reconstruction and enlarges and Reconstruction(loss.reconstruction),
            "consistency": loss.consistency and makes_drafts and Consistency(loss.consistency),
        },
    }
    terms = {
        side: {name: term for name, term in each.items() if isinstance(term, Term)} for side, each in built_in.items()
    }
    for side, own in (("d", loss.d_terms), ("g", loss.g_terms)):
        for name, source in own.items():
            if _LOGGED.fullmatch(name) or name in (*terms["d"], *terms["g"], *settings.eval.metrics):
                raise UserError(
                    f"The log has a value named '{name}' already. Give that one of {side}_terms another name."
                )
            terms[side][name] = _own_term(f"loss.{side}_terms.{name}", source)
    return terms["d"], terms["g"]


def _own_term(key: str, source: str) -> Term:
    term = resolve(key, source, {})
    term = term() if isinstance(term, type) else term
    if not callable(term):
        raise UserError(f"{key} is a {type(term).__name__}. It must be a function of one pass, such as lambda p: ….")
    return term if isinstance(term, Term) else FunctionTerm(term)
