import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from distgan.config.data import Condition, DataSpec
from distgan.data.loading.prior import ConditionPrior
from distgan.training.supervision.health import CollapseAlarm
from tests.cluster.runs import at_step, attempts, contents, lines, status, steps_in
from tests.cluster.warm import fail, succeed

SPOIL = "next(self.discriminator.parameters()).data.fill_(float('nan'))"


def assert_finite(run):
    for path in run.rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(path).values()), path
    if (run / "metrics.jsonl").exists():
        assert not any(word in (run / "metrics.jsonl").read_text() for word in ("NaN", "Infinity"))


@pytest.mark.parametrize("step", [5, 8, 12])  # between checkpoints, unseen by the losses before one, and at the end
def test_non_finite_values_never_reach_a_checkpoint(step, train, run):
    assert "diverged" in fail(*train(), prelude=at_step(step, SPOIL))
    assert status(run)["state"] == "diverged"
    assert steps_in(run / "checkpoints") == [n for n in (4, 8) if n < step]
    assert_finite(run)
    assert "would repeat" in fail(*train())


def test_a_non_finite_optimiser_is_found_though_no_metric_shows_it(train, run):
    spoil = "next(v for k, v in self.state().items() if 'exp_avg_sq' in k).fill_(float('inf'))"
    assert "exp_avg_sq" in fail(*train(), prelude=at_step(6, spoil))
    assert status(run)["state"] == "diverged" and steps_in(run / "checkpoints") == [4]


def test_a_huge_rate_diverges_and_a_lower_one_goes_on(train, run):
    huge = train("optim.g_lr=1e6", "optim.d_lr=1e6")
    assert "diverged" in fail(*huge, ranks=2)
    assert status(run)["state"] == "diverged"
    assert_finite(run)
    succeed(*train())
    assert status(run)["state"] == "finished"


def test_a_rollback_takes_new_settings_and_keeps_what_came_later(train, run, left_alone):
    shutil.copytree(left_alone, run)
    assert "[4, 8, 12]" in fail("rollback", run, 5)
    succeed("rollback", run, 4)
    assert steps_in(run / "checkpoints") == [4] and [line["step"] for line in lines(run)] == [3]
    kept = contents(run / "abandoned/1")
    assert kept[run / "abandoned/1/metrics.jsonl"] == (left_alone / "metrics.jsonl").read_bytes()
    assert steps_in(run / "abandoned/1/snapshots") == [6, 12]
    assert "generator.width" in fail(*train("generator.width=8"))

    changed = train("optim.g_lr=1e-5", "train.d_steps=2", "loss.lecam=0.1")
    succeed(*changed)
    assert [line["g_lr"] for line in lines(run)] == [1e-3, 1e-5, 1e-5, 1e-5]
    assert attempts(run)[-1]["step"] == 4
    position = json.loads((run / "checkpoints/12/checkpoint.json").read_text())["position"]
    assert position["samples"] == 4 * 8 + 8 * 16
    assert "optim.g_lr" in fail(*train("optim.g_lr=1e-3"))


class Painter:
    """Paints z, except for some classes, which get one image."""

    def __init__(self, collapsed):
        self.collapsed = torch.tensor(collapsed, dtype=torch.int64)

    def noise_shape(self, conditions):
        return (1, 8, 8)

    def __call__(self, z, labels):
        return z * torch.where(torch.isin(labels, self.collapsed), 0.01, 0.5)[:, None, None, None]


def test_the_alarm_names_collapsed_classes_but_not_those_that_vary_little_in_the_data():
    names = tuple(f"class {index}" for index in range(20))
    spec = DataSpec(size=8, channels=1, condition=Condition(kind="class", names=names))
    alarm = CollapseAlarm(spec, ConditionPrior.uniform(20), torch.device("cpu"))
    labels = torch.arange(19).repeat(10)[None]  # the last class has not been seen yet
    images = torch.randint(256, (1, 190, 8, 8, 1), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    images[labels == 3] //= 64
    images[labels == 5] = 0
    images[labels == 6] //= 128  # black, but for a compressor's noise
    alarm.observe(images, labels)
    assert alarm.collapsed(Painter([])) == []
    assert alarm.collapsed(Painter([1, 3, 5, 6, 9, 19])) == ["class 1", "class 9", "class 19"]
    alarm.SECONDS = 0  # each look now reaches eight classes
    assert alarm.collapsed(Painter([])) == ["class 9", "class 19"]
    assert alarm.collapsed(Painter([])) == ["class 19"]


def test_a_generator_that_ignores_z_raises_the_alarm(train, run, left_alone):
    deaf = "import torch, distgan.training.supervision.health as health\n"
    deaf += "health.noise = lambda _, n, shape: torch.ones(len(n), *shape)"
    assert "nearly the same image for: ant, bee, cat" in succeed(*train(), prelude=deaf)
    assert "ant, bee, cat" in succeed("status", run)
    assert status(left_alone)["collapsed"] == []
