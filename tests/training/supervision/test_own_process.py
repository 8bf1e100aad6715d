"""Training inside a process that has other work to do: a script, a thread or a notebook."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from jupyter_client.manager import run_kernel

import distgan
from distgan.config.loading import parse_overrides
from distgan.runtime.tuning import tune_device, tuning_undone
from distgan.training.supervision.health import Diverged
from tests.cluster.runs import arguments, assert_same_outcome, lines, status
from tests.cluster.warm import PATIENCE


def process_state():
    return {
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": {thread for thread in threading.enumerate() if "tqdm" not in type(thread).__module__},
        "environment": dict(os.environ),
        "switches": (torch.backends.cudnn.benchmark, torch.get_deterministic_debug_mode(), torch.is_grad_enabled()),
        "noise": torch.get_rng_state().tolist(),
    }


@pytest.fixture
def train_here(shards, monkeypatch):
    def train(run, *overrides):
        config, *words = arguments(shards, run, *overrides)
        return distgan.train(config, settings=parse_overrides(words))

    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    return train


def test_the_process_is_as_it_was_after_an_end_and_after_an_error(train_here, tmp_path):
    before = process_state()
    train_here(tmp_path / "good", "run.precision=bf16", "log.trackers=tensorboard", "data.workers=1")
    assert process_state() == before
    with pytest.raises(Diverged):
        train_here(tmp_path / "wild", "optim.g_lr=1e6", "optim.d_lr=1e6", "log.trackers=tensorboard")
    assert process_state() == before


def test_a_gpu_s_switches_are_put_back_when_the_last_run_ends():
    before = process_state()
    with tuning_undone():
        with tuning_undone():
            tune_device(torch.device("cuda"), deterministic=True)
        assert torch.are_deterministic_algorithms_enabled()
    assert process_state() == before


def test_a_run_off_the_main_thread_has_the_same_bits(train_here, run, left_alone):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(train_here, run).result()
    assert_same_outcome(run, left_alone)


NOTEBOOK = """
import os, signal, time, distgan
train = lambda *callbacks: distgan.train("tiny", settings={!r}, callbacks=callbacks)
"""
IMPATIENT = """
def impatient(step, metrics):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(1.2)  # also longer than run.hang_minutes
    os.kill(os.getpid(), signal.SIGINT)
train(impatient)
"""


def test_a_notebook_outlives_an_interrupt_a_second_one_and_a_pause(shards, run, tmp_path, monkeypatch):
    _, *words = arguments(shards, run, "train.steps=100000", "data.workers=1", "run.hang_minutes=0.005")
    for name, value in {"ACCELERATE_USE_CPU": "true", "IPYTHONDIR": tmp_path, "JUPYTER_DATA_DIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    with run_kernel() as kernel:

        def outcome():
            """Of the next cell. A kernel that starts slowly also answers repeated requests for its info."""
            reply = kernel.get_shell_msg(timeout=PATIENCE)
            return reply["content"].get("ename") if reply["msg_type"] == "execute_reply" else outcome()

        kernel.execute("pass")
        outcome()
        kernel.execute(NOTEBOOK.format(parse_overrides(words)) + "train()")
        while not (lines(run) or kernel.shell_channel.socket.poll(20)):
            pass
        kernel.parent.interrupt_kernel()
        assert outcome() is None
        assert status(run)["state"] == "preempted" and status(run)["checkpoint"] == status(run)["step"]
        kernel.execute(IMPATIENT)
        assert outcome() == "KeyboardInterrupt" and status(run)["state"] == "preempted"
