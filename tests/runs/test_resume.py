import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.runs import (
    arguments,
    assert_same_outcome,
    at_step,
    attempts,
    contents,
    lines,
    outcome,
    signal_at,
    status,
    steps_in,
)
from tests.cluster.warm import Command, fail, succeed


def test_a_run_leaves_its_files(left_alone):
    assert status(left_alone) | {"state": "finished", "step": 12} == status(left_alone)
    assert [line["step"] for line in lines(left_alone)] == [3, 6, 9, 12]
    wanted = "d_loss g_loss real_logit fake_logit g_grad_norm d_grad_norm g_sigma_max d_sigma_max data_wait seconds"
    assert all(set(wanted.split()) < set(line) and line["images_per_second"] > 0 for line in lines(left_alone))
    assert steps_in(left_alone / "checkpoints") == [4, 8, 12]
    assert steps_in(left_alone / "snapshots") == [6, 12]
    assert sorted(path.name for path in (left_alone / "samples").iterdir()) == ["12.png", "6.png"]
    [attempt] = attempts(left_alone)
    assert attempt["versions"]["torch"] == torch.__version__ and attempt["world_size"] == 1
    assert attempt["data_fingerprint"] and attempt["choices"]["precision"] == "fp32"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"])
def test_a_signal_saves_and_the_same_command_ends_with_the_same_bits(name, train, run, left_alone):
    twice = at_step(5, f"os.kill(os.getpid(), signal.{name}); os.kill(os.getpid(), signal.{name})")  # as by `timeout`
    assert name in succeed(*train(), prelude="import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)" + twice)
    assert (status(run)["state"], status(run)["step"]) == ("preempted", 5)
    assert steps_in(run / "checkpoints") == [4, 5]
    succeed(*train())
    assert_same_outcome(run, left_alone)
    assert [attempt["step"] for attempt in attempts(run)] == [0, 5]
    seconds = [line["seconds"] for line in lines(run)]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize("step", [2, 7, 11])
def test_a_kill_repeats_no_line(step, train, run, left_alone):
    assert Command(*train(), prelude=signal_at(step, "SIGKILL")).wait() == -signal.SIGKILL
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 1, "d_lo')
    succeed(*train())
    assert_same_outcome(run, left_alone)
    assert len((run / "metrics.jsonl").read_text().splitlines()) == 4


def test_every_kind_of_state_resumes(train, shards, run, tmp_path):
    recipe = "run.precision=fp16 train.d_steps=2 optim.schedule=cosine optim.warmup=3 loss.lecam=0.1 loss.lecam_start=2"
    recipe += " loss.r1=0.1 loss.penalty_every=4 augment.policy=color,translation augment.adaptive=true"
    recipe += " augment.ramp_images=100 augment.dequantise=true train.fake_conditions=drawn data.balanced=true"
    succeed("train", *arguments(shards, tmp_path / "alone", *recipe.split()))
    succeed(*train(*recipe.split()), prelude=signal_at(7, "SIGTERM"))
    succeed(*train(*recipe.split(), "data.workers=2"))
    assert_same_outcome(run, tmp_path / "alone")


def test_a_signal_to_one_rank_saves_all_at_that_step(train, run, left_alone_on_two):
    succeed(*train(), ranks=2, prelude=signal_at(5, "SIGTERM", rank=1))
    assert (status(run)["state"], status(run)["step"]) == ("preempted", 5)
    succeed(*train(), ranks=2)
    assert_same_outcome(run, left_alone_on_two)


def test_a_signal_that_also_reaches_the_readers_saves(train, run, left_alone):
    succeed(*train("data.workers=2"), prelude=at_step(5, "os.killpg(0, signal.SIGTERM); time.sleep(0.3)"))
    assert (status(run)["state"], status(run)["step"]) == ("preempted", 5)
    succeed(*train())
    assert_same_outcome(run, left_alone)


def test_the_ranks_of_a_killed_launcher_save_and_make_way(train, run):
    first = Command(*train("train.steps=100000", "checkpoint.every=0"), ranks=2).until(lambda: lines(run))
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    succeed(*train("train.steps=100000"), env={"DISTGAN_STOP_FILE": run})  # any path that exists stops it
    assert attempts(run)[1]["step"] >= 3


