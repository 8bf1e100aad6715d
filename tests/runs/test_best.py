import json
import shutil

import pytest

from distgan.runs.folder import RunFolder
from tests.helpers import distgan, refusal


@pytest.fixture
def finished(left_alone, tmp_path):
    return RunFolder(shutil.copytree(left_alone, tmp_path / "run"))


def score(run, step, *results):
    newest, *earlier = ({"asked": list(scores)[:1]} | scores for scores in results)
    run.eval.mkdir(exist_ok=True)
    run.result(step).write_text(json.dumps(newest | {"earlier": earlier}))


def exported_step(run, out):
    said = distgan("export", run.root, out, "--best").stderr
    return json.loads((out / "config.json").read_text())["step"], said


def test_the_way_of_scoring_that_compares_most_decides(finished, tmp_path):
    score(finished, 6, {"fid": 30.0, "count": 1000})
    score(finished, 12, {"fid": 10.0, "count": 50000}, {"fid": 40.0, "count": 1000})
    step, said = exported_step(finished, tmp_path / "out")
    assert step == 6 and "with fid 30" in said
    for name, words in {"best": [finished.root, "--best"], "six": [finished.snapshot(6)]}.items():
        distgan("sample", *words, "--out", tmp_path / f"{name}.png")
    assert (tmp_path / "best.png").read_bytes() == (tmp_path / "six.png").read_bytes()


def test_more_recall_is_better(finished, tmp_path):
    score(finished, 6, {"recall": 0.5})
    score(finished, 12, {"recall": 0.2})
    assert exported_step(finished, tmp_path / "out")[0] == 6


def test_without_scores_it_is_the_newest_and_says_so(finished, tmp_path):
    step, said = exported_step(finished, tmp_path / "out")
    assert step == 12 and "No snapshot has a score" in said
    assert "Name a run.dir" in refusal("sample", finished.snapshot(6), "--best", "--out", tmp_path / "grid.png")


def test_eval_takes_the_best(finished, shards, inception_weights):
    score(finished, 6, {"fid": 30.0})
    score(finished, 12, {"fid": 40.0})
    words = ["eval", finished.root, shards, "--best", "--count", 2, "--real-count", 2, "--json", "-"]
    assert json.loads(distgan(*words, env={"DISTGAN_INCEPTION_WEIGHTS": inception_weights}).stdout)["step"] == 6
