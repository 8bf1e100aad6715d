"""Scores, retention, trackers and `status`."""

import itertools
import json
import signal
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distgan.report.page import write_report
from distgan.runs.retention import steps_to_keep
from tests.cluster.runs import assert_same_outcome, at_step, contents, lines, outcome, signal_at, status, steps_in
from tests.cluster.warm import Command, fail, succeed
from tests.data.servers import Files, serving

LEAN = ["checkpoint.keep=1", "checkpoint.milestones=0", "snapshot.keep=1", "snapshot.milestones=0"]


def scoring(extra="pass"):
    """An evaluator for which step 4 is the best."""
    return f"""
import json, os, signal, time, distgan.evaluation.monitor as module
class Scores:
    def __init__(self, settings, runtime): self.count = settings.eval.count
    def __call__(self, snapshot):
        assert (snapshot / "generator.safetensors").is_file()
        step = int(snapshot.name)
        {extra}
        (snapshot.parents[1] / "eval").mkdir(exist_ok=True)
        (snapshot.parents[1] / f"eval/{{step}}.json").write_text(json.dumps({{"count": self.count}}))
        return {{"fid": abs(step - 4) + self.count}}
module.Monitor = Scores
"""


def test_the_best_step_is_kept_across_a_resume_and_training_is_untouched(train, run, left_alone):
    words = train("eval.every=2", "eval.count=10", *LEAN)
    succeed(*words, prelude=scoring() + signal_at(6, "SIGTERM"))
    assert [line["step"] for line in lines(run)] == [2, 3, 4]  # no time is spent on a score after a signal
    succeed(*words, prelude=scoring())
    assert {line["step"]: line["fid"] for line in lines(run) if "fid" in line} == {
        step: abs(step - 4) + 10 for step in range(2, 13, 2)
    }
    assert steps_in(run / "checkpoints") == steps_in(run / "snapshots") == [4, 12]
    assert outcome(run)["state"] == outcome(left_alone)["state"]
    assert [line["d_loss"] for line in lines(run) if line["step"] % 3 == 0] == [n["d_loss"] for n in lines(left_alone)]
    assert "fid 10 at step 4" in succeed("status", run)

    # Scores of another count are not compared with the old ones, and turning them off loses neither best.
    succeed(*train("eval.every=2", "eval.count=20", "train.steps=16", *LEAN), prelude=scoring())
    succeed(*train("train.steps=18", "eval.every=0", *LEAN))
    assert steps_in(run / "snapshots") == [4, 14, 18]


def test_a_kill_in_the_last_score_costs_no_training(train, run):
    wait = "while not (snapshot.parents[1] / 'checkpoints/12').exists(): time.sleep(0.01)"
    killed = Command(*train("eval.every=12"), prelude=scoring(f"{wait}\n        os.kill(os.getpid(), signal.SIGKILL)"))
    assert killed.wait() == -signal.SIGKILL
    assert "at step 12" in succeed(*train("eval.every=12"), prelude=scoring())
    assert status(run)["state"] == "finished" and "fid" in lines(run)[-1] and len(lines(run)) == 4


@pytest.mark.parametrize("last", [9, 40, 1000])
def test_milestones_cover_the_run_wherever_it_ends(last):
    kept = set()
    for step in range(1, last + 1):
        kept = steps_to_keep(kept | {step}, newest=3, milestones=5, best={2})
        assert len(kept) <= 3 + 5 + 1
    assert kept >= {2, last - 2, last - 1, last}
    assert max(b - a for a, b in itertools.pairwise([0, *sorted(kept)])) <= 2 * last / 6


def test_the_disk_that_a_run_announces_is_enough(train, run):
    output = succeed(*train("checkpoint.minutes=0", "generator.width=64", "generator.multipliers=2,2"))
    announced = float(output.split("needs up to ")[1].split("MB")[0]) * 1e6
    used = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    assert used < announced < 2 * used


