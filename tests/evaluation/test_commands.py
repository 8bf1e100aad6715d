"""The commands as processes, with the real network."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from distgan.data.packing.pack import pack
from distgan.evaluation import score
from distgan.runs.folder import read_records
from tests.evaluation.making import pixels, snapshot, write
from tests.helpers import distgan, refusal, run

pytestmark = pytest.mark.usefixtures("inception")

DISTGAN_EVAL = [sys.executable, "-m", "distgan.evaluation"]
NAMES = ["ant", "bee", "cat"] * 7


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTGAN_CACHE", str(tmp_path / "cache"))


def test_stats_then_a_table_and_json():
    run([*DISTGAN_EVAL, "stats", write("real", pixels(6, shape=(64, 64))), "real.npz", "--size", 32])
    np.savez("samples.npz", pixels(5, seed=1) / 127.5 - 1)
    table = run(
        [*DISTGAN_EVAL, "samples.npz", "real.npz", "--metrics", "fid,is", "--range", "-1,1", "--json", "r.json"]
    )
    result = json.loads(Path("r.json").read_text())
    assert f"{result['fid']:.4f}" in table.stdout and "biased" in table.stdout
    recorded = {"protocol": "clean", "count": 5, "real_count": 6, "seed": 0, "size": 32, "reference": "real.npz"}
    assert result.items() >= recorded.items() and result["is"] > 1
    assert "overwrite" in refusal("eval", "samples.npz", "real.npz", "--json", "real.npz")
    assert "LOW,HIGH" in refusal("eval", "samples.npz", "real.npz", "--range", "1")


def test_two_ranks_count_each_image_once():
    model, real = snapshot("model"), write("real", pixels(9), NAMES)
    done = distgan("eval", model, real, "--count", 21, "--metrics", "all", "--json", "-", ranks=2)
    result, alone = json.loads(done.stdout), score(model, real, count=21, metrics="all", cache=False, device="cpu")
    assert (result["count"], result["real_count"], result["metrics"]) == (21, 9, alone["metrics"])
    for name in alone["metrics"]:
        assert result[name] == pytest.approx(alone[name], rel=1e-5, abs=1e-6), name
    assert "duplicate" not in " ".join(result["notes"])


def test_one_ranks_damaged_image_ends_all_ranks():
    path = Path(write("real", pixels(30)), "029.png")
    path.write_bytes(path.read_bytes()[:100])
    assert "029.png" in distgan("eval", "real", "real", ranks=2, ok=False).stderr


def test_scoring_in_training_is_logged_and_changes_no_bit():
    pack(write("real", pixels(6), NAMES), Path("shards"), 32, workers=0)
    train = ["train", "tiny", "data.path=shards", "train.steps=4", "train.batch_size=4", "log.every=1"]
    scored = [*train, "run.dir=scored", "eval.every=2", "eval.count=4", "eval.metrics=fid,mine.py:rows"]
    Path("mine.py").write_text("def rows(generated, real): return len(generated) + len(real)")
    assert "missing.pth" in refusal(*scored, env={"DISTGAN_INCEPTION_WEIGHTS": "missing.pth"})
    assert not list(Path().glob("scored/checkpoints/*"))
    distgan(*scored)
    distgan(*train, "run.dir=plain")
    log = [line for line in read_records(Path("scored/metrics.jsonl")) if "fid" in line]
    assert [(line["step"], line["rows"]) for line in log] == [(2, 10), (4, 10)]
    assert log[1]["fid"] == json.loads(Path("scored/eval/4.json").read_text())["fid"]
    weights = [Path(name, "snapshots/4/generator.safetensors").read_bytes() for name in ("scored", "plain")]
    assert weights[0] == weights[1]
    assert distgan("eval", "scored", "shards", "--all-snapshots", "--count", 4).stderr.count("skipped") == 2
