"""A refusal keeps a job from being requeued and is said once. A passing fault is no refusal."""

import pytest

from tests.cluster.warm import fail
from tests.helpers import free_port, launcher
from tests.helpers import run as run_command

IMPATIENT = "from distgan.data.remote import fetching; fetching.ATTEMPTS = fetching.ATTEMPTS_AT_START = 1\n"
KILL_WORKERS = """
from distgan.data.shards import foreign
from distgan.data.loading import workers
foreign._INLINE_BYTES, workers._START = 0, "import os; os.kill(os.getpid(), 9)"
"""


@pytest.fixture
def ending(train, tmp_path):
    def end(*overrides, **options):
        verdict = tmp_path / "verdict"
        environment = {"DISTGAN_VERDICT_FILE": verdict, "DISTGAN_CACHE": tmp_path / "cache"}
        environment |= {"DISTGAN_INCEPTION_WEIGHTS": "", "no_proxy": "127.0.0.1"}
        return fail(*train(*overrides), env=environment, **options), verdict.exists() and verdict.read_text()

    return end


@pytest.mark.parametrize("mistake", ["train.stepz=3", "data.path=/no/such/shards", "train.bn_group=3"])
def test_a_mistake_is_refused_once_for_all_ranks(mistake, ending):
    output, verdict = ending(mistake, ranks=2)
    assert verdict == "refused" and output.count("error: ") == 1, output


def test_a_mistyped_option_is_said_once_and_a_quiet_launcher_adds_no_traceback():
    output = run_command([*launcher(2), "--quiet", "-m", "distgan", "train", "tiny", "--dry"], ok=False).stderr
    assert output.count("No such option") == 1 and "Traceback" not in output, output


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_worker_that_dies_while_indexing_is_no_refusal(ranks, ending, shards):
    output, verdict = ending(f"data.path={shards}/*.tar", prelude=KILL_WORKERS, ranks=ranks)
    assert "killed by SIGKILL" in output and not verdict


def test_a_worker_that_dies_in_training_is_no_refusal(ending):
    output, verdict = ending("data.workers=1", prelude=KILL_WORKERS)
    assert "killed by SIGKILL" in output and not verdict


def test_a_data_server_that_is_down_is_no_refusal(ending):
    output, verdict = ending(f"data.path=http://127.0.0.1:{free_port()}/shards", prelude=IMPATIENT)
    assert "could not be read" in output and not verdict


def test_a_failed_download_of_weights_is_no_refusal(ending):
    down = f"from distgan.evaluation import downloads; downloads.INCEPTION_URL = 'http://127.0.0.1:{free_port()}/w.pth'"
    output, verdict = ending("eval.every=6", prelude=down)
    assert "Could not download" in output and not verdict
