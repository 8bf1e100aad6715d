"""`train.minutes`. The runs go by a clock that the test sets."""

import time
from types import SimpleNamespace

import pytest
import torch

from distgan.config.loading import load_settings
from distgan.runs import resuming
from distgan.runs.folder import RunFolder, read_records
from distgan.runtime.ranks import Runtime
from distgan.training.pace import CLOSING_SECONDS, Costs, Pace
from tests.cluster.runs import arguments, assert_same_outcome, signal_at
from tests.cluster.warm import Command
from tests.helpers import distgan, refusal

FALLING = ["optim.schedule=cosine", "checkpoint.every=0", "snapshot.every=0", "log.every=1"]
# The first step takes 11 seconds, as if it compiled, and each other takes one.
CLOCK = """
import sys, types
from distgan.training.trainer import Trainer
import distgan.api, distgan.cli.train
clock, step = types.SimpleNamespace(now=0, monotonic=lambda: clock.now), Trainer.advance
for name in ("cli.train", "training.loop", "training.pace", "training.outputs.telemetry", "training.outputs.writer"):
    sys.modules[f"distgan.{name}"].time = clock
def timed_step(self, *batch):
    clock.now += 1 if self.step else 11
    step(self, *batch)
Trainer.advance = timed_step
"""
STEPS_IN_A_MINUTE = 60 - 10 - CLOSING_SECONDS


def timed(shards, run):
    words = [word for word in arguments(shards, run, *FALLING) if not word.startswith("train.steps")]
    return ["train", *words, "train.minutes=1"]


def by_the_clock(*words, prelude="", **options):
    command = Command(*words, prelude=CLOCK + prelude, **options)
    command.wait()
    return command.output


def test_the_steps_fill_the_time_that_is_left(monkeypatch):
    words = ["train.minutes=10", "snapshot.every=100", "eval.every=500", "optim.schedule=linear"]
    asked = load_settings("tiny", [*words, "optim.decay_start=1500"])
    monkeypatch.setattr(time, "monotonic", lambda: 1100.0)
    pace = Pace(asked, 1000.0, SimpleNamespace(seconds=0), Runtime(torch.device("cpu")))
    values = pace.settle(40, Costs(step=0.2, snapshot=3, score=17))
    more = values["train.steps"] - 40
    assert more * (0.2 + 3 / 100 + 20 / 500) + 20 + CLOSING_SECONDS == pytest.approx(500, abs=0.2)
    assert values["optim.decay_start"] == round(0.75 * values["train.steps"])
    assert pace.settle(40, Costs(step=0.2, score=600)) == {"train.steps": 40, "optim.decay_start": 40}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_timed_run_equals_one_with_its_recorded_steps(shards, tmp_path, ranks):
    run = RunFolder(tmp_path / "a")
    assert f"makes train.steps={STEPS_IN_A_MINUTE} " in by_the_clock(*timed(shards, run.root), ranks=ranks)
    assert run.read_status()["steps"] == load_settings(run.config).train.steps == STEPS_IN_A_MINUTE
    assert [each["settings"]["train.steps"] for each in read_records(run.attempts)] == [STEPS_IN_A_MINUTE]
    rates = [line["g_lr"] for line in read_records(run.metrics)]
    assert rates[:17] == [1e-3] * 17 and rates[17] < 1e-3 and rates[-1] < 1e-5
    distgan("train", run.config, f"run.dir={tmp_path / 'b'}", ranks=ranks)
    assert_same_outcome(run.root, tmp_path / "b")
    assert "warning" not in distgan(*timed(shards, run.root)).stderr
    assert run.read_status()["step"] == STEPS_IN_A_MINUTE


def test_a_stop_fixes_the_steps_and_more_minutes_add_some(shards, tmp_path):
    run = RunFolder(tmp_path / "a")
    by_the_clock(*timed(shards, run.root), prelude=signal_at(3, "SIGTERM"))
    assert list(run.checkpoint_folders()) == [3]
    distgan(*timed(shards, run.root))
    assert run.read_status()["step"] == STEPS_IN_A_MINUTE
    distgan("train", run.config, f"run.dir={tmp_path / 'b'}")
    assert_same_outcome(run.root, tmp_path / "b")
    distgan("train", run.config, "train.minutes=1.5")
    assert run.read_status()["step"] == 1.5 * STEPS_IN_A_MINUTE


@pytest.mark.parametrize(("step", "signal"), [(1, "SIGTERM"), (3, "SIGKILL")])
def test_a_run_that_ends_before_it_is_timed_starts_again(shards, tmp_path, step, signal):
    run = RunFolder(tmp_path / "a")
    by_the_clock(*timed(shards, run.root), prelude=signal_at(step, signal))
    assert not run.checkpoint_folders()
    by_the_clock("train", run.config)
    assert run.read_status()["step"] == STEPS_IN_A_MINUTE


def test_a_config_that_waits_for_its_job_still_goes_by_time(shards, tmp_path):
    config, *words = timed(shards, tmp_path / "a")[1:]
    settings, stored = resuming.load_for_run(config, words), RunFolder(tmp_path / "a").config
    stored.parent.mkdir()
    for settled in (False, True):
        resuming.write_config(settings, resuming.find_origin(config, words), settled)
        assert resuming.find_origin(stored).goes_by_time(resuming.load_for_run(stored)) != settled


def test_two_lengths_are_refused(shards, tmp_path):
    assert "Give one of them" in refusal(*timed(shards, tmp_path / "a"), "train.steps=5")
    distgan("train", *arguments(shards, tmp_path / "b"))
    words = [word for word in timed(shards, tmp_path / "b") if word not in FALLING]
    assert "counts steps, not minutes" in refusal(*words)
