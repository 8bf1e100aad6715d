"""How much the device is given to do."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distgan.config.loading import load_settings
from distgan.models.build import build_generator
from distgan.models.normalisation import PlainBatchNorm
from distgan.runtime.compiler import compiled
from distgan.sampling.generation import Renderer
from distgan.training.supervision.health import CollapseAlarm
from tests.mock_gpu.device import CUDA, full_size, launches
from tests.networks import batch_for, spec_of


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if not operator.is_view and "empty" not in str(operator):
            self.seen.append((str(operator), [leaf.shape for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]))
        return result


@pytest.mark.parametrize("preset", ["tiny", "sngan-cifar10", "biggan-cifar10", "cifar10-fast", "biggan-imagenet128"])
def test_a_line_of_the_log_takes_a_few_launches(preset):
    trainer, step = full_size(preset, "run.execution=eager", "train.batch_size=32")
    alarm, batch = CollapseAlarm(trainer.spec, trainer.prior, CUDA.device), batch_for(trainer)
    step()
    assert launches(lambda: (trainer.take_metrics(), alarm.observe(*batch))).total() <= 20


def test_attention_takes_narrow_queries_in_a_fused_kernel():
    _, step = full_size("biggan-imagenet128", "run.execution=eager", "train.batch_size=256")
    with Calls() as calls:
        step()
    work = 0
    for name, shapes in calls.seen:
        if "scaled_dot_product" in name:
            query, key, value = shapes[1:4] if "backward" in name else shapes[:3]
            with_queries, with_values = (3, 2) if "backward" in name else (1, 1)  # products of each kind
            pairs = query[:3].numel() * key[2]
            work += 2 * pairs * (with_queries * query[3] + with_values * value[3])
    assert work / 1e12 == pytest.approx(2.4, abs=0.05)


def test_sampling_normalises_a_map_in_one_pass():
    layer = PlainBatchNorm(96, 1e-5).cuda().eval()
    x = torch.empty(8, 96, 128, 128, dtype=torch.bfloat16, device="cuda", memory_format=torch.channels_last)
    with torch.no_grad(), Calls() as calls:
        normalised = layer(x)
    assert sum(x.shape in shapes for _, shapes in calls.seen) == 1
    assert (normalised.dtype, normalised.stride()) == (x.dtype, x.stride())


@pytest.mark.parametrize(("precision", "convolutions"), [("fp32", "ieee"), ("tf32", "tf32")])
def test_sampling_in_float32_does_not_round_to_tf32(precision, convolutions):
    generator, seen = build_generator(load_settings("tiny").generator, spec_of()).cuda().freeze(), []
    generator.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    Renderer(generator, 16, precision)(torch.zeros(1, generator.z_dim), torch.zeros(1, dtype=torch.int64))
    assert seen == [convolutions]


@pytest.mark.parametrize("combines", [True, False])
def test_kernels_share_a_launch_unless_the_compiler_cannot_combine_them(combines, monkeypatch, capsys):
    def refuse(*_, **__):
        raise NotImplementedError("no such kernel")

    if not combines:
        monkeypatch.setattr("torch._inductor.scheduler.Scheduler.create_combo_kernel_nodes", refuse)
    torch.compiler.reset()
    parts = [torch.empty(size + combines, device="cuda") for size in (100, 200, 300)]
    function = compiled(lambda parts: [part.sin() for part in parts], CUDA.device)
    function(parts)
    assert launches(lambda: function(parts)).total() == (1 if combines else 3)
    assert capsys.readouterr().err.count("cannot combine") == (not combines)
