"""What release 0.1.0 (commit 0c2570f) stored opens whole, and its runs go on.

In the archive, `narrow.yaml` trained `whole` to step 8 and `killed` until a crash at step 7, both on `shards`; and for
two steps `on-foreign` on another tool's tar and `on-vectors` on `vectors`. NAME.npz is `sample NAME --count 6`.
`twins.npz` is the statistics of one image twice, against which `whole` was scored with `--all-snapshots --count 3`.
"""

import json
import shutil
import tarfile

import numpy as np
import pytest
import torch

from distgan.config.data import DataSettings
from distgan.core.files import sha256_of
from distgan.data.loading.dataset import open_dataset
from distgan.runs.folder import RunFolder
from distgan.runs.scores import best_scored_steps
from distgan.training.outputs.checkpoint import read_tensors
from tests.cluster.runs import contents, lines, status
from tests.cluster.warm import succeed
from tests.helpers import REPOSITORY
from tests.snapshots.making import arrays


@pytest.fixture
def old(tmp_path):
    with tarfile.open(REPOSITORY / "tests/released-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def distgan_in(folder, command, **options):
    return succeed(*command.split(), cwd=folder, **options)


def test_a_killed_run_ends_as_it_would_have(old):
    shutil.rmtree(old / "killed/.claims")  # its holder was on another machine, and would be waited for
    before = set(contents(old / "killed/snapshots").values())
    distgan_in(old, "train narrow.yaml data.path=shards run.dir=killed")
    ours, theirs = (read_tensors(old / name / "checkpoints/8") for name in ("killed", "whole"))
    del theirs["terms.lecam.anchors"]  # version 1 held them in every run
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, atol=2e-3, rtol=1e-2)
    losses = [[line["d_loss"] for line in lines(old / name)] for name in ("killed", "whole")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    assert before <= set(contents(old / "killed/snapshots").values())


@pytest.mark.parametrize("run, data", [("on-foreign", "foreign-000.tar"), ("on-vectors", "vectors")])
def test_a_run_goes_on_from_its_own_config(run, data, old):
    assert "at step 2" in distgan_in(old, f"train {run}/config.yaml data.path={data} train.steps=3")
    assert status(old / run)["step"] == 3


@pytest.mark.parametrize("run", ["whole", "on-vectors"])
def test_a_snapshot_makes_the_same_images(run, old):
    images, conditions = arrays(old / run, old, count=6)
    with np.load(old / f"{run}.npz") as expected:
        assert np.abs(images.astype(int) - expected["arr_0"]).max() <= 1
        assert np.array_equal(conditions, expected["arr_1"])


def test_shards_are_whole_and_known_as_packed(old):
    assert open_dataset(DataSettings(path=str(old / "vectors"))).spec.condition.names == ("age", "height")
    assert "bee" in distgan_in(old, "inspect shards")
    assert "packed already" in distgan_in(old, "pack photos shards --size 8")


def credit_to(weights, statistics):
    """Each machine saves the same test weights under another checksum, since torch stores the file's temporary name."""
    with np.load(statistics) as file:
        stored = dict(file)
    provenance = json.loads(str(stored["distgan"])) | {"weights": {"inception": sha256_of(weights)}}
    np.savez(statistics, **stored | {"distgan": json.dumps(provenance)})


def test_statistics_and_results_serve(old, inception_weights):
    credit_to(inception_weights, old / "twins.npz")
    stored = {step: json.loads((old / f"whole/eval/{step}.json").read_text())["fid"] for step in (3, 6, 8)}
    assert best_scored_steps(RunFolder(old / "whole")) == {min(stored, key=stored.get)}
    env = {"DISTGAN_INCEPTION_WEIGHTS": inception_weights}
    distgan_in(old, "eval whole twins.npz --count 3 --json now.json", env=env)
    assert json.loads((old / "now.json").read_text())["fid"] == pytest.approx(stored[8], rel=0.01)
