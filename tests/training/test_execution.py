"""Eager, compiled and replayed steps agree."""

import functools
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distgan.config.model import NetworkSettings
from distgan.core.errors import UserError
from distgan.models.discriminator import Head, Verdict
from distgan.models.layers import WIDE, Conv, Linear
from distgan.runtime.compiler import compiled
from distgan.training import compilation
from distgan.training.planning import choices
from distgan.training.planning.footprint import measure_footprint
from tests.helpers import distgan, run
from tests.networks import CPU, advanced, float64, make_trainer, spec_of
from tests.training.test_schedules import SHORT_BURN_IN
from tests.training.test_step import EVERYTHING


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_the_compiled_step_agrees_with_the_eager_one():
    recipe = (*EVERYTHING, "train.bn_group=4", "train.micro_batch=4", "optim.eps=1e-2", "loss.penalty_every=1")
    eager, fast = (
        make_trainer(*recipe, f"run.execution={mode}", spec=spec_of(size=8)) for mode in ("eager", "compiled")
    )
    assert fast.choices["execution"] == "compiled"
    for _ in range(4):
        assert_close(advanced(fast).state(), advanced(eager).state(), rtol=1e-3, atol=2e-4)


def test_compiled_layers_never_call_the_pooling_kernel_that_is_wrong_on_cuda():
    layer = Conv(4, WIDE, 3, NetworkSettings(spectral_norm=False), "down")
    layer.initialise("normal")
    x, fast = torch.randn(2, 4, 8, 8, requires_grad=True), torch.compile(layer)
    fast(x).sum().backward()
    with torch.profiler.profile() as profile:
        fast(x).sum().backward()
    called = {event.name for event in profile.events()}
    assert "aten::convolution_backward" in called and "aten::avg_pool2d_backward" not in called


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("class", ("discriminator.head=reacgan", "loss.adversarial=relativistic", "train.recompute=true")),
        ("class", ("discriminator.head=adcgan", "discriminator.architecture=deep", "discriminator.depth=1")),
        ("vector", ("discriminator.head=concat-hidden", "train.bn_group=4", "train.micro_batch=4")),
        ("multilabel", ("discriminator.head=acgan", "generator.spectral_norm=true")),
        ("none", ("loss.r1=1", "loss.penalty_every=2")),
        ("image", ("generator.architecture=superres", "generator.z_dim=2", "augment.policy=translation")),
    ],
)
def test_each_variant_is_traced_whole_and_once(kind, recipe):
    compiler = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False)
    with float64():
        eager, traced = (make_trainer(*recipe, spec=spec_of(kind, 32 if kind == "image" else 8)) for _ in range(2))
        compilation.compile_step(traced.core, CPU, compiler)
        if kind == "multilabel":  # as on CUDA
            for replica in (traced.core.g, traced.core.d):
                replica.prepare_all = compiler(replica.prepare_all)
        advanced(traced, 2)  # with a penalty and without
        graphs = counters["stats"]["unique_graphs"]
        assert_close(advanced(traced).state(), advanced(eager, 3).state(), rtol=1e-6, atol=1e-6)
    assert counters["stats"]["unique_graphs"] == graphs


class RecordedGraph(TorchDispatchMode):
    """A stand-in for a CUDA graph: the same operations again on the same memory, with no Python in between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        self.calls.append((operator, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, result in self.calls:
            if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                again = operator(*arguments, **options)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new.reshape(old.shape))


def test_replays_get_fresh_noise_data_and_rates(monkeypatch):
    """The mock GPU captures for real, but gives no values."""
    recipe = (*EVERYTHING, *SHORT_BURN_IN, "optim.schedule=linear", "train.ema_start=6", "loss.lecam_start=7")
    trainer = make_trainer(*recipe)

    def capture(work, stream):
        before = {name: value.clone() for name, value in trainer.state().items()}
        with RecordedGraph() as graph:
            work()
        for name, value in trainer.state().items():
            value.copy_(before[name])  # a real capture computes nothing
        return graph, None

    monkeypatch.setattr(compilation, "capture", capture)
    for name, value in {"Stream": Mock(), "current_stream": Mock(), "stream": nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    trainer._run = compilation.GraphedStep(trainer.core, CPU)
    assert_close(advanced(trainer, 9).state(), advanced(make_trainer(*recipe), 9).state(), rtol=0, atol=0)


def test_the_compiled_gradient_of_a_float32_layer_stays_in_float32():
    layer, x = Linear(64, 64, NetworkSettings(spectral_norm=False)), torch.randn(8, 64)
    layer.initialise("normal")
    with torch.autocast("cpu", torch.bfloat16):
        loss = compiled(lambda x: layer(x).square().sum(), CPU.device)(x)
    assert_close(torch.autograd.grad(loss, layer.weight)[0], 2 * layer(x).T @ x, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("chosen", [(), ("TORCHINDUCTOR_CACHE_DIR",), ("TRITON_CACHE_DIR",)])
def test_the_compiler_s_caches_are_where_the_user_put_them(chosen, tmp_path):
    script = """
