"""`distgan.train` and the loaders, as a script calls them."""

import json
import random
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import distgan
from distgan.config.python_objects import provided
from tests.cluster.warm import fail, succeed
from tests.helpers import REPOSITORY, launcher, run
from tests.training.plain import D, G, seeded

IMAGES = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
DATA = IMAGES, np.arange(24) % 3
QUICK = {"train.batch_size": 8, "log.every": 2, "log.trackers": [], "snapshot.standing_batches": 2}
Z, LABELS = torch.linspace(-1, 1, 18).view(3, 6), torch.arange(3)


def train(folder, steps=4, more=None, weight=0.1, **parts):
    d = D(norm=nn.BatchNorm2d, dropout=0.2)
    d.embedding.requires_grad_(False)
    own = {
        "generator": G(nn.BatchNorm2d),
        "discriminator": d,
        "d_terms": {"drift": lambda p: weight * p.real_logits.square().mean()},
        "d_optimizer": lambda parameters: torch.optim.AdamW(parameters, 1e-3, (0.5, 0.9)),
    }
    parts = own | parts
    return distgan.train("tiny", DATA, folder, QUICK | {"train.steps": steps} | (more or {}), **parts), parts


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return seeded(train, tmp_path_factory.mktemp("api") / "run")


@pytest.fixture
def copied(whole, tmp_path):
    return shutil.copytree(whole[0].dir, tmp_path / "run")


def test_the_same_call_resumes_exactly_and_calls_back_at_each_line(whole, tmp_path):
    seen = []
    seeded(train, tmp_path, 2, callbacks=[lambda step, metrics: seen.append((step, metrics["drift"]))])
    resumed, _ = train(tmp_path, callbacks=[lambda step, metrics: seen.append((step, metrics["drift"]))])
    assert resumed.state == "finished" and seen == [(line["step"], line["drift"]) for line in whole[0].metrics]
    for name in ("checkpoints/4/state.safetensors", "snapshots/4/generator.safetensors"):
        assert (tmp_path / name).read_bytes() == (whole[0].dir / name).read_bytes()


def test_the_modules_come_back_trained_and_ordinary_also_from_a_finished_run(whole, copied):
    stored = load_file(copied / "checkpoints/4/state.safetensors")
    for parts in (whole[1], train(copied)[1]):
        weight = parts["generator"].layers[3].weight
        assert torch.equal(weight, stored["generator.layers.3.weight"]) and weight.grad is None
        assert weight.is_contiguous() and weight.untyped_storage().nbytes() == weight.nbytes


def test_frozen_weights_are_stored_once_and_their_loss_is_noticed(whole, copied):
    [file] = (copied / "frozen").iterdir()
    assert list(load_file(file)) == ["discriminator.embedding.weight"]
    assert "discriminator.embedding.weight" not in load_file(copied / "checkpoints/4/state.safetensors")
    file.unlink()
    with pytest.raises(distgan.UserError, match="no intact checkpoint"):
        train(copied, 6)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"weight": 0.2}, "loss.d_terms.drift"),
        ({"d_terms": {"drift": lambda p: 0.1 * p.real_logits.abs().mean()}}, "loss.d_terms.drift"),
        ({"d_terms": {}}, "loss.d_terms"),
        ({"generator": G(nn.BatchNorm2d, dropout=0.1)}, "generator.architecture"),
        ({"d_optimizer": lambda parameters: torch.optim.AdamW(parameters, 2e-3, (0.5, 0.9))}, "optim.d_optimizer"),
    ],
)
def test_a_resume_with_other_code_is_refused(copied, change, named):
    with pytest.raises(distgan.UserError, match=named):
        train(copied, 6, **change)


def test_the_networks_load_into_one_s_own_modules(whole):
    done, parts = whole
    mine = G(nn.BatchNorm2d)
    assert distgan.load_generator(done.dir, generator=mine) is mine and not mine.training
    assert_close(mine.state_dict(), load_file(done.dir / "snapshots/4/generator.safetensors"))
    d = distgan.load_discriminator(done, discriminator=D(norm=nn.BatchNorm2d))
    assert_close(d.state_dict(), parts["discriminator"].state_dict())
    with pytest.raises(distgan.UserError, match="do not fit this G"):
        distgan.load_generator(done.dir, generator=G())


def test_another_run_s_module_of_the_same_name_is_not_taken(whole, tmp_path):
    other, _ = train(tmp_path, 1, generator=G(nn.BatchNorm2d, dropout=0.5))
    assert distgan.load_generator(other.dir).layers[2].p == 0.5
    with pytest.raises(distgan.UserError, match="pass a new G"):
        distgan.load_generator(whole[0].dir)


