"""A thread of the backend that outlives Python can abort a rank whose work is done, which fails the job."""

import os
import subprocess
import sys
import time

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.cluster.runs import arguments
from tests.cluster.warm import succeed
from tests.helpers import launcher, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads from /proc")

# Exit handlers run in reverse, so this one sees what Python's shutdown will.
LISTING_THREADS = """
import atexit, os, pathlib
def list_threads():
    with pathlib.Path(__file__).with_name(f"threads-{os.environ['RANK']}").open("w") as names:
        names.writelines(path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))
atexit.register(list_threads)
from distgan.cli.app import main
main()
"""


@pytest.fixture
def threads_left_by(tmp_path):
    def on_two_ranks(*words):
        (tmp_path / "listing.py").write_text(LISTING_THREADS)
        run([*launcher(2), tmp_path / "listing.py", *words])
        left = [(tmp_path / f"threads-{rank}").read_text().split() for rank in (0, 1)]
        assert all(left)
        return [name for names in left for name in names if "gloo" in name]

    return on_two_ranks


def test_compiled_ranks_that_share_bn_groups_end_as_one_eager_process_does(threads_left_by, shards, tmp_path):
    recipe = ("train.steps=3", "train.bn_group=8", "optim.eps=1e-2")
    assert not threads_left_by("train", *arguments(shards, tmp_path / "two", *recipe, "run.execution=compiled"))
    assert '"execution": "compiled"' in (tmp_path / "two/attempts.jsonl").read_text()
    succeed("train", *arguments(shards, tmp_path / "one", *recipe))
    two, one = (load_file(tmp_path / name / "checkpoints/3/state.safetensors") for name in ("two", "one"))
    assert_close(two, one, rtol=1e-3, atol=2e-4)


def test_sampling_and_the_doctor_leave_no_thread_behind(threads_left_by, left_alone, tmp_path):
    assert not threads_left_by("sample", left_alone, "--out", tmp_path / "samples.npz", "--count", 8)
    assert not threads_left_by("doctor")


SLOW_TO_SAVE = """
import os, pathlib, signal, sys, time
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
mark = pathlib.Path(__file__).with_name(os.environ["RANK"])
mark.write_text("running")
while not stop:
    time.sleep(0.05)
time.sleep(3)
mark.write_text("saved")
"""


def test_the_scheduler_s_launcher_passes_sigterm_on_and_sets_no_deadline(tmp_path):
    (tmp_path / "rank.py").write_text(SLOW_TO_SAVE)
    python, _, _, *options = launcher(2)
    marks = [tmp_path / "0", tmp_path / "1"]
    # Where torch has this setting, it shortens the deadline from 30 s.
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}
    command = [python, "-m", "distgan.runtime.launcher", *options, tmp_path / "rank.py"]
    with subprocess.Popen(command, env=environment) as process:
        while process.poll() is None and not all(mark.exists() for mark in marks):
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 0 and [mark.read_text() for mark in marks] == ["saved", "saved"]
