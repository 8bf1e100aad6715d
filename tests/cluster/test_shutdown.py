"""A thread of the backend that outlives Python can abort a rank whose work is done, which fails the job."""

import sys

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
