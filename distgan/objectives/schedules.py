"""All that moves during a run, as pure functions of the settings and of `step`, the number of finished steps."""

import math

from distgan.config.settings import Settings
from distgan.config.training import BurnInSettings

SMALLEST_BETA = 1e-30  # 0 has no logarithm


def images_per_step(settings: Settings) -> int:
    return settings.train.batch_size * settings.train.d_steps


def rate_factor(settings: Settings, step: int) -> float:
    """Of `optim.g_lr` and `optim.d_lr`."""
    optim, burn_in = settings.optim, settings.burn_in
    rising = min(1, (step + 1) / (optim.warmup + 1))
    progress = min(1, max(0, step - optim.decay_start) / max(1, settings.train.steps - optim.decay_start))
    falling = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return rising * falling[optim.schedule] * (_burn_in_rate(burn_in, _age(settings, step)) if burn_in.images else 1)


def gamma_factor(settings: Settings, step: int) -> float:
    """Of `loss.r1` and `loss.r2`."""
    return _between(settings, step, 1, settings.burn_in.gamma)


def last_beta2(settings: Settings) -> float:
    first, gap = settings.optim.betas[1], settings.burn_in.beta2_gap
    return 1 - (1 - first) * gap if settings.burn_in.images and gap < 1 else first


def beta2(settings: Settings, step: int) -> float:
    first, last = settings.optim.betas[1], last_beta2(settings)
    if settings.burn_in.curve == "cosine" or first == last:
        return _between(settings, step, first, last)
    return math.exp(_between(settings, step, math.log(max(first, SMALLEST_BETA)), math.log(last)))


def rise(settings: Settings, step: int) -> float:
    """The factor of what starts at 0: `augment.probability` and `train.ema_half_life`."""
    return _progress(settings.burn_in, _age(settings, step)) if settings.burn_in.images else 1.0


def average_decay(settings: Settings, step: int) -> float:
    """Of the exponential average."""
    train, decay = settings.train, settings.train.ema_decay
    if decay is None:
        half_life = (train.ema_half_life or 0) * rise(settings, step)
        decay = 0.5 ** (images_per_step(settings) / half_life) if half_life else 0.0
    if step < train.ema_start:
        return 0.0
    return min(decay, 0.5 ** (1 / (train.ema_ramp * (step + 1)))) if train.ema_ramp else decay


def burn_in_values(settings: Settings, step: int) -> dict[str, float]:
    """What the burn-in moves, by its name in the log. The optimisers and the augmentation report their own."""
    burn_in, loss, train = settings.burn_in, settings.loss, settings.train
    if not burn_in.images:
        return {}
    gammas = {"r1_gamma": loss.r1, "r2_gamma": loss.r2} if burn_in.gamma != 1 else {}
    values = {name: gamma * gamma_factor(settings, step) for name, gamma in gammas.items() if gamma}
    if burn_in.beta2_gap < 1:
        values["beta2"] = beta2(settings, step)
    if train.ema_half_life and train.ema_decay is None:
        values["ema_half_life"] = train.ema_half_life * rise(settings, step)
    return values


def describe_burn_in(settings: Settings) -> str:
    """So that nobody takes a setting for a constant, or ends a run before its recipe has begun."""
    images, optim = settings.burn_in.images, settings.optim
    steps, shown = -(-images // images_per_step(settings)), settings.train.steps * images_per_step(settings)
    rates = {"g_lr": optim.g_lr, "d_lr": optim.d_lr}
    moves = {name: (rate, rate * settings.burn_in.rate) for name, rate in rates.items()}
    last = burn_in_values(settings, steps)
    moves |= {name: (first, last[name]) for name, first in burn_in_values(settings, 0).items()}
    if settings.augment.policy and not settings.augment.adaptive:
        moves["augment_probability"] = (0, settings.augment.probability)
    listed = ", ".join(f"{name} from {a:.4g} to {b:.4g}" for name, (a, b) in moves.items() if a != b)
    text = f"The burn-in lasts {steps:,} steps{listed and ', and takes '}{listed}."
    if shown < images:
        text += (
            f"\nwarning: the run ends within its burn-in, after {shown:,} of {images:,} images. For a short run, "
            f"set burn_in.images={max(1, shown // 4)}, or 0 to keep each setting as it is given."
        )
    return text


def _age(settings: Settings, step: int) -> float:
    """In burn-ins."""
    return step * images_per_step(settings) / settings.burn_in.images if settings.burn_in.images else 0.0


def _progress(burn_in: BurnInSettings, age: float) -> float:
    share = min(1, max(0, age - burn_in.warmup) / (1 - burn_in.warmup))
    return (1 - math.cos(math.pi * share)) / 2 if burn_in.curve == "cosine" else share


def _between(settings: Settings, step: int, first: float, last: float) -> float:
    progress = _progress(settings.burn_in, _age(settings, step))
    if settings.burn_in.curve == "cosine" or first == last:
        return first + (last - first) * progress
    return first * (last / first) ** progress


def _burn_in_rate(burn_in: BurnInSettings, age: float) -> float:
    if age < burn_in.warmup:
        return age / burn_in.warmup
    if age >= 1:
        return burn_in.rate / math.sqrt(1 + (age - 1) / burn_in.tail) if burn_in.tail else burn_in.rate
    left, fall = 1 - _progress(burn_in, age), 1 - burn_in.rate
    # A straight line with the tail's first slope, so that the two join smoothly, and a power for the rest of the fall.
    straight = burn_in.rate * (1 - burn_in.warmup) / (2 * burn_in.tail) if burn_in.tail else 0.0
    if burn_in.curve == "cosine" or straight >= fall:
        return burn_in.rate + fall * left
    power = 1 + (burn_in.steepness - 1) * fall / (fall - straight)
    return burn_in.rate + straight * left + (fall - straight) * left**power
