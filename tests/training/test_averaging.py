"""Power-function averages: during a run, on disk, and mixed to other widths."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import distgan
from distgan.config.loading import load_settings
from distgan.runs.folder import RunFolder
from distgan.runs.history import roll_back
from distgan.snapshots.snapshot import open_snapshot
from distgan.training.averaging.choosing import keep_best
from distgan.training.averaging.profiles import kept_averages, newest_shares
from distgan.training.averaging.stored import StoredAverages
from distgan.training.outputs.checkpoint import part_of, read_tensors
from tests.networks import CPU, advanced, make_trainer, spec_of
from tests.training.plain import D, G, seeded

RANDOM = np.random.default_rng(0)
DATA = RANDOM.integers(256, size=(24, 8, 8, 3), dtype=np.uint8), np.arange(24) % 3
SETTINGS = {
    **{"generator.width": 4, "discriminator.width": 4, "generator.spectral_norm": True, "train.batch_size": 4},
    **{"train.steps": 40, "train.ema_decay": None, "checkpoint.every": 20, "snapshot.milestones": 9},
    **{"run.precision": "fp32", "data.workers": 0, "log.trackers": []},
}


def weights(model):
    return open_snapshot(model).weights("generator")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Two runs that are the same but for their widths."""
    folder = tmp_path_factory.mktemp("averaging")
    for name, widths in (("run", []), ("direct", [0.15])):
        distgan.train("tiny", DATA, folder / name, SETTINGS | {"train.ema_widths": widths})
    return folder


@pytest.mark.parametrize("width", [0.01, 0.05, 0.25])
def test_the_width_is_the_deviation_of_the_weights_over_time(width):
    settings = load_settings("tiny", {"train.ema_decay": None, "train.ema_widths": [width]})
    mean = square = 0.0
    for step in range(2000):
        (share,), time = newest_shares(settings, step), (step + 0.5) / 2000
        mean, square = mean + share * (time - mean), square + share * (time**2 - square)
    assert (square - mean**2) ** 0.5 == pytest.approx(width, rel=1e-3)


def test_a_run_with_no_decay_gets_power_functions_and_one_with_a_decay_keeps_it(tmp_path):
    (tmp_path / "mine.yaml").write_text("train: {steps: 100}")
    assert list(kept_averages(load_settings(tmp_path / "mine.yaml")).values()) == [0.05, 0.1]
    assert newest_shares(load_settings("cifar10-fast"), 10**6) == [1 - 0.9999]


def test_further_averages_change_nothing_else_and_may_join_later():
    plain, more = (
        advanced(make_trainer(*recipe, spec=spec_of(size=8)), 2) for recipe in ([], ["train.ema_widths=0.2"])
    )
    assert_close({name: more.state()[name] for name in plain.state()}, plain.state(), rtol=0, atol=0)
    more.load_state(plain.state(), 2)
    assert torch.equal(more.core.averages, torch.stack([plain.core.average, plain.core.g.flat]))


def test_a_mixed_average_is_the_one_that_a_run_would_have_tracked(finished, tmp_path):
    distgan.average(finished / "run", tmp_path / "mixed", 0.15)
    mixed, direct, other = map(weights, (tmp_path / "mixed", finished / "direct", finished / "run"))
    for ending in ("weight", ".mean", ".variance"):
        errors = [
            torch.cat([(each[name] - direct[name]).flatten() for name in direct if name.endswith(ending)]).norm()
            for each in (mixed, other)
        ]
        assert errors[0] < 0.1 * errors[1], ending
    assert distgan.load_generator(tmp_path / "mixed").z_dim == 64


def test_an_earlier_step_gives_that_step_s_average(finished, tmp_path):
    assert distgan.average(finished / "run", tmp_path / "early", 0.1, step=20)["step"] == 20
    tracked = part_of(read_tensors(finished / "run/checkpoints/20"), "average@0.1")
    assert_close({name: weights(tmp_path / "early")[name] for name in tracked}, tracked, rtol=1e-3, atol=1e-6)


def test_the_best_scored_width_is_kept(finished, tmp_path):
    def score(snapshot):
        distance = sum((value - target[name]).square().sum() for name, value in weights(snapshot).items())
        return {"metrics": ["fid"], "fid": distance.item()}

    target, stored = weights(finished / "direct"), StoredAverages(RunFolder(finished / "run"), None, CPU)
    choice = keep_best(stored, [0.05, 0.15, 0.25], score, tmp_path / "best", CPU)
    assert choice["width"] == 0.15 and json.loads((tmp_path / "best/average.json").read_text()) == choice
    assert score(tmp_path / "best")["fid"] == choice["scores"][1]["fid"]
    assert [path.name for path in tmp_path.iterdir()] == ["best"]


def test_a_rollback_and_a_resume_give_the_same_files_and_few_stay(finished, tmp_path, capsys):
    run, original = RunFolder(shutil.copytree(finished / "run", tmp_path / "run")), RunFolder(finished / "run")
    assert list(run.average_files()) == list(range(4, 41, 4))
    refuge = roll_back(run, 20)
    assert max(run.average_files()) == 20 and (refuge / "averages/40.safetensors").exists()
    distgan.train("tiny", DATA, run.root, SETTINGS | {"snapshot.milestones": 1})
    assert len(run.average_files()) == 4
    assert run.average_file(40).read_bytes() == original.average_file(40).read_bytes()
    run.average_file(min(run.average_files())).write_bytes(b"torn")
    distgan.average(run.root, tmp_path / "rough", 0.002)
    assert {"damaged,", "roughly"} <= set(capsys.readouterr().err.split())


def test_a_plain_module_gets_fresh_statistics_and_keeps_its_frozen_weights(tmp_path):
    def generator():
        return G(torch.nn.BatchNorm2d, parametrizations.spectral_norm)

    trained = seeded(generator)
    trained.embedding.requires_grad_(False)
    settings = {key: value for key, value in SETTINGS.items() if not key.startswith(("generator", "discriminator"))}
    settings |= {"train.steps": 6, "train.ema_widths": [0.2], "optim.g_lr": 0.05}
    run = distgan.train("tiny", DATA, tmp_path / "run", settings, generator=trained, discriminator=seeded(D))
    distgan.average(run, tmp_path / "again", 0.2, generator=generator())
    assert_close(weights(tmp_path / "again"), weights(run), rtol=5e-3, atol=1e-3)


@pytest.mark.parametrize(
    "run, options, message",
    [
        ("run/snapshots", {}, "train.ema_widths"),
        ("run/snapshots/8", {}, "a part of the run"),
        ("run", {"step": 3}, r"one of \[4, 8"),
        ("run", {"widths": [0.1, 0.3]}, "from 0.001 to 0.28"),
        ("run", {"settings": ["optim.g_lr=1"]}, "no effect"),
    ],
)
def test_a_mistake_names_its_remedy(finished, tmp_path, run, options, message):
    with pytest.raises(distgan.UserError, match=message):
        distgan.average(finished / run, tmp_path / "out", **options)
