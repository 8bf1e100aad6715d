"""CUDA against the CPU, and the faster precisions against float32."""

import pytest
import torch

from distgan.evaluation import score
from tests.evaluation.making import pixels, snapshot

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("inception")]


@pytest.mark.parametrize("protocol", ["clean", "legacy_pytorch", "adm"])
def test_every_metric_equals_the_cpus(protocol):
    sides = [(pixels(24, seed), ["ant", "bee"] * 12) for seed in range(2)]
    before = torch.backends.cudnn.conv.fp32_precision
    cpu, cuda = (score(*sides, metrics="all", protocol=protocol, device=on, cache=False) for on in ("cpu", "cuda"))
    assert torch.backends.cudnn.conv.fp32_precision == before
    for name in cpu["metrics"]:
        assert cuda[name] == pytest.approx(cpu[name], rel=1e-4, abs=1e-5), name


def test_a_model_is_sampled_on_the_gpu(tmp_path):
    model = snapshot(tmp_path / "model")
    cpu, cuda = (score(model, pixels(24), count=24, device=on, cache=False)["fid"] for on in ("cpu", "cuda"))
    assert cuda == pytest.approx(cpu, rel=0.01)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_faster_precisions_stay_near_float32(precision, cifar10):
    sides = cifar10 / "train", cifar10 / "test"
    exact, fast = (score(*sides, precision=used, device="cuda")["fid"] for used in ("fp32", precision))
    print(f"{precision} changes FID by {fast / exact - 1:.2g} of it")  # a default may move it by 0.001 at most
    assert fast == pytest.approx(exact, rel=0.02)