def test_other_ranks_and_workers_see_the_same_images(train, shards, run, tmp_path, left_alone):
    def recording(folder, stop=0):
        folder.mkdir(exist_ok=True)
        keep = f"torch.save(batch[0].clone(), f'{folder}/{{self.step}}-{{self.runtime.rank}}.pt')"
        return "import torch\n" + signal_at(stop, "SIGTERM").replace(
            "    if self.step", f"    {keep}\n    if self.step"
        )

    def seen(folder, step):
        return torch.cat([torch.load(path) for path in sorted(folder.glob(f"{step}-*.pt"))], 1)

    alone, moved = tmp_path / "seen-alone", tmp_path / "seen-moved"
    succeed("train", *arguments(shards, tmp_path / "alone"), prelude=recording(alone))
    succeed(*train(), prelude=recording(moved, stop=3))
    succeed(*train("data.workers=1"), ranks=2, prelude=recording(moved, stop=7))
    succeed(*train("data.workers=3"), prelude=recording(moved))
    assert [attempt["world_size"] for attempt in attempts(run)] == [1, 2, 1]
    assert all(torch.equal(seen(moved, step), seen(alone, step)) for step in range(1, 13))
    for ours, theirs in zip(lines(run), lines(left_alone), strict=True):
        assert ours["d_loss"] == pytest.approx(theirs["d_loss"], abs=0.02)


def test_steps_can_be_raised(train, run, left_alone):
    succeed(*train("train.steps=7"))
    succeed(*train())
    ours, theirs = outcome(run), outcome(left_alone)
    assert [line for line in ours.pop("log") if line["step"] != 7] == theirs.pop("log")
    assert ours == theirs
    assert "beyond train.steps=7" in fail(*train("train.steps=7"))


def test_a_finished_run_is_left_as_it_is(train, run, left_alone):
    shutil.copytree(left_alone, run)
    before = contents(run)
    assert "has finished" in succeed(*train())
    assert contents(run) == before


def test_a_checkpoint_alone_is_enough(train, run, left_alone):
    shutil.copytree(left_alone / "checkpoints/8", run / "checkpoints/8")
    assert "generator.width: 4 before, 8 now" in fail(*train("generator.width=8"))
    succeed(*train())
    assert outcome(run)["state"] == outcome(left_alone)["state"]


def test_checkpoints_by_minutes_are_agreed_between_ranks(train, run, left_alone_on_two):
    succeed(*train("checkpoint.every=0", "checkpoint.minutes=1e-9"), ranks=2)
    kept = steps_in(run / "checkpoints")
    assert len(kept) == 3 + 5 and kept[-3:] == [10, 11, 12]
    assert_same_outcome(run, left_alone_on_two)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name, damage",
    [
        ("state.safetensors", flip_a_bit),
        ("state.safetensors", lambda path: os.truncate(path, 100)),
        ("checkpoint.json", flip_a_bit),
        ("SHA256SUMS", os.unlink),
    ],
)
def test_a_damaged_checkpoint_falls_back(name, damage, train, run, left_alone):
    shutil.copytree(left_alone, run)
    damage(run / "checkpoints/12" / name)
    output = succeed(*train())
    assert "checkpoint 12 is damaged" in output and "at step 8" in output
    assert_same_outcome(run, left_alone)
    assert (run / "abandoned/1/snapshots/12").is_dir()


def test_a_run_without_checkpoints_is_never_started_over(train, run, left_alone):
    shutil.copytree(left_alone, run)
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert "no intact checkpoint" in fail(*train())
    assert contents(run) == before


def test_a_newer_format_is_refused(train, run, left_alone):
    shutil.copytree(left_alone, run)
    description = run / "checkpoints/12/checkpoint.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"version": 99}))
    assert "Upgrade distgan" in fail(*train())


def test_a_failed_write_loses_nothing(train, run, left_alone):
    succeed(*train(), prelude=signal_at(5, "SIGTERM"))
    before = contents(run / "checkpoints")
    limit = (run / "checkpoints/5/state.safetensors").stat().st_size - 1
    full = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    message = fail(*train("snapshot.every=0"), prelude=full)
    assert "disk or the quota full" in message and f"{run}/checkpoints/8'" in message
    assert contents(run / "checkpoints") == before
    succeed(*train())
    assert_same_outcome(run, left_alone)


def test_checkpoints_hold_no_pickle(left_alone):
    folder = left_alone / "checkpoints/12"
    assert sorted(path.name for path in folder.iterdir()) == ["SHA256SUMS", "checkpoint.json", "state.safetensors"]
    parts = {name.partition(".")[0] for name in load_file(folder / "state.safetensors")}
    assert parts >= {"generator", "discriminator", "average", "g_optimiser", "d_optimiser"}


@pytest.mark.gpu
@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_a_deterministic_gpu_run_resumes_exactly(execution, train, shards, run, tmp_path):
    mode = ["run.deterministic=true", "run.precision=auto", f"run.execution={execution}"]
    on_gpu = {"env": {"ACCELERATE_USE_CPU": "false"}}
    succeed("train", *arguments(shards, tmp_path / "alone", *mode), **on_gpu)
    succeed(*train(*mode), prelude=signal_at(5, "SIGTERM"), **on_gpu)
    assert status(run)["state"] == "preempted"
    succeed(*train(*mode), **on_gpu)
    assert attempts(run)[-1]["device"] == "cuda"
    assert_same_outcome(run, tmp_path / "alone")
