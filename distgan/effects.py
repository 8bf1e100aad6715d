"""When each setting has an effect, so that none is accepted and then ignored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distgan.config.data import DataSpec, Latents
from distgan.config.loading import Origin, flatten
from distgan.config.model import NetworkSettings
from distgan.config.python_objects import provided
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.models.families import GENERATORS, HEADS, TRUNKS, Registry, Trait, own_condition

if TYPE_CHECKING:
    from distgan.conditions import Kind

_Rule = tuple[str, object, str]
"""Settings of one section, whether they act, and what they need for that."""


def idle_settings(settings: Settings, spec: DataSpec | None = None) -> dict[str, str]:
    """What each setting without an effect would need. With no `spec`, the data is taken to suit them all."""
    kind = None
    if spec:
        from distgan.conditions import kind_of  # late, so that `submit` loads no NumPy

        kind, spec = kind_of(spec.condition), spec.for_networks()
    in_latents = spec.latents if spec else settings.data.latents is not False
    sections = {
        "data": [("latent_std", in_latents, "data packed with --latents, and not data.latents=false")],
        "generator": _generator(settings, kind),
        "discriminator": _discriminator(settings, spec),
        **_recipe(settings, kind),
    }
    return {
        f"{section}.{name}": need
        for section, rules in sections.items()
        for names, acts, need in rules
        if not acts
        for name in names.split()
    }


def idle_in_all(runs: Sequence[Settings]) -> dict[str, str]:
    """A setting that acts in any run of a sweep or a comparison is of use."""
    first, *others = map(idle_settings, runs)
    return {key: need for key, need in first.items() if all(key in other for other in others)}


def idle_in_so_few_steps(settings: Settings) -> dict[str, str]:
    """These act once the run goes on beyond its last step."""
    train, loss, optim = settings.train, settings.loss, settings.optim
    starts = {
        "train.ema_decay": ("train.ema_start", train.ema_decay and train.ema_start),
        "train.ema_half_life": ("train.ema_start", train.ema_half_life and train.ema_start),
        "train.ema_ramp": ("train.ema_start", train.ema_start),
        "loss.lecam": ("loss.lecam_start", loss.lecam and loss.lecam_start),
        "optim.schedule": ("optim.decay_start", optim.schedule != "constant" and optim.decay_start),
    }
    late = {key: (name, step) for key, (name, step) in starts.items() if step and step >= train.steps}
    return {key: f"train.steps above {name}={step}" for key, (name, step) in late.items()}


def refuse_in_latents(settings: Settings, latents: Latents) -> None:
    if own_condition(settings.generator.architecture):
        raise UserError("Super-resolution enlarges pixels, and this data has latents. Set data.latents=false.")
    if settings.augment.dequantise:
        raise UserError(
            "augment.dequantise spreads grey levels, and latents have none: each is drawn afresh at every read. "
            "Set augment.dequantise=false."
        )
    if settings.augment.flip and not latents.mirrored:
        raise UserError(
            "augment.flip needs the latents of the mirror images, and this set was packed with --no-flips. Set "
            "augment.flip=false, or pack it again without."
        )


def object_to(idle: Mapping[str, str], settings: Settings, origin: Origin, before: Mapping[str, Any]) -> None:
    """Refuse what the command line changes in vain. A file may serve other runs too, so it gets a warning.

    What the run had `before` is no news, and must not keep it from going on.
    """
    values, defaults = flatten(settings), flatten(Settings())
    for key in idle:
        changed = values[key] != defaults[key]
        if (key in before and before[key] == values[key]) or key not in (origin.given if changed else origin.typed):
            continue
        message = f"{key} has no effect in this run: it needs {idle[key]}."
        if changed and key in origin.typed:
            raise UserError(f"{message} Leave it out.")
        notify(f"warning: {message}")


def _network(network: NetworkSettings, section: str, families: Registry) -> Iterator[_Rule]:
    yield "options", False, f"a {section} of your own, which reads them"
    yield "spectral_eps", network.spectral_norm, f"{section}.spectral_norm=true"
    yield from _unread(families, network.architecture, f"{section}.architecture")


def _unread(families: Registry, name: str, key: str) -> Iterator[_Rule]:
    return ((setting, False, f"{key}={readers}") for setting, readers in families.unread(name).items())


def _own(network: NetworkSettings, section: str) -> Iterator[_Rule]:
    """A plug-in may read any setting, but a module that is built already reads none."""
    built = network.architecture in provided and hasattr(provided[network.architecture].value, "_parameters")
    yield " ".join(type(network).model_fields.keys() - {"architecture", "others"}), not built, f"the preset's {section}"


def _generator(settings: Settings, kind: Kind | None) -> Iterator[_Rule]:
    g = settings.generator
    if ":" in g.architecture:
        yield from _own(g, "generator")
        return
    tables = not g.split_z and not (g.embedding and kind and kind.conditional)
    yield "embedding", not kind or kind.conditional, "data with labels"
    yield "spectral_tables", g.spectral_norm and tables, "generator.spectral_norm=true, embedding=0 and split_z=false"
    yield from _network(g, "generator", GENERATORS)


def _discriminator(settings: Settings, spec: DataSpec | None) -> Iterator[_Rule]:
    d = settings.discriminator
    if ":" in d.architecture + d.head:
        yield from _own(d, "discriminator")
        return
    yield "pool_to_4", spec is None or 32 <= spec.size < 64, "images of 32 to 63 pixels"
    yield "backbone_size", d.backbone, "a discriminator.backbone"
    yield "head_width", not own_condition(settings.generator.architecture), "data with labels"
    biased = d.head != "projection" or not TRUNKS.has(d.architecture, Trait.BOTTLENECKS)
    yield "head_bias", biased, "a head with an unconditional term, which R3GAN's projection lacks"
    yield from _network(d, "discriminator", TRUNKS)
    yield from _unread(HEADS, d.head, "discriminator.head")


def _recipe(settings: Settings, kind: Kind | None) -> dict[str, list[_Rule]]:
    train, loss, optim = settings.train, settings.loss, settings.optim
    classes = (not kind or kind.has_classes) and not own_condition(settings.generator.architecture)
    rows = not kind or kind.has_rows
    drawable = classes and loss.adversarial != "relativistic"
    named = [name for name in (optim.g_optimizer, optim.d_optimizer) if ":" not in name]
    adam = any("Adam" in name for name in named)
    augment, burn_in = settings.augment, settings.burn_in
    exponential = train.ema_half_life if train.ema_decay is None else train.ema_decay
    fixed_probability = augment.policy and not augment.adaptive
    g, d = settings.generator, settings.discriminator  # a plug-in may be a subclass
    makes_drafts = (GENERATORS.has(g.architecture, Trait.TOKENS) and g.depth > 1) or ":" in g.architecture
    has_tokens = TRUNKS.has(d.architecture, Trait.TOKENS) or ":" in d.architecture
    return {
        "train": [
            ("ema_start ema_ramp", exponential, "train.ema_decay above 0"),
            ("ema_half_life", train.ema_decay is None, "train.ema_decay=null"),
            ("fake_conditions", drawable or train.fake_conditions == "copied", "classes, and an unpaired loss"),
        ],
        "optim": [
            ("decay_start", optim.schedule != "constant", "optim.schedule=linear or cosine"),
            ("g_lr", optim.g_optimizer in named, "a class of torch.optim as optim.g_optimizer, not a function"),
            ("d_lr", optim.d_optimizer in named, "a class of torch.optim as optim.d_optimizer, not a function"),
            ("weight_decay", named, "a class of torch.optim as an optimiser, not a function"),
            ("betas eps", adam, "Adam or one of its kin, named in the settings"),
        ],
        "loss": [
            ("penalty_sigma", loss.penalty == "difference", "loss.penalty=difference"),
            ("penalty_at", augment.policy, "an augment.policy"),
            ("penalty_every penalty penalty_sigma penalty_at", loss.r1 or loss.r2, "loss.r1 or loss.r2 above 0"),
            ("sketch", not own_condition(g.architecture), "a generator that makes images from noise alone"),
            ("reconstruction", own_condition(g.architecture), "a generator for super-resolution"),
            ("consistency", makes_drafts, "generator.architecture=transformer, with a depth of 2 or more"),
            ("alignment", has_tokens, "discriminator.architecture=transformer"),
            ("alignment_network", has_tokens and loss.alignment, "loss.alignment above 0, and a `transformer` as D"),
            ("lecam_decay lecam_start", loss.lecam, "loss.lecam above 0"),
        ],
        "augment": [
            ("target ramp_images", augment.adaptive, "augment.adaptive=true"),
            ("probability", fixed_probability, "an augment.policy, and augment.adaptive=false"),
            ("part_probability", augment.part_probability.keys() & set(augment.policy), "its parts in augment.policy"),
            ("paired", augment.policy, "an augment.policy"),
        ],
        "burn_in": [
            ("gamma", loss.r1 or loss.r2, "loss.r1 or loss.r2 above 0"),
            ("beta2_gap", adam, "Adam or one of its kin, named in the settings"),
            ("steepness", burn_in.curve == "power" and burn_in.rate < 1, "burn_in.curve=power and a rate below 1"),
            ("curve warmup rate gamma beta2_gap steepness tail", burn_in.images, "burn_in.images above 0"),
        ],
        "snapshot": [("real_conditions", rows, "data with several labels or a vector for each image")],
        "eval": [
            (
                "count metrics protocol reference real_count seed precision",
                settings.eval.every,
                "eval.every above 0, or `distgan submit --eval`",
            )
        ],
    }