def test_commands_take_such_a_run_once_its_class_is_named(whole, tmp_path):
    folder = whole[0].dir
    (tmp_path / "mine.py").write_text(
        "from torch import nn\nfrom tests.training import plain\nG = lambda: plain.G(nn.BatchNorm2d)"
    )
    assert "DISTGAN_PLUGINS=" in fail("sample", folder, "--out", tmp_path / "grid.png")
    output = succeed("sample", folder, "--out", tmp_path / "grid.png", env={"DISTGAN_PLUGINS": f"{tmp_path}/mine.py:G"})
    assert "warning" not in output and (tmp_path / "grid.png").exists()
    assert "Go on from Python" in fail("train", folder / "config.yaml", "train.steps=6")
    assert "Name it in YAML" in fail(
        "submit", folder / "config.yaml", "train.steps=6", "--time", "1:00:00", "--dry-run"
    )
    succeed("report", folder, "--out", tmp_path / "report.html")
    assert "drift" in (tmp_path / "report.html").read_text()


def test_a_preset_s_discriminator_loads_and_gives_features(tmp_path):
    narrow = {"generator.width": 2, "discriminator.width": 2, "train.steps": 1, "snapshot.trainable": True}
    done = distgan.train("tiny", DATA, tmp_path, QUICK | narrow)
    provided.clear()
    images = torch.rand(3, 3, 8, 8)
    of_run, of_snapshot = (distgan.load_discriminator(path) for path in (done.dir, done.dir / "snapshots/1"))
    assert of_run(images, LABELS).shape == (3,) and of_run.features(images).shape == (3, 4)
    assert torch.equal(of_run(images, LABELS), of_snapshot(images, LABELS))


def test_the_script_s_random_numbers_go_on_as_they_were(tmp_path):
    g, d = G(), D()
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    distgan.train(
        "tiny", DATA, tmp_path, QUICK | {"train.steps": 1, "train.micro_batch": 2}, generator=g, discriminator=d
    )
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_a_setting_that_a_passed_object_overrules_is_refused(tmp_path):
    for key in ("generator.width", "optim.d_lr"):
        with pytest.raises(distgan.UserError, match=f"{key} has no effect"):
            train(tmp_path, more={key: 3})


def test_yaml_names_the_same_things(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\nfrom tests.training.plain import D, G\n"
        "def drift(p): return p.real_logits.square().mean()\n"
        "def sgd(parameters): return torch.optim.SGD(parameters, 0.01)\n"
    )
    np.savez(tmp_path / "data.npz", images=DATA[0], labels=DATA[1])
    succeed("pack", tmp_path / "data.npz", tmp_path / "shards", "--size", "8")
    mine = tmp_path / "mine.py"
    config = {
        "extends": "tiny",
        "generator": {"architecture": f"{mine}:G", "options": {"dropout": 0.1}},
        "discriminator": {"width": 2, "others": [f"{mine}:D"]},
        "loss": {"d_terms": {"drift": f"{mine}:drift"}},
        "optim": {"g_optimizer": f"{mine}:sgd", "d_optimizer": "RMSprop"},
    }
    (tmp_path / "mine.yaml").write_text(json.dumps(config))
    succeed("train", tmp_path / "mine.yaml", f"data.path={tmp_path}/shards", f"run.dir={tmp_path}/run", "train.steps=2")
    line = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert line["drift"] > 0 and line["g_lr"] == 0.01


SCRIPT = """
import sys, torch, distgan
from tests.test_api import DATA, QUICK, D, G
torch.manual_seed(int(__import__("os").environ.get("RANK", 0)))
terms = {"drift": lambda p: p.real_logits.square().mean()}
settings = QUICK | {"train.steps": 3, "optim.eps": 1e-2}
distgan.train("tiny", DATA, sys.argv[1], settings, generator=G(), discriminator=[D(), D(3)], d_terms=terms)
"""


def test_a_script_under_two_ranks_takes_the_steps_of_one(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    run([*launcher(2), tmp_path / "script.py", tmp_path / "two"], {"PYTHONPATH": REPOSITORY})
    monkeypatch.setattr(sys, "argv", ["script.py", tmp_path / "one"])
    exec(SCRIPT)
    two, one = (load_file(tmp_path / name / "checkpoints/3/state.safetensors") for name in ("two", "one"))
    assert_close(two, one, rtol=1e-4, atol=1e-5)
