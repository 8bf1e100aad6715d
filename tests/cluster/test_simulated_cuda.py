"""The commands keep each tensor on the right device, which a run on the CPU alone cannot show."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.cluster.runs import arguments, attempts
from tests.cluster.warm import succeed
from tests.helpers import REPOSITORY, launcher, run
from tests.simulated_cuda import SimulatedCuda
from tests.training.test_step import EVERYTHING


def on_cuda(*words, ranks=1, env=None):
    env = {"ACCELERATE_USE_CPU": "false"} | (env or {})
    return run([*launcher(ranks), "-m", "tests.simulated_cuda", *words], env, cwd=REPOSITORY)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(3), "mixes devices"),
        (lambda x: torch.ones(3)[x.long()], "mixes devices"),
        (lambda x: (2 * x).numpy(), "NumPy"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    ],
)
def test_the_stand_in_refuses_what_cuda_does(mistake, message):
    with SimulatedCuda():
        x = torch.ones(3).to("cuda")
        assert x.is_cuda and (x * torch.tensor(2))[torch.tensor([0])].cpu().numpy() == [2]
        with pytest.raises(AssertionError, match=message):
            mistake(x)


def test_two_ranks_train_and_resume_as_one_process_on_the_cpu_does(shards, tmp_path):
    recipe = (*EVERYTHING, "train.bn_group=8", "train.recompute=true", "discriminator.head=reacgan", "optim.eps=1e-2")
    on_cuda("train", *arguments(shards, tmp_path / "cuda", *recipe, "train.steps=2", "data.resident=true"))
    on_cuda("train", *arguments(shards, tmp_path / "cuda", *recipe, "train.steps=4"), ranks=2)
    assert [attempt["device"] for attempt in attempts(tmp_path / "cuda")] == ["cuda", "cuda"]
    succeed("train", *arguments(shards, tmp_path / "cpu", *recipe, "train.steps=4"))
    cuda, cpu = (load_file(tmp_path / name / "checkpoints/4/state.safetensors") for name in ("cuda", "cpu"))
    assert_close(cuda, cpu, rtol=1e-3, atol=1e-3)


def test_samples_and_scores_are_those_of_the_cpu(shards, inception_weights, tmp_path):
    model, env = tmp_path / "run", {"DISTGAN_INCEPTION_WEIGHTS": inception_weights}
    scoring = ("eval.every=2", "eval.count=9", "eval.real_count=9", "eval.metrics=all", "train.steps=2")
    on_cuda("train", *arguments(shards, model, *scoring, "run.precision=auto"), env=env)
    found = []
    for name, command in (("cuda", on_cuda), ("cpu", succeed)):
        images, score = tmp_path / f"{name}.npz", tmp_path / f"{name}.json"
        command("sample", model, "--out", images, "--count", 9, "--truncation", 1, "--precision", "fp32")
        command("eval", images, tmp_path / "cuda.npz", "--metrics", "fid,kid", "--no-cache", "--json", score, env=env)
        found.append((np.load(images)["arr_0"].astype(int), json.loads(score.read_text())))
    (ours, our_score), (theirs, their_score) = found
    assert np.abs(ours - theirs).max() <= 1 and (our_score["device"], their_score["device"]) == ("cuda", "cpu")
    assert our_score["kid"] == pytest.approx(their_score["kid"], abs=1e-3)