import torch._dynamo, torch._inductor.runtime.cache_dir_utils as places
from distgan.runtime.compiler import compiled
compiled(torch.sin, torch.device("cpu"))
print(places.cache_dir(), places.triton_cache_dir(0))
"""
    unset = ["env", "-u", "TORCHINDUCTOR_CACHE_DIR", "-u", "TRITON_CACHE_DIR", f"DISTGAN_CACHE={tmp_path}/ours"]
    places = run([*unset, *(f"{name}={tmp_path}/theirs" for name in chosen), sys.executable, "-c", script]).stdout
    inductor, triton = (Path(place).relative_to(tmp_path).parts[0] for place in places.split())
    assert (inductor == "theirs", triton == "theirs") == ("TORCHINDUCTOR_CACHE_DIR" in chosen, bool(chosen))


def test_a_run_without_a_compiler_says_so_once_and_goes_on(demo_shards, tmp_path):
    words = ["train", "tiny", f"data.path={demo_shards}", f"run.dir={tmp_path}/run", "train.steps=2"]
    done = distgan(*words, "run.execution=compiled", env={"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": tmp_path})
    assert done.stderr.count("The compiler does not work here") == 1
    assert '"execution": "eager"' in (tmp_path / "run/attempts.jsonl").read_text()


def test_short_runs_never_wait_for_a_compiler_and_long_ones_do(monkeypatch):
    monkeypatch.setattr(choices, "compiler_problem", lambda _: None)
    modes = [make_trainer(f"train.steps={steps}").choices["execution"] for steps in (2000, 10**6)]
    assert modes == ["eager", "compiled"]
    recorded = make_trainer().choices
    assert make_trainer("train.steps=1000000", recorded=recorded).choices == recorded


def test_less_memory_takes_smaller_passes_and_then_recomputation_but_never_splits_a_group(monkeypatch):
    chosen = []
    for megabytes in (64, 16, 8, 6, 4, 3, 2, 1):
        monkeypatch.setattr(choices, "usable_memory", lambda _, megabytes=megabytes: megabytes * 10**6)
        trainer = make_trainer("train.batch_size=256", "train.bn_group=16")
        chosen.append((trainer.choices["recompute"], trainer.choices["micro_batch"]))
        assert trainer.core.group.share == 16 and trainer.plan.micro * trainer.plan.passes == 256
    assert chosen[0] == (False, 256) and (False, 16) in chosen and chosen[-1] == (True, 16)


def test_a_resume_keeps_its_passes_while_they_fit(monkeypatch):
    recipe = ("train.batch_size=256", "train.bn_group=16", "discriminator.attention=8")
    first = make_trainer(*recipe, "train.micro_batch=128").choices

    def resumed(gigabytes, *more):
        monkeypatch.setattr(choices, "usable_memory", lambda _: gigabytes * 10**9)
        found = make_trainer(*recipe, *more, recorded=first).choices
        assert found["estimated_gb"] <= gigabytes
        return found["micro_batch"]

    assert resumed(100) == resumed(1.1 * first["estimated_gb"]) == 128
    assert resumed(0.7 * first["estimated_gb"]) == 64
    assert resumed(1.1 * first["estimated_gb"], "loss.r1=1", "train.g_batch_multiple=2") < 128


class Normalising(Head):
    def __init__(self, settings, spec, trunk):
        super().__init__(settings, spec, trunk)
        self.layers = nn.Sequential(nn.BatchNorm1d(trunk.width), nn.Linear(trunk.width, 1))

    def forward(self, features, y):
        return Verdict(self.layers(features)[:, 0])


def test_torch_s_batch_norm_is_never_split_into_passes(monkeypatch, capsys):
    recipe = (f"discriminator.head={__name__}:Normalising", "train.bn_group=2")
    with pytest.raises(UserError, match=r"BatchNorm1d, train.micro_batch=2 would change the mathematics"):
        make_trainer(*recipe, "train.micro_batch=2")
    monkeypatch.setattr(choices, "usable_memory", lambda _: 1000)
    assert make_trainer(*recipe).plan.micro == 8
    assert "BatchNorm1d takes its statistics over all that one process holds" in capsys.readouterr().err


@torch.compile(backend="eager")
def compiled_by_its_author(x):
    return x * torch.compiler.is_compiling()


class OddHead(Head):
    def __init__(self, settings, spec, trunk):
        super().__init__(settings, spec, trunk)
        self.layers = nn.Sequential(nn.LazyLinear(4), nn.Dropout(), nn.utils.weight_norm(nn.Linear(4, 1)))
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, features, y):
        self.passes += 1
        return Verdict(self.layers(compiled_by_its_author(features))[:, 0])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_memory_estimate_takes_torch_s_layers_and_leaves_no_trace():
    trainer = advanced(make_trainer(f"discriminator.head={__name__}:OddHead"))
    before = {name: value.clone() for name, value in trainer.state().items()} | {"random": torch.get_rng_state()}
    assert measure_footprint(trainer.objective, trainer.plan, CPU).traffic > 0
    assert_close(trainer.state() | {"random": torch.get_rng_state()}, before, rtol=0, atol=0)
    assert compiled_by_its_author(torch.ones(()))
