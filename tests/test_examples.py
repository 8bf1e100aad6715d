"""Each example is short, and runs as its first line says."""

import json
import math
import runpy
import sys

import numpy as np
import pytest
from PIL import Image

from tests.helpers import REPOSITORY

LOGGED = {
    "dcgan": "d_loss",
    "consistency": "consistency",
    "mode_seeking": "mode_seeking",
    "second_discriminator": "d_loss",
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)):
        (folder / ("cat", "dog")[index % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / ("cat", "dog")[index % 2] / f"{index}.png")
    return folder


@pytest.mark.parametrize("script", sorted(REPOSITORY.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_trains(script, photos, tmp_path, monkeypatch):
    assert len(script.read_text().splitlines()) <= 40
    monkeypatch.setattr(sys, "argv", [script.name, str(photos), str(tmp_path), "2"])
    runpy.run_path(str(script), run_name="__main__")
    line = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert line["step"] == 2 and 0 < line[LOGGED[script.stem]] < math.inf
    assert (tmp_path / "samples/2.png").exists()
