"""The memory estimate against the allocator's peak, and what is chosen by it."""

import pytest
import torch
from torch import nn

from distgan.config.loading import load_settings, preset_names
from distgan.models.generator import Generator
from distgan.training.planning import choices
from tests.mock_gpu.device import full_size, peak_of
from tests.training.test_transformer import aligned  # noqa: F401

LIGHT = ("light", "light-superres")


class Tokens(Generator):
    """Nearly all that it saves has three dimensions."""

    def __init__(self, settings, spec):
        super().__init__(settings, spec)
        self.positions = nn.Parameter(torch.zeros(spec.size**2, self.z_dim))
        layers = [nn.TransformerEncoderLayer(self.z_dim, 2, 1024, dropout=0, batch_first=True) for _ in range(4)]
        self.layers = nn.Sequential(*layers, nn.Linear(self.z_dim, 3))

    def synthesise(self, z, y, group):
        return self.layers(z[:, None] + self.positions).mT.unflatten(2, (self.spec.size, -1))


def assert_estimated(preset, *overrides):
    trainer, step = full_size(preset, "run.execution=eager", "loss.penalty_every=1", *overrides)
    step()  # the first gets one of cuBLAS's workspaces only halfway
    peak = peak_of(step)
    assert peak <= trainer.choices["estimated_gb"] <= 1.2 * peak
    return trainer


@pytest.fixture(autouse=True)
def no_workspaces_of_other_tests():
    torch._C._cuda_clearCublasWorkspaces()


@pytest.mark.parametrize(
    "preset, more",
    [
        *((name, "run.seed=0") for name in preset_names() if name not in ("latent-imagenet256", "auto", *LIGHT)),
        *((preset, "loss.r1=1") for preset in ("sngan-cifar10", "biggan-deep-imagenet128", "superres-imagenet128")),
    ],
)
def test_the_estimate_is_never_low_and_at_most_a_fifth_high(preset, more):
    settings = load_settings(preset)
    batch = min(settings.train.batch_size, 2**16 // (settings.data.size or 32))  # more passes only take longer
    assert_estimated(preset, more, f"train.batch_size={batch}")


@pytest.mark.parametrize("preset", LIGHT)
def test_it_covers_a_frozen_backbone(preset, backbone):
    assert_estimated(preset, f"discriminator.backbone={backbone}", "train.batch_size=256")


def test_it_covers_the_transformer_and_its_teacher(aligned):  # noqa: F811
    assert_estimated(
        "latent-imagenet256", "generator.depth=4", "discriminator.depth=2", "train.batch_size=64", *aligned
    )


@pytest.mark.parametrize(
    "recipe",
    [
        (f"generator.architecture={__name__}:Tokens",),
        ("loss.r2=1", "loss.adversarial=relativistic", "discriminator.attention=16", "train.g_batch_multiple=2"),
        ("train.recompute=true", "run.precision=fp32", "train.bn_group=16", "train.micro_batch=128"),
        ("train.freeze_d_stages=2", "loss.orthogonal=1e-4", "run.precision=fp16"),
    ],
)
def test_it_covers_other_recipes_and_plug_ins(recipe):
    assert_estimated("small-data", "train.batch_size=256", *recipe)


@pytest.mark.parametrize("preset", ["cifar10-fast", "biggan-cifar10"])
def test_it_covers_gradients_that_autograd_is_slow_to_let_go(preset, monkeypatch):
    differentiate, held = torch.autograd.grad, []

    def slowly(*arguments, **options):
        held.clear()
        held.extend(gradients := differentiate(*arguments, **options))
        return gradients

    trainer, step = full_size(preset, "run.execution=eager")
    step()
    monkeypatch.setattr(torch.autograd, "grad", slowly)
    assert peak_of(step) <= trainer.choices["estimated_gb"]


def test_the_chosen_pass_is_the_largest_that_fits(monkeypatch):
    monkeypatch.setattr(choices, "usable_memory", lambda _: 24 * 10**9)
    trainer = assert_estimated("biggan-imagenet128", "train.batch_size=256", "loss.r1=1")
    assert trainer.choices["micro_batch"] == 64 and 12 < trainer.choices["estimated_gb"] < 24


@pytest.mark.parametrize("recorded", [{}, {"device": "cuda", "execution": "graph"}])
def test_a_graph_is_for_steps_that_leave_memory_free(recorded, monkeypatch):
    modes = []
    for gigabytes in (4, 1):
        monkeypatch.setattr(choices, "usable_memory", lambda _, gigabytes=gigabytes: gigabytes * 10**9)
        modes.append(full_size("biggan-cifar10", recorded=recorded)[0].choices["execution"])
    assert modes == ["graph", "compiled"]


@pytest.mark.parametrize(("has_bf16", "recorded", "chosen"), [(False, "bf16", "fp16"), (True, "fp16", "fp16")])
def test_a_resume_keeps_its_precision_if_the_gpu_has_it(has_bf16, recorded, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
    trainer, _ = full_size("tiny", recorded={"device": "cuda", "precision": recorded})
    assert trainer.choices["precision"] == chosen


def test_a_gpu_too_small_for_the_trial_steps_recomputes():
    torch.cuda.set_per_process_memory_fraction(0.07)
    try:
        trainer, step = full_size("biggan-deep-imagenet512", "train.batch_size=3", "run.execution=eager")
        step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.choices["recompute"]
