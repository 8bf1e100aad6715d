"""Each kind of condition from a label table to a score in training, with the real evaluator."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from distgan.config.loading import load_settings
from distgan.runs.folder import RunFolder
from distgan.runs.history import append_record
from distgan.training.outputs.scores import Scoreboard
from tests.cluster.runs import arguments, lines
from tests.cluster.warm import succeed


@pytest.mark.parametrize("options", ["", "--columns hat,smile", "--columns age,hat --condition vector"])
def test_training_scores_as_the_command_does(options, inception_weights, tmp_path):
    photos, table, shards, run = (tmp_path / name for name in ("photos", "labels.csv", "shards", "run"))
    photos.mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(photos / f"{index}.png")
    table.write_text("file,age,hat,smile\n" + "".join(f"{n}.png,{20 + n},{n % 2},{n // 2}\n" for n in range(4)))
    succeed("pack", photos, shards, "--size", 8, *(("--labels", table, *options.split()) if options else ()))
    env = {"DISTGAN_INCEPTION_WEIGHTS": inception_weights}
    words = arguments(shards, run, "train.steps=2", "eval.every=2", "eval.count=3", "eval.metrics=all", "eval.seed=5")
    succeed("train", *words, env=env)
    succeed("eval", run, shards, "--count", 3, "--seed", 5, "--json", tmp_path / "score.json", env=env)
    assert lines(run)[-1]["fid"] == pytest.approx(json.loads((tmp_path / "score.json").read_text())["fid"], abs=0.01)
    assert "best score   fid" in succeed("status", run)
    assert "rows" not in load_file(run / "snapshots/2/prior.safetensors")


@pytest.mark.parametrize(
    "change, same_way",
    [
        ("eval.real_count=10", False),
        ("eval.seed=1", False),
        ("eval.precision=bf16", False),
        ("eval.protocol=legacy_pytorch", False),
        ("eval.protocol=clean", True),
        ("eval.every=7", True),
        ("eval.reference=https://data.invalid/shards?signature=tomorrow", True),
    ],
)
def test_the_best_score_is_kept_for_each_way_of_scoring(change, same_way, tmp_path):
    class Lower:
        def is_better(self, new, old):
            return new["fid"] < old["fid"]

    def enter(step, fid, *overrides):
        settings = load_settings("tiny", ["eval.reference=https://data.invalid/shards?signature=today", *overrides])
        line = {"step": step} | Scoreboard(settings, folder).enter(step, {"fid": fid}, Lower())
        append_record(folder.metrics, line)
        return line["best_step"]

    folder = RunFolder(tmp_path)
    assert [enter(1, 5.0), enter(2, 9.0, change), enter(3, 7.0)] == [1, 1 if same_way else 2, 1]
