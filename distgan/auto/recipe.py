"""The rules. Each gives settings and its reason, and none looks at anything but the `Situation`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.config.loading import read_config
from distgan.core.pretrained import BACKBONE_MODEL
from distgan.models.families.light import backbone_side

# Budgets are FLOP at the devices' best matrix rate.
TUNED_BUDGET = 1e14  # ten minutes on two cores
LARGEST_SIZES = {0: 32, 3e13: 64, 4e14: 128, 1e16: 256}
R3GAN2_BUDGET, R3GAN2_FEWEST_IMAGES, R3GAN2_LARGEST_SIDE = 1e19, 20_000, 32  # enough for CIFAR-10's burn-in
BUDGET_OF_A_PIXEL = 5e5  # that one training image of the tuned recipe takes
LEAST_STEP_SECONDS = 0.005
EPOCHS_WITH_SHIFTS = 50
UNEVEN_RATIO, FEWEST_TO_REPEAT = 10, 20
SCORED_IMAGES_A_SECOND = {"cuda": 1500.0}
INCEPTION_BUDGET = 2.3e10
SCORES, SHARE_FOR_SCORES, FEWEST_SAMPLES, MOST_SAMPLES = 6, 0.05, 500, 10_000


@dataclass(frozen=True)
class Budget:
    seconds: float
    rate: float
    """FLOP/s of one device, on a large matrix product."""
    device: str
    ranks: int

    @property
    def flop(self) -> float:
        return self.seconds * self.rate * self.ranks

    @property
    def largest_size(self) -> int:
        return max(size for least, size in LARGEST_SIZES.items() if self.flop >= least)


@dataclass(frozen=True)
class Situation:
    images: int
    spec: DataSpec
    """With the condition that G takes."""
    class_counts: Sequence[int]
    budget: Budget
    has_backbone: Callable[[], bool]
    """These two may download, so they are asked only where the answer matters."""
    has_inception: Callable[[], bool]

    @property
    def enlarges(self) -> bool:
        return kind_of(self.spec.condition).spatial


class Choice(NamedTuple):
    reason: str
    values: dict[str, Any]


def choose_recipe(case: Situation) -> list[Choice]:
    side, flop = case.spec.for_networks().size, case.budget.flop
    is_ample = flop >= R3GAN2_BUDGET and case.images >= R3GAN2_FEWEST_IMAGES
    if is_ample and side <= R3GAN2_LARGEST_SIDE and not case.enlarges:
        name = "r3gan2-imagenet256" if case.spec.latents else "r3gan2-cifar10"
        choices = [_preset(name, "there are images and time enough for this published recipe")]
    else:
        choices = list(_short_recipe(case))
    batch = next(each.values["train.batch_size"] for each in reversed(choices) if "train.batch_size" in each.values)
    return [*choices, *_balance(case), _scores(case, batch)]


def _preset(name: str, why: str) -> Choice:
    """Mirrored text or scans would be wrong, and nothing here can tell, so no image is mirrored."""
    values = {key: value for key, value in read_config(name).inherited.items() if not key.startswith("data.")}
    return Choice(f"the recipe of `{name}`: {why}", values | {"augment.flip": False})


def _short_recipe(case: Situation) -> Iterator[Choice]:
    """Four times the budget goes half into the networks and half into the batch, up to Projected GAN's."""
    doublings = min(max(0, round(math.log(_budget_of_each_pixel(case) / (TUNED_BUDGET / 64**2), 4))), 4)
    if case.spec.latents:
        yield (base := _preset("small-latents", "the data has latents, in which a small BigGAN learns fast"))
    else:
        yield (base := _preset("light-superres" if case.enlarges else "light", "it learns most from few steps"))
        yield _backbone(case, doublings)
    ranks, growth = case.budget.ranks, 2 ** (doublings / 2)
    g, d = (8 * round(base.values[f"{side}.width"] * growth / 8) for side in ("generator", "discriminator"))
    batch = min((base.values["train.batch_size"] + 4 * (case.spec.size <= 32)) << doublings, 64)
    batch = ranks * max(-(-batch // ranks), 32 if case.budget.device == "cuda" else 4)  # less leaves a device idle
    values = {"generator.width": g, "discriminator.width": d, "train.batch_size": batch}
    from_noise, further = not (case.spec.latents or case.enlarges), max(case.spec.size.bit_length() - 7, -1)
    if from_noise and further:  # larger maps get fewer channels
        values["generator.width"] = g = 8 * max(round(g / 8 / 2 ** (further / 2)), 1)
        values["generator.multipliers"] = [1 << stage for stage in reversed(range(4 + further))]
    yield Choice(f"widths {g} and {d}, and a batch of {batch}: to fit the time", values)
    if from_noise:
        yield _augmentation(epochs=_images_seen(case) / growth**2 / case.images)


def _augmentation(epochs: float) -> Choice:
    """With a backbone, shifts pay even within one epoch."""
    policy, name = ["color", "translation", "cutout"], "all of DiffAugment"
    if epochs <= EPOCHS_WITH_SHIFTS:
        policy, name = ["translation"], "random shifts"
    return Choice(f"{name}: D will see each image about {float(f'{epochs:.1g}'):,g} times", {"augment.policy": policy})


def _backbone(case: Situation, doublings: int) -> Choice:
    if not case.has_backbone():
        reason = f"a D on pixels alone, which learns more slowly: {BACKBONE_MODEL} cannot be downloaded"
        return Choice(reason, {"discriminator.backbone": None})
    side = min(backbone_side(case.spec.size) << doublings // 2, 128 + 32 * doublings)
    reason = f"heads on the frozen {BACKBONE_MODEL} at {side} pixels: it knows shapes and textures already"
    return Choice(reason, {"discriminator.backbone_size": side})


def _balance(case: Situation) -> Iterator[Choice]:
    counts = [count for count in case.class_counts if count]
    if counts and FEWEST_TO_REPEAT <= min(counts) <= max(counts) / UNEVEN_RATIO:
        reason = f"each class is drawn equally often: they have from {min(counts):,} to {max(counts):,} images"
        yield Choice(reason, {"data.balanced": True})


def _scores(case: Situation, batch: int) -> Choice:
    budget = case.budget
    steps = min(_images_seen(case) / batch, budget.seconds / LEAST_STEP_SECONDS)
    every = max(100, int(float(f"{steps / SCORES:.1g}")))
    rate = SCORED_IMAGES_A_SECOND.get(budget.device, budget.rate / INCEPTION_BUDGET) * budget.ranks
    count = min(int(SHARE_FOR_SCORES * budget.seconds * rate / (SCORES + 3)) // 100 * 100, MOST_SAMPLES)
    count = min(count, case.images) if case.enlarges else count
    if count < FEWEST_SAMPLES or (case.spec.latents and budget.device != "cuda"):
        why = "they would be too rough, or take too much of the time"
    elif not case.has_inception():
        why = "Inception cannot be downloaded"
    else:
        values = {"eval.every": every, "eval.count": count, "eval.real_count": max(2, min(2 * count, case.images))}
        return Choice(f"FID of {count:,} samples every {every:,} steps: to find the best snapshot", values)
    return Choice(f"no scores, so the last snapshot counts as the best: {why}", {"snapshot.every": every})


def _budget_of_each_pixel(case: Situation) -> float:
    return case.budget.flop / max(case.spec.size, 64) ** 2


def _images_seen(case: Situation) -> float:
    """Roughly, at the tuned widths."""
    return _budget_of_each_pixel(case) / BUDGET_OF_A_PIXEL
