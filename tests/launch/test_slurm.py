import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster.runs import arguments, assert_same_outcome, attempts, lines, status
from tests.cluster.warm import fail, succeed
from tests.helpers import REPOSITORY
from tests.launch.slurm import running_cluster

pytestmark = pytest.mark.xdist_group("slurm")  # its ports are fixed

# Stands in for Python where only the batch script is under test. It does what the file `plan` says for each start.
ACTOR = """#!/bin/bash
run=${@: -1}; run=${run#run.dir=}
[[ $* == *" eval "* ]] && printf '%s\\n' "$@" > "$4/scored" && exit
printf '%s\\n' "$@" > "$run/words-$SLURM_NODEID"
mapfile -t plan < "$(dirname "$0")/plan"
case ${plan[${SLURM_RESTART_COUNT:-0}]:-finished} in
wait) trap exit TERM; touch "$run/waiting"; until [[ -e $DISTGAN_STOP_FILE ]]; do sleep 0.1; done ;;
deaf) touch "$run/waiting"; sleep 600 ;;
advance) mkdir -p "$run/checkpoints/$((SLURM_RESTART_COUNT + 1))"; exit 1 ;;
crash) exit 1 ;;
*) printf %s "${plan[${SLURM_RESTART_COUNT:-0}]:-finished}" > "$DISTGAN_VERDICT_FILE" ;;
esac
"""


@pytest.fixture(scope="module")
def cluster(shared):
    if os.geteuid() or not (shutil.which("slurmctld") and shutil.which("munged")):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    with (  # a short path, since sockets lie in it
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        running_cluster(shared / "tools/slurm-up", Path(folder)) as running,
    ):
        yield running


@pytest.fixture
def submit(cluster, shards, run):
    def queue(*more, run=run, env=None, cwd=REPOSITORY):
        words = ["submit", *arguments(shards, run), "--gpus-per-node", 0, "--cpus", 1, "--time", 30, *more]
        return re.search(r"batch job (\d+)", succeed(*words, env=cluster.env | (env or {}), cwd=cwd))[1]

    yield queue
    cluster.clear()


@pytest.fixture
def acted(submit, tmp_path):
    def queue(plan, *more, **options):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        (folder / "plan").write_text("\n".join(plan.split()))
        (folder / "actor").write_text(ACTOR)
        (folder / "actor").chmod(0o755)
        return submit("--python", folder / "actor", *more, **options)

    return queue


def log(run):
    return "".join(path.read_text() for path in run.glob("logs/*.log"))


def test_submit_warning_requeue_finish(cluster, submit, tmp_path, left_alone_on_two):
    run = tmp_path / """a "run" of Bob's $(touch x) `id` 5%j #1"""
    # However quick the machine, the first start waits at a step until the warning has come.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "def hold(event, arguments):\n"
        "    if event == 'open' and str(arguments[0]).endswith('metrics.jsonl') and arguments[1] == 'a':\n"
        f"        open({str(tmp_path / 'training')!r}, 'w').close()\n"
        "        while not os.path.exists(os.environ['DISTGAN_STOP_FILE']): time.sleep(0.1)\n"
        "        time.sleep(0.6)\n"
        "if not os.environ.get('SLURM_RESTART_COUNT'): sys.addaudithook(hold)\n"
    )
    container = f"env -i PYTHONPATH={tmp_path}:{REPOSITORY}"  # it clears the environment, as --cleanenv does
    (tmp_path / "mine.py").write_text("from distgan.objectives.adversarial import Hinge as Mine")
    options = ["--nodes", 2, "--prefix", container, "--python", sys.executable, "--srun", "label"]
    job = submit("loss.adversarial=mine.py:Mine", *options, run=run, cwd=tmp_path)
    cluster.until(lambda: (tmp_path / "training").exists() or not cluster("squeue", "-h"))
    assert f"{job} (running)" in succeed("status", run, env=cluster.env), log(run)
    cluster("scancel", "--batch", "--signal=USR1", job)
    assert cluster.outcome(job) == ("COMPLETED", 1), log(run)
    assert [(attempt["job_id"], attempt["world_size"]) for attempt in attempts(run)] == [(job, 2)] * 2
    assert 0 < attempts(run)[1]["step"] < 12 and "0: Saved at step" in log(run)
    assert [line["step"] for line in lines(run)] == [3, 6, 9, 12]
    assert_same_outcome(run, left_alone_on_two)
    assert not (tmp_path / "x").exists()


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, submit, shards, run):
    job = submit("train.steps=1000000", "checkpoint.every=0", "snapshot.every=0")
    cluster.until(lambda: lines(run))
    again = ["submit", *arguments(shards, run), "train.steps=1000000", "--gpus-per-node", 0]
    assert "in use by" in fail(*again, env=cluster.env)
    cluster("scancel", job)
    assert cluster.outcome(job) == ("CANCELLED", 0)
    assert status(run)["state"] == "preempted" and status(run)["checkpoint"] == status(run)["step"]


