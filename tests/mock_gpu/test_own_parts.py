"""A user's parts are replayed in a graph only where a replay does what Python would."""

import functools
import random
import re

import pytest
import torch
from torch.nn.utils.parametrizations import spectral_norm

from distgan.training.compilation import compile_step
from tests.mock_gpu.device import CUDA, captures, graphed, launches
from tests.networks import advanced, make_trainer, spec_of
from tests.training.plain import D, G


def on_the_mock(objects, *recipe):
    networks = {
        "generator.architecture": G(dropout=0.1),
        "discriminator.architecture": D(2, wrap=spectral_norm),
    }
    trainer = make_trainer(
        "run.precision=auto", *recipe, spec=spec_of(size=8), runtime=CUDA, objects=networks | objects
    )
    torch.compiler.reset()
    compile_step(trainer.core, CUDA, functools.partial(torch.compile, backend="eager", dynamic=False))
    trainer.choices["execution"] = "graph"
    return graphed(trainer)


def capturable(parameters):
    return torch.optim.RMSprop(parameters, torch.tensor(1e-3, device="cuda"), capturable=True)


def test_plain_modules_terms_and_a_capturable_optimiser_are_captured(capfd):
    terms = {"noisy": lambda p: p.discriminator(p.real + torch.randn_like(p.real), p.real_labels).square().mean()}
    trainer = advanced(on_the_mock({"loss.d_terms": terms, "optim.d_optimizer": capturable}, "optim.clip=1"), 3)
    assert len(captures(capfd.readouterr().err)) == 1
    assert launches(lambda: advanced(trainer))["GRAPH"] == 1


class Counter:
    calls = 0

    def __call__(self, p):
        self.calls += 1
        return p.fake.mean() * (self.calls % 16 == 0)


@pytest.mark.parametrize(
    ("objects", "reason"),
    [
        ({"loss.g_terms": {"ramp": lambda p: p.step * p.fake.mean()}}, "the term 'ramp' runs eagerly"),
        ({"loss.g_terms": {"coin": lambda p: random.random() * p.fake.mean()}}, "on the CPU|'coin' runs eagerly"),
        ({"loss.g_terms": {"lazy": Counter()}}, "recompile"),
        ({"optim.g_optimizer": "SGD"}, "a tensor for its rate"),
    ],
)
def test_what_a_replay_would_freeze_is_not_captured(objects, reason, capfd):
    trainer = advanced(on_the_mock(objects), 4)
    said = capfd.readouterr().err
    assert said.count("cannot be captured") == 1 and re.search(reason, said.partition("without one")[2])
    assert not launches(lambda: advanced(trainer))["GRAPH"]
