"""Each kind of condition from a label table to a score in training, with the real evaluator."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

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