def test_a_queued_job_is_not_queued_twice(cluster, acted, shards, run):
    job = acted("", "--sbatch", "hold")
    assert f"Job {job} is pending" in fail("submit", *arguments(shards, run), "--gpus-per-node", 0, env=cluster.env)
    assert json.loads(succeed("status", run, "--json", env=cluster.env))["state"] == "queued"


def test_what_slurm_rejects_is_reported(cluster, shards, run):
    message = fail("submit", *arguments(shards, run), "--gpus-per-node", 0, "--partition", "none", env=cluster.env)
    assert "invalid partition" in message.lower()


@pytest.mark.parametrize("partition", ["local", "graceful", "abrupt"])
def test_a_preempted_job_comes_back(partition, cluster, acted, run):
    job = acted("wait", "--partition", partition, "--nodes", 2)
    cluster.until((run / "waiting").exists)
    cluster("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert cluster.outcome(job) == ("COMPLETED", 1), log(run)


def test_the_time_limit_requeues_with_its_warning_and_without(cluster, acted, tmp_path):
    warned = acted("wait", "--time", 10, "--warning", 590, run=tmp_path / "warned")
    cut_off = acted("deaf", run=tmp_path / "cut-off")
    cluster.until((tmp_path / "cut-off/waiting").exists)
    cluster("scontrol", "update", f"JobId={cut_off}", "EndTime=now+2")  # SLURM looks at limits twice a minute
    assert cluster.outcome(warned) == cluster.outcome(cut_off) == ("COMPLETED", 1)
    assert "Warned" in log(tmp_path / "warned") and "TIME LIMIT" in log(tmp_path / "cut-off")


def test_a_job_that_is_cancelled_after_its_warning_stays_cancelled(cluster, acted, run):
    job = acted("deaf")
    cluster.until((run / "waiting").exists)
    cluster("scancel", "--batch", "--signal=USR1", job)
    cluster.until(lambda: "Warned" in log(run))
    cluster("scancel", job)
    assert cluster.outcome(job) == ("CANCELLED", 0)


@pytest.mark.parametrize(
    "plan, end",
    [
        ("crash crash", ("FAILED", 1)),
        ("crash advance crash finished", ("COMPLETED", 3)),
        ("diverged", ("FAILED", 0)),
    ],
)
def test_only_starts_without_progress_count(plan, end, cluster, acted, run):
    assert cluster.outcome(acted(plan, "--max-stalls", 2)) == end, log(run)


def test_a_sweep_is_one_array_whose_tasks_requeue_alone_and_are_scored(cluster, acted, run, shards, inception_weights):
    job = acted(
        "wait", "--sweep", "run.seed=0,1", "--nodes", 2, "--eval", env={"DISTGAN_INCEPTION_WEIGHTS": inception_weights}
    )
    first, last = runs = [run / "run.seed-0", run / "run.seed-1"]
    cluster.until(lambda: all((member / name).exists() for member in runs for name in ("words-0", "words-1")))
    words = [[(member / f"words-{node}").read_text().splitlines() for node in (0, 1)] for member in runs]
    ranks, ports = (
        [[n[n.index(key) + 1] for n in nodes] for nodes in words] for key in ("--machine_rank", "--main_process_port")
    )
    assert ranks == [["0", "1"]] * 2 and ports[0][0] == ports[0][1] != ports[1][0] == ports[1][1]
    assert "seed: 1" in (last / "config.yaml").read_text() and str(last / "config.yaml") in words[1][0]

    cluster("scancel", "--batch", "--signal=USR1", f"{job}_1")
    assert cluster.outcome(f"{job}_1") == ("COMPLETED", 1), log(run)
    assert cluster.field(f"{job}_0", "JobState") == "RUNNING" and cluster.field(f"{job}_0", "Restarts") == "0"
    cluster.until((last / "scored").exists)
    assert str(shards) in (last / "scored").read_text() and not (first / "scored").exists()
    assert len(succeed("status", run, env=cluster.env).splitlines()) == 3
