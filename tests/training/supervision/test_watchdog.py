import socket
import time

import pytest

from distgan.core.files import locked
from distgan.runs.folder import RunFolder
from distgan.runs.history import note_failure
from tests.cluster.runs import assert_same_outcome, at_step, signal_at
from tests.cluster.warm import Command, fail, succeed
from tests.helpers import free_port

QUICK = "run.hang_minutes=0.03"
BUSY = "end = time.monotonic() + 4; any(time.monotonic() > end for _ in iter(int, 1))"


def test_a_hung_rank_ends_the_job_with_its_place(train, run, left_alone_on_two):
    hang = at_step(7, "time.sleep(1000)", rank=1)
    output = fail(*train(QUICK), ranks=2, prelude=hang)
    assert "The job hangs: step 7" in output and "most recent call first" in output
    assert "The job hangs" in succeed("status", run)
    succeed(*train(), ranks=2)
    assert_same_outcome(run, left_alone_on_two)


def test_a_frozen_rank_is_named_even_while_the_others_have_no_deadline(train):
    freeze = at_step(1, f"{BUSY}; os.kill(os.getpid(), signal.SIGSTOP)", rank=1)
    command = Command(*train(QUICK), ranks=2, prelude=freeze)
    command.until(lambda: "exitcode: 1" in command.output or "closing signal" in command.output)
    command.kill()  # the launcher would, half a minute later
    assert "rank 1 on" in command.output and "has stopped responding" in command.output


def test_a_hang_with_no_deadline_is_found_by_the_silence_of_the_cores(train):
    command = Command(*train(QUICK), prelude=at_step(1, "time.sleep(1000)"))
    assert command.wait() == 1 and "no rank has computed anything" in command.output


def before(module, function, action, rank=1):
    """A prelude that runs one line of Python on one rank, ahead of a part of the start."""
    return f"""
import os, signal, time
import distgan.training.{module} as module
def act_first(*arguments, real=module.{function}, **options):
    if os.environ.get("RANK", "0") == "{rank}":
        {action}
    return real(*arguments, **options)
module.{function} = act_first
"""


@pytest.mark.parametrize(
    "module, function, place", [("attempt", "open_dataset", "opening the data"), ("loop", "Trainer", "building")]
)
def test_a_hang_at_the_start_is_named_and_writes_nothing(module, function, place, train, run, tmp_path):
    hang, verdict = before(module, function, "time.sleep(1000)"), tmp_path / "verdict"
    output = fail(*train(QUICK), ranks=2, prelude=hang, env={"DISTGAN_VERDICT_FILE": verdict})
    assert f"rank 1 on {socket.gethostname()}: {place}" in output
    assert not run.exists() and not verdict.exists()


def test_a_rank_that_freezes_at_the_start_is_named(train):
    freeze = before("attempt", "open_dataset", "os.kill(os.getpid(), signal.SIGSTOP)")
    command = Command(*train(QUICK), ranks=2, prelude=freeze)
    command.until(lambda: "has stopped responding" in command.output).kill()
    assert "The job hangs: rank 1" in command.output


def test_a_hang_is_found_where_the_waiting_ranks_spin_as_in_nccl(train):
    spin = """
import torch.distributed as dist
def gather(values, value, real=dist.all_gather_object, calls=[]):
    calls.append(value)
    while len(calls) > 2:
        pass
    real(values, value)
dist.all_gather_object = gather
"""
    output = fail(*train(QUICK), ranks=2, prelude=spin + before("attempt", "open_dataset", "time.sleep(1000)"))
    assert "no rank has computed anything" in output and "waiting for the other ranks" in output


@pytest.mark.parametrize("then", ["pass", "time.sleep(0.6)"])
def test_waiting_for_the_lock_of_another_job_is_no_hang_nor_is_a_pause_after_it(then, train, tmp_path):
    wait = f"import pathlib; from distgan.core.files import locked; locked(pathlib.Path('{tmp_path}/lock')).__enter__()"
    wait += f"; {then}"
    with locked(tmp_path / "lock"):
        command = Command(*train(QUICK), ranks=2, prelude=before("attempt", "open_dataset", wait))
        time.sleep(8)
    assert command.wait() == 0, command.output


def test_long_compiling_and_scoring_are_no_hang(train):
    slow_score = f"""
import distgan.evaluation.monitor as module
class Slow:
    def __init__(self, settings, runtime): self.runtime = runtime
    def __call__(self, snapshot):
        if self.runtime.is_main:
            {BUSY}
        return {{"fid": 1.0}}
module.Monitor = Slow
"""
    succeed(*train(QUICK, "eval.every=12"), ranks=2, prelude=at_step(1, BUSY, rank=1) + slow_score)


@pytest.mark.parametrize(
    "fault, cause",
    [(at_step(7, "1 / 0", rank=1), "ZeroDivisionError"), (signal_at(7, "SIGKILL"), "")],
    ids=["exception", "kill"],
)
def test_a_crashed_rank_ends_the_job_and_status_says_so(fault, cause, train, run):
    assert cause in fail(*train(), ranks=2, prelude=fault)
    state = succeed("status", run).splitlines()[1]
    assert "interrupted" in state and cause in state


def test_ranks_that_never_meet_give_up(train, run):
    alone = {"WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    impatient = "import distgan.training.supervision.watchdog as watchdog; watchdog.MEETING_MINUTES = 0"
    assert "has not reached the other ranks" in fail(*train(QUICK), env=alone, prelude=impatient)
    assert not run.exists()


def test_a_rank_s_first_failure_is_the_one_that_stays(tmp_path):
    for cause in ("out of memory", "The job hangs"):
        note_failure(RunFolder(tmp_path), 3, cause)
    assert (tmp_path / "logs/ranks/3.failure").read_text().endswith("out of memory")
