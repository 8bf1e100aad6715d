"""The commands, as users run them on a GPU."""

import json
import re

import numpy as np
import pytest

from tests.cluster.runs import arguments, attempts, lines, make_shards
from tests.helpers import distgan, launcher, run
from tests.mock_gpu.device import ON_THE_DEVICE, captures

# The mock's NCCL moves no data, so what the ranks tell each other goes by gloo. Tensors still go by NCCL.
TWO_RANKS = """
import functools, signal, time
import torch.distributed as dist
from distgan.training import trainer

gather, by_gloo = dist.all_gather_object, functools.cache(lambda: dist.new_group(backend="gloo"))
dist.all_gather_object = lambda values, value: gather(values, value, by_gloo())
trainer.compile_step = lambda *_: None
{more}
from distgan.cli.app import main
main()
"""

ONE_RANK_FAILS = """
def advance(self, *batch):
    if self.runtime.rank == 1:
        raise {error}
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # which saves the launcher its 30 s
    time.sleep(800)  # as in an all-reduce
trainer.Trainer.advance = advance
dist.destroy_process_group = lambda: time.sleep(800)  # as NCCL's does until the others come
"""


def on_two_gpus(folder, *overrides, more="", ok=True):
    (folder / "ranks.py").write_text(TWO_RANKS.format(more=more))
    words = arguments(make_shards(folder), folder / "run", *overrides)
    return run([*launcher(2), folder / "ranks.py", "train", *words], ON_THE_DEVICE | {"MOCK_GPUS": 2}, ok=ok)


def test_cifar10_is_packed_trained_through_a_graph_resumed_sampled_and_scored(cifar10, inception_weights, tmp_path):
    def command(*words):
        return distgan(*words, env=ON_THE_DEVICE | {"DISTGAN_INCEPTION_WEIGHTS": inception_weights}, cwd=tmp_path)

    command("pack", cifar10 / "test", "shards", "--size", 32)
    train = ("train", "tiny", "data.path=shards", "run.dir=run", "run.execution=graph", "log.every=2")
    scoring = ("eval.every=4", "eval.count=64", "eval.real_count=64")
    (nodes,) = captures(command(*train, *scoring, "train.steps=5").stderr)
    assert nodes <= 400
    assert captures(command(*train, *scoring, "train.steps=9").stderr) == [nodes]
    first, second = attempts(tmp_path / "run")
    assert first["choices"] == second["choices"] and (second["device"], second["step"]) == ("cuda", 5)
    assert [line["step"] for line in lines(tmp_path / "run") if "fid" in line] == [4, 5, 8, 9]

    command("sample", "run", "--out", "samples.npz", "--count", 300)
    assert np.load(tmp_path / "samples.npz")["arr_0"].shape == (300, 32, 32, 3)
    counts = ("--count", 300, "--real-count", 300)
    command("eval", "run", cifar10 / "test", "--metrics", "all", *counts, "--json", "score.json")
    assert json.loads((tmp_path / "score.json").read_text())["device"] == "cuda"


def test_two_ranks_capture_their_all_reduces(tmp_path):
    done = on_two_gpus(tmp_path, "run.execution=graph", "train.bn_group=8", "data.resident=true")
    assert len(captures(done.stderr)) == 2 and len(re.findall("on [23] streams", done.stderr)) == 2
    assert attempts(tmp_path / "run")[0]["world_size"] == 2


@pytest.mark.parametrize("kind, cause", [("ValueError", "a fault"), ("RuntimeError", "CUDA out of memory")])
def test_a_rank_that_fails_ends_the_job_with_its_cause(kind, cause, tmp_path):
    done = on_two_gpus(tmp_path, more=ONE_RANK_FAILS.format(error=f"{kind}({cause!r})"), ok=False)
    assert cause in done.stderr and "hangs" not in done.stderr
    assert f"{kind}: {cause}" in distgan("status", tmp_path / "run").stdout
