"""The burn-in, and an Adam that follows it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from distgan.config.loading import load_settings
from distgan.config.training import OptimSettings
from distgan.objectives import schedules
from distgan.training.optimisers import Optimisers
from tests.networks import advanced, make_trainer, spec_of

COMMON = "train.batch_size=512 optim.betas=0,0.9 augment.probability=0.55 burn_in.images=2e7 burn_in.beta2_gap=0.1"
R3GAN = f"{COMMON} optim.g_lr=2e-4 loss.r1=0.05 burn_in.rate=0.25 burn_in.gamma=0.1"
R3GAN2 = (
    f"{COMMON} optim.g_lr=0.01 loss.r1=0.0025 burn_in.rate=0.2 burn_in.gamma=4 burn_in.curve=power "
    "burn_in.warmup=0.05 burn_in.steepness=8 burn_in.tail=0.5888"
)
SHORT_BURN_IN = ("burn_in.images=128", "burn_in.rate=0.5", "burn_in.beta2_gap=0.1", "burn_in.gamma=0.1")


def values_at(step, recipe):
    settings = load_settings("tiny", recipe.split())
    return (
        settings.optim.g_lr * schedules.rate_factor(settings, step),
        schedules.beta2(settings, step),
        settings.loss.r1 * schedules.gamma_factor(settings, step),
        settings.augment.probability * schedules.rise(settings, step),
    )


@pytest.mark.parametrize(
    "recipe, step, published",
    [
        (R3GAN, 0, (2e-4, 0.9, 0.05, 0)),
        (R3GAN, 10_000, (1.77023998e-4, 0.9137856, 0.0431072, 0.08424534)),
        (R3GAN, 100_000, (5e-5, 0.99, 0.005, 0.55)),
        (R3GAN2, 1000, (0.00512, 0.9, 0.0025, 0)),
        (R3GAN2, 5000, (0.006246717, 0.91679263, 0.002801382, 0.04515789)),
        (R3GAN2, 30_000, (0.002394028, 0.98231811, 0.007128048, 0.41568421)),
        (R3GAN2, 100_000, (0.001046926, 0.99, 0.01, 0.55)),
    ],
)
def test_the_curves_are_the_authors_at_any_batch(recipe, step, published):
    assert values_at(step, recipe) == pytest.approx(published)
    assert values_at(4 * step, f"{recipe} train.batch_size=64 train.d_steps=2") == pytest.approx(published)


def test_one_setting_shortens_the_burn_in_or_switches_it_off():
    assert values_at(1000, f"{R3GAN2} burn_in.images=2e5") == pytest.approx(values_at(100_000, R3GAN2))
    assert values_at(0, f"{R3GAN2} burn_in.images=0") == (0.01, 0.9, 0.0025, 0.55)


@pytest.mark.parametrize("more", ["burn_in.tail=1e-3", "burn_in.rate=1", "burn_in.tail=null", "optim.betas=0,0"])
def test_the_rate_never_rises_after_the_warm_up(more):
    rates, betas, *_ = zip(*(values_at(step, f"{R3GAN2} {more}") for step in range(2000, 60_000, 6000)), strict=True)
    assert list(rates) == sorted(rates, reverse=True) and 0 < rates[-1] <= rates[0] <= 0.01
    assert list(betas) == sorted(betas) and betas[-1] < 1


def test_the_half_life_counts_images():
    settings = load_settings(
        "small-data", [*R3GAN.split(), "train.ema_half_life=5e6", "train.ema_ramp=0", "train.ema_decay=null"]
    )
    assert schedules.average_decay(settings, 0) == 0
    assert schedules.average_decay(settings, 100_000) ** (5e6 / 1024) == pytest.approx(0.5)


@pytest.mark.parametrize("steps, warns", [(39_062, True), (39_063, False)])
def test_a_run_that_ends_within_its_burn_in_is_told(steps, warns):
    text = schedules.describe_burn_in(load_settings("tiny", [*R3GAN.split(), f"train.steps={steps}"]))
    assert "r1_gamma from 0.05 to 0.005" in text and ("set burn_in.images=" in text) == warns


def check_adam_with_a_moving_beta(name, beta1, decay, device="cpu"):
    torch.manual_seed(0)
    ours, theirs = (nn.Parameter(torch.linspace(-1, 1, 200, device=device)) for _ in range(2))
    ours.grad = torch.zeros_like(ours)
    settings = OptimSettings(g_optimizer=name, g_lr=0.01, betas=(beta1, 0.5), weight_decay=decay, eps=1e-3)
    optimisers = Optimisers("g", settings, {"weight": ours})
    reference = getattr(torch.optim, name)([theirs], 0.01, eps=1e-3, weight_decay=decay)
    for beta2 in (0, 0.5, 0.6, 0.9, 0.9, 0.95, 0.99, 0.99):
        optimisers.set_beta2(beta2, 0.99)
        ours.grad = torch.full_like(ours, torch.inf)
        optimisers.step(torch.tensor(True, device=device))
        ours.grad = torch.randn_like(ours) * torch.logspace(-5, 1, 200, device=device)
        theirs.grad, reference.param_groups[0]["betas"] = ours.grad.clone(), (beta1, beta2)
        optimisers.step(torch.tensor(False, device=device))
        reference.step()
        assert_close(ours, theirs, rtol=0, atol=1e-6)
    state = optimisers.state()
    assert_close(state[f"{name}.exp_avg_sq.weight"], reference.state[theirs]["exp_avg_sq"], rtol=1e-4, atol=0)
    assert f"{name}.rest" not in state


@pytest.mark.parametrize("case", [("Adam", 0.0, 0), ("Adam", 0.5, 0.1), ("AdamW", 0.5, 0.1), ("RAdam", 0.5, 0)])
def test_a_moving_beta_gives_torch_s_adam_with_its_betas_reassigned(case):
    check_adam_with_a_moving_beta(*case)


@pytest.mark.gpu
def test_a_moving_beta_is_exact_on_cuda():
    check_adam_with_a_moving_beta("Adam", 0.5, 0.1, "cuda")


def test_a_burn_in_is_logged_and_resumes_to_the_bit():
    recipe = (*SHORT_BURN_IN, "augment.policy=cutout", "augment.probability=0.5", "loss.r1=2", "train.batch_size=32")
    whole, resumed = (make_trainer(*recipe, spec=spec_of(size=8)) for _ in range(2))
    resumed.load_state(advanced(whole, 2).state(), 2)
    assert_close(advanced(resumed).state(), advanced(whole).state(), rtol=0, atol=0)
    halfway = {"g_lr": 7.5e-4, "beta2": 0.9945, "r1_gamma": 1.1, "augment_probability": 0.25}
    metrics = whole.take_metrics()
    assert {name: metrics[name] for name in halfway} == pytest.approx(halfway)
