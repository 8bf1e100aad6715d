"""The CUDA paths of the step."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from distgan.doctor.layers import layer_errors, tolerance
from distgan.runtime.ranks import Runtime
from distgan.runtime.tuning import USABLE_SHARE
from tests.latents import latent_spec
from tests.networks import advanced, batch_for, float64, make_trainer, spec_of
from tests.training.plain import D, G, seeded
from tests.training.test_step import EVERYTHING
from tests.training.test_transformer import SHRUNK, aligned  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def fresh_process_state():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    torch.use_deterministic_algorithms(False)


def on_gpu(*recipe, **options):
    return make_trainer(*recipe, runtime=Runtime(torch.device("cuda", 0)), **options)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_each_layer_agrees_with_the_cpu(precision):
    errors = layer_errors(torch.device("cuda", 0), precision)
    limits = {name: 1e-3 if precision == "fp32" else tolerance(name) for name in errors}
    assert not {name: error for name, error in errors.items() if error > limits[name]}


@pytest.mark.parametrize("wide", [1, 1000])
def test_the_step_is_that_of_the_cpu(wide, monkeypatch):
    monkeypatch.setattr("distgan.models.layers.WIDE", wide)
    with float64():
        cpu, cuda = make_trainer(*EVERYTHING), on_gpu(*EVERYTHING)
        inputs = cpu.make_inputs(0, *batch_for(cpu))
        cpu.core(inputs, 0)
        cuda.core(tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs), 0)
    assert_close({name: value.cpu() for name, value in cuda.state().items()}, cpu.state(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("preset", ["light", "light-superres"])
def test_the_light_step_is_that_of_the_cpu(preset, backbone):
    recipe, options = (f"discriminator.backbone={backbone}", "optim.eps=1e-4"), {"spec": spec_of(size=32)}
    with float64():
        cpu, cuda = make_trainer(*recipe, config=preset, **options), on_gpu(*recipe, config=preset, **options)
        inputs = cpu.make_inputs(0, *batch_for(cpu))
        cpu.core(inputs, 0)
        cuda.core(tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs), 0)
    assert_close({name: value.cpu() for name, value in cuda.state().items()}, cpu.state(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 2e-3), ("bf16", 0.3)])  # a CPU's bf16 gives 0.13
def test_the_compiled_gradients_are_those_of_the_cpu(precision, limit, monkeypatch):
    monkeypatch.setattr("distgan.models.layers.WIDE", 64)  # so that both forms of resampling take part
    recipe = ("generator.width=16", "discriminator.width=16", "generator.spectral_norm=true", "optim.eps=1e-2")
    recipe += ("generator.attention=8", "discriminator.attention=8", "loss.adversarial=softplus", "train.batch_size=32")
    cpu, cuda = make_trainer(*recipe), on_gpu(*recipe, f"run.precision={precision}", "run.execution=compiled")
    for trainer in (cpu, cuda):
        for name, value in (trainer.core.g.parameters | trainer.core.d.parameters).items():
            value.data.fill_(0.5) if name.endswith("gate") else None  # at 0 attention would have no gradient
    inputs = cpu.make_inputs(0, *batch_for(cpu))
    cpu.core(inputs, 0)
    cuda.core(tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs), 0)
    assert cuda.choices["execution"] == "compiled"
    errors = {}
    for ours, exact in ((cuda.core.g, cpu.core.g), (cuda.core.d, cpu.core.d)):
        floor = 0.01 * exact.gradient.norm()  # a bias before a BN has nothing but rounding
        for name, error in exact.views(ours.gradient.cpu() - exact.gradient).items():
            errors[name] = (error.norm() / (exact.views(exact.gradient)[name].norm() + floor)).item()
    print(f"the largest relative error in {precision} is {max(errors.values()):.2g}")
    assert not {name: error for name, error in errors.items() if not error < limit}


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 0.01), ("bf16", 0.3)])
@pytest.mark.parametrize("preset", ["r3gan-cifar10", "r3gan2-cifar10"])
def test_r3gan_s_compiled_gradients_and_penalties_are_those_of_the_cpu(preset, precision, limit):
    recipe = ("generator.width=32", "discriminator.width=32", "generator.depth=1", "discriminator.depth=1")
    recipe += ("loss.r1=1", "burn_in.images=0", "optim.eps=1")
    cpu = make_trainer(*recipe, config=preset)
    cuda = on_gpu(*recipe, f"run.precision={precision}", "run.execution=compiled", config=preset)
    pairs = (cuda.core.g, cpu.core.g), (cuda.core.d, cpu.core.d)
    for ours, exact in pairs:
        ours.flat.copy_(exact.flat.add_(torch.randn_like(exact.flat), alpha=0.05))  # no block is the identity
    inputs = cpu.make_inputs(0, *batch_for(cpu))
    cpu.core(inputs, 0)
    cuda.core(tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs), 0)
    errors = [((ours.gradient.cpu() - exact.gradient).norm() / exact.gradient.norm()).item() for ours, exact in pairs]
    assert cuda.choices["execution"] == "compiled" and max(errors) < limit, errors


@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.999), ("bf16", 0.95)])
def test_the_compiled_transformer_has_the_gradients_of_the_cpu(precision, least, aligned):  # noqa: F811
    recipe = (*SHRUNK, *aligned, "generator.width=128", "discriminator.width=128", "train.batch_size=16")
    options = {"config": "latent-imagenet256", "spec": latent_spec(16)}
    cpu = make_trainer(*recipe, **options)
    cuda = on_gpu(*recipe, f"run.precision={precision}", "run.execution=compiled", **options)
    inputs = cpu.make_inputs(0, *batch_for(cpu))
    cpu.core(inputs, 0)
    cuda.core(tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs), 0)
    for ours, exact in ((cuda.core.g, cpu.core.g), (cuda.core.d, cpu.core.d)):
        assert F.cosine_similarity(ours.gradient.cpu(), exact.gradient, 0) > least


def test_graph_replays_agree_with_eager_steps_and_resume_to_the_bit(capsys):
    recipe = (*EVERYTHING, "optim.eps=1e-2", "run.deterministic=true")
    eager, graph = (on_gpu(*recipe, f"run.execution={mode}") for mode in ("eager", "graph"))
    for _ in range(8):
        assert_close(advanced(graph).state(), advanced(eager).state(), rtol=1e-2, atol=1e-3)
    assert graph.choices["execution"] == "graph" and "cannot be captured" not in capsys.readouterr().err
    torch.compiler.reset()
    resumed = on_gpu(*recipe, recorded=graph.choices)
    resumed.load_state(graph.state(), graph.step)
    assert_close(advanced(resumed, 7).state(), advanced(graph, 7).state(), rtol=0, atol=0)


def test_plain_modules_and_terms_give_the_same_steps_in_a_graph(capsys):
    def trainer(mode):
        g, d = seeded(G, torch.nn.BatchNorm2d), seeded(D, 2, torch.nn.BatchNorm2d, parametrizations.spectral_norm)
        own = {"generator.architecture": g, "discriminator.architecture": d, "loss.d_terms": {"drift": drift}}
        return on_gpu("optim.eps=1e-2", "optim.clip=1", f"run.execution={mode}", spec=spec_of(size=8), objects=own)

    def drift(p):
        return p.real_logits.square().mean()

    assert_close(advanced(trainer("graph"), 6).state(), advanced(trainer("eager"), 6).state(), rtol=1e-2, atol=1e-3)
    assert "cannot be" not in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_nearly_the_same_gradient(precision):
    exact, half = (on_gpu("generator.attention=8", f"run.precision={name}") for name in ("fp32", precision))
    half.core.d.loss_scale.clamp_(max=256)  # at its first scale, fp16 may overflow and skip the step
    assert F.cosine_similarity(advanced(half).core.d.gradient, advanced(exact).core.d.gradient, 0) > 0.98


@pytest.mark.parametrize("recompute", ["false", "true"])
def test_the_memory_estimate_covers_a_real_step(recompute):
    recipe = ("generator.width=96", "discriminator.width=96", "train.batch_size=32", f"train.recompute={recompute}")
    before = torch.cuda.memory_allocated()
    trainer = on_gpu(*recipe, "run.precision=auto", config="biggan-imagenet128", spec=spec_of(size=128))
    advanced(trainer)  # cuDNN's search takes what memory it finds
    torch.cuda.reset_peak_memory_stats()
    advanced(trainer)
    assert torch.cuda.max_memory_allocated() - before <= 1e9 * trainer.choices["estimated_gb"] / USABLE_SHARE