def test_tensorboard_shows_each_step_once(train, run):
    words = train("log.trackers=tensorboard", "log.every=1")
    Command(*words, prelude=signal_at(7, "SIGKILL")).wait()
    succeed(*words)
    events = EventAccumulator(str(run / "logs/tensorboard")).Reload().Scalars("d_loss")
    assert [event.step for event in events] == list(range(1, 13))
    assert [event.value for event in events] == pytest.approx([line["d_loss"] for line in lines(run)])


def wandb_records(path):
    """The file is a LevelDB log of protobuf records: blocks of 32 kB, in which each part has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def test_weights_and_biases_gets_the_metrics_by_our_steps_and_no_secret(train, run, shards, tmp_path):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "no_proxy": "127.0.0.1"}
    offline |= {f"WANDB_{kind}_DIR": tmp_path / "wandb" for kind in ("CACHE", "CONFIG", "DATA")}
    offline |= {"DISTGAN_CACHE": tmp_path / "cache", "SLURM_EXPORT_ENV": "ALL,HF_TOKEN=hushhush"}
    with serving(Files, folder=shards, token="?sig=hushhush") as server:
        words = train("log.trackers=wandb,tensorboard", f"data.path={server.url}?sig=hushhush", "data.resident=true")
        output = succeed(*words, env=offline, prelude=at_step(2, "print('hush' * 2)"))
    assert "failed" not in output
    write_report([run])
    assert [path for path, content in contents(tmp_path).items() if b"hushhush" in content] == [run / "config.yaml"]
    assert (run / "config.yaml").stat().st_mode & 0o077 == 0

    [path] = (run / "logs/wandb").glob("offline-run-*/*.wandb")
    records = list(wandb_records(path))
    assert any((record.metric.glob_name, record.metric.step_metric) == ("*", "step") for record in records)
    rows = [{item.key or item.nested_key[0]: item.value_json for item in record.history.item} for record in records]
    logged = [(int(row["step"]), float(row["d_loss"])) for row in rows if row]
    assert logged == [(line["step"], line["d_loss"]) for line in lines(run)]


def test_a_high_data_wait_is_logged_and_gets_advice(train, run):
    slow = """
import time, distgan.training.outputs.telemetry as telemetry
from distgan.data.loading.stream import Stream
telemetry.ADVICE_SECONDS = 0
class Slow(Stream):
    waited = property(lambda _: time.monotonic() / 2, lambda *_: None)
import distgan.training.attempt; distgan.training.attempt.Stream = Slow
"""
    assert succeed(*train(), prelude=slow).count("raise data.workers") == 1
    assert all(0.3 < line["data_wait"] <= 1 for line in lines(run))


def test_status_shows_how_far_a_run_is(train, run, tmp_path):
    succeed(*train(), prelude=signal_at(7, "SIGTERM"))
    text = succeed("status", run)
    assert all(words in text for words in ("preempted: SIGTERM", "7 of 12", "images/s", "time left", "from step 0"))
    report = json.loads(succeed("status", run, "--json"))
    assert report["seconds_left"] == pytest.approx(5 * 8 / report["images_per_second"])
    assert "holds no run" in fail("status", tmp_path / "nothing")


def test_super_resolution_pictures_the_same_images_after_a_resume(shards, run, tmp_path):
    model = ["generator.width=4", "discriminator.width=4", "data.size=32", "train.batch_size=2", "train.d_steps=1"]
    rest = ["train.steps=3", "run.execution=eager", "snapshot.standing_batches=1", "log.trackers=[]", "eval.every=0"]
    words = ["train", "superres-imagenet128", *model, *rest, f"data.path={shards}"]
    succeed(*words, f"run.dir={tmp_path / 'alone'}")
    succeed(*words, f"run.dir={run}", prelude=signal_at(2, "SIGTERM"))
    succeed(*words, f"run.dir={run}")
    assert_same_outcome(run, tmp_path / "alone")
