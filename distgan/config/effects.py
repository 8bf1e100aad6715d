"""When each setting has an effect, so that none is accepted and then ignored."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from distgan.config.data import DataSpec
from distgan.config.loading import Origin, flatten
from distgan.config.model import NetworkSettings
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify

_Rule = tuple[str, object, str]
"""Settings of one section, whether they act, and what they need for that."""


def idle_settings(settings: Settings, spec: DataSpec | None = None) -> dict[str, str]:
    """What each setting without an effect would need. With no `spec`, the data is taken to suit them all."""
    sections = {
        "generator": _generator(settings, spec),
        "discriminator": _discriminator(settings, spec),
        **_recipe(settings, spec),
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
        "train.ema_ramp": ("train.ema_start", train.ema_start),
        "loss.lecam": ("loss.lecam_start", loss.lecam and loss.lecam_start),
        "optim.schedule": ("optim.decay_start", optim.schedule != "constant" and optim.decay_start),
    }
    return {key: f"train.steps above {name}={step}" for key, (name, step) in starts.items() if step >= train.steps}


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


def _network(network: NetworkSettings, section: str) -> Iterator[_Rule]:
    yield "options", False, f"a {section} of your own, which reads them"
    yield "depth learned_shortcuts", network.architecture == "deep", f"{section}.architecture=deep"
    yield "spectral_eps", network.spectral_norm, f"{section}.spectral_norm=true"


def _generator(settings: Settings, spec: DataSpec | None) -> Iterator[_Rule]:
    g = settings.generator
    if ":" in g.architecture:  # it may read any of them
        return
    unconditional = spec is not None and spec.condition.kind == "none"
    tables = not g.split_z and (not g.embedding or unconditional or spec is None)
    yield from _network(g, "generator")
    yield "split_z", g.architecture == "resnet", "generator.architecture=resnet"
    yield "embedding", not unconditional, "data with labels"
    yield "embedding attention attention_stages", g.architecture != "superres", "generator.architecture=resnet or deep"
    yield (
        "spectral_tables",
        g.architecture == "resnet" and g.spectral_norm and tables,
        "a `resnet` generator with spectral_norm=true, embedding=0 and split_z=false",
    )


def _discriminator(settings: Settings, spec: DataSpec | None) -> Iterator[_Rule]:
    d = settings.discriminator
    if ":" in d.architecture + d.head:
        return
    spatial = settings.generator.architecture == "superres"
    at_32 = spec is None or 32 <= spec.size < 64
    yield from _network(d, "discriminator")
    yield "wide thin_first", d.architecture != "deep", "discriminator.architecture=resnet or superres"
    yield "pool_to_4", d.architecture != "superres" and at_32, "`resnet` or `deep` on images of 32 to 63 pixels"
    embeds = d.head == "reacgan" or (d.head.startswith("concat") and not spatial)
    yield "head_width", embeds, "discriminator.head=concat-input, concat-hidden or reacgan, and labels"
    yield "head_weight", d.head in ("acgan", "adcgan", "reacgan"), "discriminator.head=acgan, adcgan or reacgan"
    yield "margin temperature", d.head == "reacgan", "discriminator.head=reacgan"


def _recipe(settings: Settings, spec: DataSpec | None) -> dict[str, list[_Rule]]:
    train, loss = settings.train, settings.loss
    classes = (spec is None or spec.condition.kind == "class") and settings.generator.architecture != "superres"
    rows = spec is None or spec.condition.kind in ("multilabel", "vector")
    drawable = classes and loss.adversarial != "relativistic"
    return {
        "train": [
            ("ema_start ema_ramp", train.ema_decay, "train.ema_decay above 0"),
            ("fake_conditions", drawable or train.fake_conditions == "copied", "classes, and an unpaired loss"),
        ],
        "optim": [("decay_start", settings.optim.schedule != "constant", "optim.schedule=linear or cosine")],
        "loss": [
            ("penalty_every", loss.r1 or loss.r2, "loss.r1 or loss.r2 above 0"),
            ("lecam_decay lecam_start", loss.lecam, "loss.lecam above 0"),
        ],
        "augment": [("target ramp_images", settings.augment.adaptive, "augment.adaptive=true")],
        "snapshot": [("real_conditions", rows, "data with several labels or a vector for each image")],
        "eval": [
            (
                "count metrics protocol reference real_count seed precision",
                settings.eval.every,
                "eval.every above 0, or `distgan submit --eval`",
            )
        ],
    }
