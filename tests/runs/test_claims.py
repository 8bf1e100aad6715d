import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from distgan.core.errors import UserError
from distgan.runs import claim as run_claim
from distgan.runs.claim import Claim
from distgan.runs.folder import RunFolder
from tests.cluster.runs import attempts, contents, lines, signal_at
from tests.cluster.warm import Command, fail, succeed


@pytest.fixture
def folder(run, monkeypatch):
    monkeypatch.setattr(run_claim, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(run_claim, "SILENCE_SECONDS", 0.2)
    return RunFolder(run)


def move_to_another_machine(folder, **more):
    [path] = folder.claims.iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"machine": "far", "host": "far"} | more))


def test_a_second_job_is_refused_and_a_dead_one_blocks_nobody(train, run):
    first = Command(*train("train.steps=100000")).until(lambda: lines(run))
    try:
        assert f"in use by process {first.pid}" in fail(*train("train.steps=100000"))
        assert "in use" in fail("rollback", run, 4)
        assert len(attempts(run)) == 1
        assert "running" in succeed("status", run)
    finally:
        first.kill()
    assert "Waiting" not in succeed(*train(f"train.steps={lines(run)[-1]['step'] + 6}"))


def test_a_frozen_job_that_was_taken_for_dead_writes_nothing_more(train, run, folder):
    first = Command(*train("checkpoint.every=0"), prelude=signal_at(5, "SIGSTOP"))
    first.until(lambda: psutil.Process(first.pid).status() == psutil.STATUS_STOPPED)
    move_to_another_machine(folder)
    succeed(*train(), prelude="import distgan.runs.claim as claim; claim.SILENCE_SECONDS = 0.1")
    before = contents(run)
    os.kill(first.pid, signal.SIGCONT)
    assert first.wait() == 1 and "Another job has claimed" in first.output
    assert contents(run) == before


def test_a_job_on_another_machine_holds_the_folder_while_it_beats(folder, monkeypatch):
    monkeypatch.setattr(run_claim, "SILENCE_SECONDS", 60)
    with Claim(folder).hold():
        move_to_another_machine(folder)
        with pytest.raises(UserError, match=r"in use by process .* on far"):
            Claim(folder).wait_until_free()
    assert Claim(folder).holder_alive() is False


def test_a_requeued_job_need_not_wait_for_its_own_last_start(folder, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with Claim(folder).hold():
        move_to_another_machine(folder)
        assert Claim(folder).holder_alive() is None
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        assert Claim(folder).holder_alive() is False


def test_a_process_id_that_was_used_again_holds_nothing(folder):
    with Claim(folder).hold():
        assert Claim(folder).holder_alive() is True
        move_to_another_machine(folder, machine=run_claim._machine(), process=[os.getpid(), 0.0])
        assert Claim(folder).holder_alive() is False


def test_the_copy_of_a_live_run_is_free(folder, tmp_path):
    with Claim(folder).hold():
        shutil.copytree(folder.root, tmp_path / "copy")
        assert Claim(RunFolder(tmp_path / "copy")).holder_alive() is False


def test_a_claim_that_could_not_be_written_blocks_nobody(train, run):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))"
    assert Command(*train(), prelude=full).wait() != 0
    assert (run / ".claims").is_dir() and Claim(RunFolder(run)).holder_alive() is False


def test_one_of_many_that_start_together_wins(folder):
    together = threading.Barrier(8)

    def contend(_):
        claim = Claim(folder)
        together.wait()
        try:
            with claim.hold():
                return 1
        except UserError:
            return 0

    with ThreadPoolExecutor(8) as pool:
        assert [sum(pool.map(contend, range(8))) for _ in range(10)] == [1] * 10
