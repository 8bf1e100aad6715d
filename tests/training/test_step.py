import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from distgan.config.loading import load_settings, preset_names
from distgan.models.discriminator import Verdict
from distgan.models.families import HEADS
from distgan.models.heads import Projection
from distgan.models.spectral import weighted_layers
from distgan.objectives.schedules import average_decay, rate_factor
from tests.latents import spec_for
from tests.networks import advanced, batch_for, float64, make_trainer, spec_of
from tests.training.test_transformer import SHRUNK

EVERYTHING = (
    *("train.d_steps=2", "train.g_batch_multiple=2", "train.bn_group=2", "train.fake_conditions=drawn"),
    *("generator.spectral_norm=true", "generator.attention=8", "discriminator.attention=8", "optim.betas=0.5,0.9"),
    *("loss.r1=1", "loss.r2=0.5", "loss.penalty_every=2", "loss.lecam=0.1", "loss.lecam_start=1"),
    *("loss.orthogonal=1e-2", "augment.policy=color,translation,cutout,geometry", "augment.adaptive=true"),
    *("augment.ramp_images=40", "augment.target=0", "augment.flip=true", "augment.dequantise=true", "optim.eps=1e-4"),
)


def plain_step(generator, discriminator, optimisers, inputs, loss):
    """The textbook step, on torch's own autograd and Adam."""
    vectors = [(layer, layer.u.clone()) for layer in weighted_layers(generator) if layer.u is not None]

    def generate(fakes, update, group):
        images = []
        for z, y in zip(fakes.z[update].split(group), fakes.conditions[update].split(group), strict=True):
            for layer, u in vectors:  # one power iteration for each change of G
                layer.u.copy_(u)
            images.append(generator(z, y))
        return torch.cat(images)

    for update, (pixels, labels) in enumerate(zip(inputs.reals.images, inputs.reals.conditions, strict=True)):
        real = (pixels.permute(0, 3, 1, 2) / 127.5 - 1).requires_grad_()
        fake = generate(inputs.for_d, update, 4).detach().requires_grad_()
        conditions = torch.cat([labels, inputs.for_d.conditions[update]])
        on_real, on_fake = discriminator(torch.cat([real, fake]), conditions).chunk(2)
        total = F.relu(1 - on_real).mean() + F.relu(1 + on_fake).mean()
        for gamma, logits, images in ((loss.r1, on_real, real), (loss.r2, on_fake, fake)):
            (slope,) = torch.autograd.grad(logits.sum(), images, create_graph=True)
            total = total + gamma / 2 * slope.square().sum() / len(images)
        optimisers[1].zero_grad()
        total.backward()
        optimisers[1].step()
    total = -discriminator(generate(inputs.for_g, 0, 8), inputs.for_g.conditions[0]).mean()
    for layer in weighted_layers(generator):
        if layer is not generator.embedding:
            gram = layer.weight.flatten(1) @ layer.weight.flatten(1).T
            total = total + loss.orthogonal / 2 * (gram - gram.diag().diag()).square().sum()
    optimisers[0].zero_grad()
    total.backward()
    optimisers[0].step()


class RawProjection(Projection):
    """Uses one layer's weight alone, and another's both by itself and through its layer."""

    def forward(self, features, y):
        raw = y @ self.embedding.weight + self.linear.weight
        return Verdict((raw * features).sum(1) + self.realness(features))


@pytest.mark.parametrize(
    "more",
    [
        (),
        ("train.micro_batch=4", "loss.r1=2", "loss.r2=1", "loss.orthogonal=0.1"),
        ("train.micro_batch=4", f"discriminator.head={__name__}:RawProjection", "discriminator.spectral_norm=false"),
    ],
)
def test_the_step_equals_the_textbook_one(more):
    recipe = ("train.d_steps=2", "train.g_batch_multiple=2", "train.bn_group=4", "train.fake_conditions=drawn")
    with float64():
        trainer = make_trainer(*recipe, "generator.spectral_norm=true", "loss.penalty_every=1", "optim.eps=1e-4", *more)
        networks = copy.deepcopy([trainer.generator, trainer.discriminator])
        optimisers = [
            torch.optim.Adam(network.parameters(), rate, (0.0, 0.99), 1e-4)
            for network, rate in zip(networks, (1e-3, 2e-3), strict=True)
        ]
        average = copy.deepcopy(dict(networks[0].named_parameters()))
        for step in range(3):
            plain_step(*networks, optimisers, trainer.make_inputs(step, *batch_for(trainer)), trainer.settings.loss)
            average = {name: 0.97 * average[name] + 0.03 * value for name, value in networks[0].named_parameters()}
            advanced(trainer)
    assert_close(trainer.generator.state_dict(), networks[0].state_dict(), rtol=0, atol=1e-9)
    assert_close(trainer.discriminator.state_dict(), networks[1].state_dict(), rtol=0, atol=1e-9)
    assert_close(dict(trainer.averaged_generator().named_parameters()), average, rtol=0, atol=1e-9)


