"""A user's modules, terms and optimisers take the step that a loop of their own would."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.testing import assert_close

import distgan
from distgan.core.errors import UserError
from distgan.training.compilation import compile_step
from tests.networks import CPU, advanced, batch_for, float64, make_trainer, spec_of
from tests.training.plain import D, G, seeded

SMALL = spec_of(size=8)
TRACER = functools.partial(torch.compile, backend="aot_eager", dynamic=False)


def trainer_of(*overrides, g=None, d=None, others=None, recorded=None, **more):
    objects = {"generator.architecture": g, "discriminator.architecture": d, "discriminator.others": others}
    objects |= {f"{'loss' if 'terms' in key else 'optim'}.{key}": value for key, value in more.items()}
    objects = {key: value for key, value in objects.items() if value is not None}
    return make_trainer(*overrides, spec=SMALL, objects=objects, recorded=recorded)


def sgd_with_schedule(parameters):
    optimiser = torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.1)
    return optimiser, StepLR(optimiser, 2, 0.5)


def adamw_with_schedule(parameters):
    optimiser = torch.optim.AdamW(parameters, eps=1e-4, weight_decay=0.1)
    return optimiser, OneCycleLR(optimiser, 0.01, total_steps=20)


def test_the_step_equals_a_loop_of_one_s_own():
    def networks():
        second = D(5, nn.BatchNorm2d, parametrizations.spectral_norm)
        return G(nn.BatchNorm2d, spectral_norm), D(1, nn.BatchNorm2d, spectral_norm), second

    with float64():
        (g, *ds), (our_g, our_d, our_second) = seeded(networks), seeded(networks)
        trainer = trainer_of(
            *("train.d_steps=2", "optim.clip=0.3", "log.every=1"),
            g=our_g,
            d=our_d,
            others=[our_second],
            d_terms={"drift": lambda p: 0.1 * p.real_logits.square().mean()},
            g_terms={"dark": lambda p: (p.fake.mean() - p.real.mean()) * (p.step + 1)},
            g_optimizer=adamw_with_schedule,
            d_optimizer=sgd_with_schedule,
        )
        d_parameters = list(nn.ModuleList(ds).parameters())
        (g_optimiser, g_schedule), (d_optimiser, d_schedule) = (
            adamw_with_schedule(g.parameters()),
            sgd_with_schedule(d_parameters),
        )

        def update(optimiser, loss):
            parameters = optimiser.param_groups[0]["params"]
            optimiser.zero_grad()
            loss.backward(inputs=parameters)
            nn.utils.clip_grad_norm_(parameters, 0.3)
            optimiser.step()

        for step in range(4):
            inputs = trainer.make_inputs(step, *batch_for(trainer))
            for pixels, labels, z in zip(inputs.reals.images, inputs.reals.conditions, inputs.for_d.z, strict=True):
                real, fake = (pixels.permute(0, 3, 1, 2) / 127.5 - 1).contiguous(), g(z, labels).detach()
                logits = [(d(real, labels), d(fake, labels)) for d in ds]
                hinge = sum(F.relu(1 - on_real).mean() + F.relu(1 + on_fake).mean() for on_real, on_fake in logits) / 2
                update(d_optimiser, hinge + 0.1 * torch.column_stack([each[0] for each in logits]).square().mean())
            fake = g(inputs.for_g.z[0], labels)
            dark = (fake.mean() - real.mean()) * (step + 1)
            update(g_optimiser, dark - sum(d(fake, labels).mean() for d in ds) / 2)
            metrics = advanced(trainer).take_metrics()
            assert (metrics["dark"], metrics["d_lr"]) == pytest.approx((dark.item(), d_schedule.get_last_lr()[0]))
            g_schedule.step(), d_schedule.step()
    for ours, theirs in zip((our_g, our_d, our_second), (g, *ds), strict=True):
        assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-9)


class Twice(D):
    def forward(self, images, labels):
        return super().forward(images, labels)[:, None, None, None].expand(-1, 1, 2, 3)


@pytest.mark.parametrize("loss", ["hinge", "softplus", "relativistic"])
def test_copies_of_a_logit_or_of_a_discriminator_give_the_loss_of_one(loss):
    recipe = (f"loss.adversarial={loss}", "loss.r1=1", "loss.r2=2", "loss.lecam=1", "loss.lecam_start=0")
    with float64():
        one, *many = (
            advanced(trainer_of(*recipe, "optim.eps=1e-14", g=seeded(G), **each), 2).take_metrics()
            for each in ({"d": seeded(D)}, {"d": seeded(Twice)}, {"d": seeded(D), "others": [seeded(Twice)]})
        )
    for metrics in many:
        assert metrics | {"d_grad_norm": 0} == pytest.approx(one | {"d_grad_norm": 0}, rel=1e-6)


def r1_by_a_call(p):
    real = p.real.detach().requires_grad_()
    (slope,) = torch.autograd.grad(p.discriminator(real, p.real_labels).sum(), real, create_graph=True)
    return slope.view(len(slope), -1).square().sum(1).mean()


def r1_of_the_pass(p):
    (slope,) = torch.autograd.grad(p.real_logits.sum(), p.real, create_graph=True)
    return slope.square().sum((1, 2, 3)).mean()


@pytest.mark.parametrize("term", [r1_by_a_call, r1_of_the_pass])
def test_a_penalty_of_one_s_own_equals_r1(term):
    recipe = ("discriminator.attention=4", "train.recompute=true", "optim.eps=1e-4")
    with float64():
        ours = advanced(trainer_of(*recipe, "loss.r1=2", "loss.penalty_every=1"), 2)
        theirs = advanced(trainer_of(*recipe, d_terms={"penalty": term}), 2)
    assert_close(theirs.discriminator.state_dict(), ours.discriminator.state_dict(), rtol=0, atol=1e-9)
    assert theirs.take_metrics()["penalty"] == pytest.approx(ours.take_metrics()["r1"])


class Ramped(distgan.Term):
    every = 2

    def __init__(self):
        super().__init__()
        self.target = nn.Parameter(torch.ones(()))
        self.register_buffer("ramp", torch.zeros(()))

    def begin_step(self, step):
        self.ramp.fill_(step + 1)

    def forward(self, p):
        return self.ramp + (self.target - p.fake.mean().detach()).square()


def test_a_term_may_be_lazy_and_have_a_schedule_and_parameters():
    term = Ramped()
    trainer = advanced(trainer_of(g=seeded(G), d=seeded(D), g_terms={"ramped": term}), 3)
    assert trainer.take_metrics()["ramped"] == pytest.approx((1 + 3) / 2 + 1, abs=0.4)
    assert "ramped" not in advanced(trainer).take_metrics()
    assert term.target < 1 and "terms.ramped.target" in trainer.state()


def test_terms_that_cannot_be_compiled_run_eagerly_and_are_named_once(capsys):
    def terms():
        return {
            "drift": lambda p: p.real_logits.square().mean(),
            "reads_back": lambda p: p.fake_logits.mean() * (1 if p.real.mean() > 0 else 2),
            "late": lambda p: p.fake_logits.mean() if p.step > 1 else 0.0,
            "penalty": r1_of_the_pass,
        }

    torch.compiler.reset()
    eager, traced = (trainer_of(g=seeded(G), d=seeded(D), d_terms=terms()) for _ in range(2))
    compile_step(traced.core, CPU, TRACER)
    assert_close(advanced(traced, 3).state(), advanced(eager, 3).state(), rtol=1e-4, atol=1e-5)
    said = capsys.readouterr().err
    assert [said.count(f"'{name}' cannot be compiled") for name in terms()] == [0, 1, 1, 1]


def test_compiled_terms_may_call_a_network_with_buffers_again_and_use_random(capsys):
    def trainer(execution):
        terms = {
            "penalty": r1_by_a_call,
            "again": lambda p: p.discriminator(p.real.flip(3), p.real_labels).square().mean(),
            "drawn": lambda p: p.fake_logits.mean() * random.random(),
        }
        d = seeded(D, 1, nn.BatchNorm2d, spectral_norm)
        return trainer_of(f"run.execution={execution}", "optim.eps=1e-2", g=seeded(G), d=d, d_terms=terms)

    torch.compiler.reset()
    assert_close(advanced(trainer("compiled"), 2).state(), advanced(trainer("eager"), 2).state(), rtol=1e-3, atol=1e-4)
    assert capsys.readouterr().err.count("cannot be compiled") == 2


def test_a_term_sees_the_logits_as_the_module_gives_them_and_may_use_view():
    def check(p):
        assert_close(p.real_logits, p.discriminator(p.real, p.real_labels))
        return np.float32(p.generator(p.z, p.fake_labels).view(8, -1).shape[1])

    trainer = trainer_of(d=Twice(), d_terms={"in_d": check}, g_terms={"in_g": check})
    metrics = advanced(trainer).take_metrics()
    assert metrics["in_d"] == metrics["in_g"] == 3 * 8 * 8


def test_a_term_may_look_at_a_gradient_without_using_up_the_pass():
    def slope(p):
        return torch.autograd.grad(p.fake_logits.sum(), p.fake)[0].norm()

    watched, plain = (advanced(trainer_of(g=seeded(G), d=seeded(D), g_terms=each)) for each in ({"slope": slope}, {}))
    assert watched.take_metrics()["slope"] > 0
    assert_close(watched.core.g.gradient, plain.core.g.gradient)


class Assigning(torch.optim.SGD):
    def step(self):
        for value in self.param_groups[0]["params"]:
            value.data = value.data - value.grad


def test_the_average_follows_weights_that_are_assigned_anew():
    g, before = seeded(G), seeded(G)
    trainer = advanced(trainer_of("train.ema_decay=0", g=g, g_optimizer=Assigning), 2)
    assert_close(trainer.averaged_generator().module.state_dict(), g.state_dict())
    assert not torch.equal(g.stem.weight, before.stem.weight)


class Remembering(distgan.Term):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", None)

    def forward(self, p):
        mean = p.fake.detach().mean()[None]
        self.seen = mean if self.seen is None else torch.cat([self.seen, mean])
        return len(self.seen)


def test_a_buffer_that_appears_and_grows_is_resumed():
    first, resumed = (trainer_of(g=G(), d=D(), g_terms={"count": Remembering()}) for _ in range(2))
    advanced(first, 2).take_metrics()
    resumed.load_state(first.state(), first.step)
    assert advanced(resumed).take_metrics()["count"] == 3


def test_a_module_in_eval_mode_trains_but_for_its_frozen_parts():
    d = D(norm=nn.BatchNorm2d).eval()
    d.trunk.requires_grad_(False)
    advanced(trainer_of(d=d))
    assert d.training and not d.trunk[1].running_mean.any()


class Counting(torch.optim.SGD):
    """Keeps state in the places that optimisers such as Prodigy and SOAP use."""

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for value in group["params"]:
                self.state[value]["last"] = [*self.state[value].get("last", ()), value.grad.clone()][-2:]
                value.data -= group["lr"] / group["count"] * sum(self.state[value]["last"])


def two_optimisers(parameters):
    matrices, rest = ([value for value in parameters if (value.ndim == 2) == flat] for flat in (True, False))
    return [torch.optim.Muon(matrices), torch.optim.NAdam(rest)]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "optimiser", [adamw_with_schedule, lambda each: Counting(each, 0.01), two_optimisers, "RMSprop"]
)
def test_a_resume_is_exact_with_dropout_buffers_and_any_optimiser(optimiser, precision):
    def fresh(**recorded):
        g, d = G(nn.BatchNorm2d, spectral_norm, 0.3), D(1, nn.BatchNorm2d, parametrizations.spectral_norm, 0.3)
        d.embedding.requires_grad_(False)
        noisy = {"noisy": lambda p: random.random() * (p.fake * torch.randn_like(p.fake)).mean()}
        options = {"g_terms": noisy, "g_optimizer": optimiser, "d_optimizer": optimiser}
        return trainer_of(f"run.precision={precision}", "optim.warmup=6", g=g, d=d, **options, **recorded)

    first = advanced(fresh(), 3)
    resumed = fresh(recorded=first.choices)
    resumed.load_state(first.state() | first.frozen(), first.step)
    first.averaged_generator()
    ours, theirs = (advanced(each, 2).state() for each in (resumed, first))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours if not name.endswith(".rest"))


def test_frozen_parameters_are_not_optimised_reduced_or_in_the_state():
    d = seeded(D)
    before = copy.deepcopy(d.trunk.requires_grad_(False).state_dict())
    trainer = advanced(trainer_of("optim.d_optimizer=AdamW", "optim.weight_decay=0.5", d=d), 2)
    assert_close(d.trunk.state_dict(), before, rtol=0, atol=0)
    assert list(trainer.core.d.parameters) == ["head.weight", "head.bias", "embedding.weight"]
    assert not [name for name in trainer.state() if "trunk" in name] and len(trainer.frozen()) == 2


def test_averaged_weights_get_batch_statistics_that_fit_them():
    trainer = advanced(trainer_of("optim.g_lr=0.1", "train.batch_size=64", g=seeded(G, nn.BatchNorm2d)), 3)
    averaged = trainer.averaged_generator().module
    maps = averaged.stem(torch.randn(9000, 6) + averaged.embedding(torch.arange(9000) % 3)).view(-1, 4, 4, 4)
    norm = averaged.layers[0]
    assert_close(
        (norm.running_mean, norm.running_var), (maps.mean((0, 2, 3)), maps.var((0, 2, 3))), rtol=0.1, atol=0.05
    )
    assert norm.momentum == 0.1 and not any(layer.training for layer in averaged.modules())


def test_accumulation_changes_nothing_for_plain_layers_and_says_so_for_batch_norm(capsys):
    with float64():
        whole, split = (
            advanced(
                trainer_of("train.bn_group=1", f"train.micro_batch={size}", "optim.eps=1e-4", g=seeded(G), d=seeded(D)),
                2,
            )
            for size in (8, 2)
        )
    assert_close(split.state(), whole.state(), rtol=0, atol=1e-9)
    assert not capsys.readouterr().err
    trainer_of("train.bn_group=1", "train.micro_batch=2", g=G(nn.BatchNorm2d))
    assert (
        "BatchNorm2d takes its statistics over one pass on one process: 2 of the batch's 8" in capsys.readouterr().err
    )


class Probability(D):
    def forward(self, images, labels):
        return super().forward(images, labels).sigmoid().view(-1)


class Larger(G):
    def forward(self, z, labels):
        return F.interpolate(super().forward(z, labels), 16)


def two_classes():
    d = D()
    d.embedding = nn.Embedding(2, 64)
    return d


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: {"g": nn.Linear(2, 2)}, "z_dim"),
        (lambda: {"g": Larger()}, r"gives \(4, 3, 16, 16\) for data of \(4, 3, 8, 8\)"),
        (lambda: {"d": Probability()}, "ends in a sigmoid"),
        (lambda: {"d": two_classes()}, "out of range.* 3 classes"),
        (lambda: {"d": D().requires_grad_(False)}, "all frozen"),
        (lambda: {"d_terms": {"each": lambda p: p.real_logits}}, r"'each' gave a tensor of shape \(8,\)"),
        (lambda: {"d_terms": {"d_loss": lambda p: 0}}, "has a value named 'd_loss'"),
        (lambda: {"d_terms": {"a": lambda p: 0}, "g_terms": {"a": lambda p: 0}}, "has a value named 'a'"),
        (lambda: {"d_optimizer": lambda _: torch.optim.SGD(D().parameters())}, "not its network's"),
        (lambda: {"d_optimizer": lambda each: ReduceLROnPlateau(torch.optim.SGD(each))}, "needs a loss that falls"),
        (lambda: {"d_optimizer": lambda each: None}, "must give a torch optimiser"),
    ],
)
def test_a_mistake_is_named(parts, message):
    with pytest.raises(UserError, match=message):
        advanced(trainer_of(**parts()))