@pytest.mark.parametrize("choice", ["train.micro_batch=2", "train.recompute=true"])
def test_accumulation_and_recomputation_change_no_mathematics(choice):
    recipe = (*EVERYTHING, "discriminator.head=reacgan")
    with float64():
        whole, split = (advanced(make_trainer(*recipe, *more), 3) for more in ((), (choice,)))
    assert whole.choices != split.choices
    assert_close(split.core.d.gradient, whole.core.d.gradient, rtol=0, atol=1e-8)
    assert_close(split.state(), whole.state(), rtol=0, atol=1e-8)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_state_is_all_that_a_resume_needs(precision):
    recipe = (*EVERYTHING, f"run.precision={precision}", "optim.schedule=linear")
    first = advanced(make_trainer(*recipe), 3)
    resumed = make_trainer(*recipe, recorded=first.choices)
    resumed.load_state(first.state(), first.step)
    first.averaged_generator(), first.take_metrics(reset=False)  # looking must change nothing
    assert_close(advanced(resumed, 2).state(), advanced(first, 2).state(), rtol=0, atol=0)
    assert resumed.take_metrics() == first.take_metrics()


@pytest.mark.parametrize("recipe", [(), ("generator.spectral_norm=true", "discriminator.spectral_norm=false")])
def test_the_log_has_the_largest_singular_value_of_each_weight(recipe):
    """The tables start at zero."""
    trainer = advanced(make_trainer(*recipe, "generator.width=2", "discriminator.width=2", config="sngan-cifar10"))
    for replica in (trainer.core.g, trainer.core.d):
        for _ in range(300):
            with replica.held():
                pass
        exact = torch.stack([torch.linalg.matrix_norm(layer.weight.detach().flatten(1), 2) for layer in replica.layers])
        assert_close(replica.sigmas, exact, rtol=0.01, atol=1e-6)
    assert trainer.take_metrics()["d_sigma_max"] == pytest.approx(exact.max().item(), rel=0.01)


def test_an_overflow_skips_the_update_and_shrinks_that_network_s_scale_alone():
    trainer = make_trainer("run.precision=fp16")
    trainer.core.d.loss_scale.fill_(2.0**40)
    trainer.core.g.loss_scale.fill_(64)
    g, d = trainer.core.g.flat.clone(), trainer.core.d.flat.clone()
    metrics = advanced(trainer).take_metrics()
    assert torch.equal(d, trainer.core.d.flat) and not torch.equal(g, trainer.core.g.flat)
    assert (metrics["d_loss_scale"], metrics["g_loss_scale"]) == (2**39, 64)
    assert all(value.isfinite().all() for value in trainer.state().values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_nearly_the_same_gradient(precision):
    exact, half = (advanced(make_trainer(f"run.precision={name}")) for name in ("fp32", precision))
    gradient = half.core.d.gradient
    assert F.cosine_similarity(gradient, exact.core.d.gradient, 0) > 0.98
    assert half.take_metrics()["d_grad_norm"] == pytest.approx(exact.take_metrics()["d_grad_norm"], rel=0.1)


def test_the_step_reads_nothing_back_and_draws_nothing():
    trainer, used = make_trainer(*EVERYTHING, "run.precision=fp16", "discriminator.head=reacgan"), set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            used.add(operator)
            return operator(*arguments, **(options or {}))

    inputs = trainer.make_inputs(0, *batch_for(trainer))
    with Recorder():
        trainer.core(inputs, 0)
    barred = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
    found = [str(operator) for operator in used if barred & set(operator.tags)]
    assert len(used) > 50 and [name for name in found if "attention" not in name] == []  # tagged for its dropout


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_takes_a_step(preset, backbone):
    spec = spec_for(load_settings(preset))
    narrow = ("generator.width=4" if "deep" in preset else "generator.width=1", "discriminator.width=1")
    narrow = ("generator.width=4", "discriminator.width=4") if "r3gan" in preset else narrow
    narrow = SHRUNK if preset == "latent-imagenet256" else narrow
    narrow += (f"discriminator.backbone={backbone}",) * ("light" in preset)
    trainer = make_trainer(*narrow, "train.batch_size=2", "train.d_steps=1", config=preset, spec=spec)
    metrics = advanced(trainer).take_metrics()
    assert all(map(math.isfinite, metrics.values())) and metrics["g_grad_norm"] > 0
    assert (metrics["d_grad_norm"] > 0) == (metrics["d_loss"] > 0)  # two images can satisfy the hinge by chance


@pytest.mark.parametrize("trunk", ["resnet", "deep", "superres"])
@pytest.mark.parametrize(("head", "kind"), [(name, kind) for name, head in HEADS.items() for kind in head.kinds])
def test_every_head_learns_on_every_trunk_and_condition(head, kind, trunk):
    generator = ("generator.architecture=superres", "generator.z_dim=2") if kind == "image" else ()
    networks = (f"discriminator.head={head}", f"discriminator.architecture={trunk}", "discriminator.multipliers=null")
    recipe = ("loss.adversarial=relativistic", "augment.policy=translation", "train.batch_size=4")
    trainer = advanced(make_trainer(*generator, *networks, *recipe, spec=spec_of(kind, size=32)))
    for name, gradient in trainer.core.d.views(trainer.core.d.gradient).items():
        assert gradient.isfinite().all() and (gradient.any() or not name.startswith("head") or "bias" in name), name
    assert trainer.core.g.gradient.any()


def test_noise_is_fresh_at_each_step_and_follows_the_seed():
    trainer, other = make_trainer(), make_trainer("run.seed=1")
    z = [maker.make_inputs(step, *batch_for(trainer)).for_g.z for maker in (trainer, other) for step in (0, 1)]
    assert len(torch.stack(z).unique(dim=0)) == 4
    assert not torch.equal(trainer.core.g.flat, other.core.g.flat)


def test_fake_classes_follow_the_frequencies_of_the_data():
    trainer = make_trainer("train.fake_conditions=drawn")
    trainer.make_inputs.class_weights = torch.tensor([0.9, 0.1, 0.0])
    drawn = torch.cat([trainer.make_inputs(step, *batch_for(trainer)).for_g.conditions[0] for step in range(200)])
    assert_close(drawn.bincount(minlength=3) / len(drawn), torch.tensor([0.9, 0.1, 0.0]), rtol=0, atol=0.03)


def test_the_augmentation_probability_and_the_anchors_follow_d():
    recipe = ("augment.policy=color", "augment.adaptive=true", "augment.ramp_images=80", "loss.lecam_decay=0.5")
    objective = make_trainer(*recipe, "loss.lecam=1").objective
    for sign, expected in ((0.0, 0.0), (0.9, 0.1), (0.9, 0.2), (0.3, 0.1)):
        objective.observe(torch.tensor([0.0, 16.0, -32.0, sign]))
        assert objective.augment.probability.item() == pytest.approx(expected)
    assert objective.terms["lecam"].anchors.tolist() == [[15], [-30]]


def test_schedules():
    settings = load_settings("sngan-imagenet128")
    assert [rate_factor(settings, step) for step in (0, 400_000, 425_000, 450_000)] == [1, 1, 0.5, 0]
    settings = load_settings("biggan-cifar10", ["optim.schedule=cosine", "optim.warmup=3", "train.steps=100"])
    assert [rate_factor(settings, step) for step in (0, 50)] == pytest.approx([0.25, 0.5])
    assert [average_decay(settings, step) for step in (999, 1000)] == [0, 0.9999]
    settings = load_settings("tiny", ["train.ema_ramp=0.1"])
    assert average_decay(settings, 99) ** 10 == pytest.approx(0.5)
