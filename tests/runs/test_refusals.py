"""Mistakes get one message, before anything is written."""

import shutil

import pytest
import yaml

from distgan.config.loading import load_settings
from distgan.runs.folder import RunFolder
from tests.cluster.runs import arguments, assert_same_outcome, contents, make_shards, signal_at
from tests.cluster.warm import fail, succeed


@pytest.mark.parametrize(
    "override, words",
    [
        ("data.path=/no/such/shards", "/no/such/shards"),
        ("data.path=null", "data.path="),
        ("run.dir=null", "run.dir="),
        ("train.stepz=3", "train.steps"),
        ("train.bn_group=3", "does not divide"),
        ("discriminator.head=nonsense", "nonsense"),
        ("train.init_from=/no/such/run", "/no/such/run"),
    ],
)
def test_bad_settings_write_nothing(override, words, train, run):
    assert words in fail(*train(override))
    assert not run.exists()


def test_an_empty_data_folder(train, run, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "empty" in fail(*train(f"data.path={tmp_path / 'empty'}"))
    assert not run.exists()


def test_a_batch_that_the_ranks_cannot_share(train, run):
    assert "cannot be shared equally by 2" in fail(*train("train.batch_size=7"), ranks=2)
    assert not run.exists()


def test_missing_scoring_weights_are_reported_at_the_start(train, run, tmp_path):
    message = fail(*train("eval.every=6"), env={"DISTGAN_INCEPTION_WEIGHTS": tmp_path / "absent.pth"})
    assert "DISTGAN_INCEPTION_WEIGHTS" in message
    assert not run.exists()


@pytest.mark.parametrize(
    "override, difference",
    [
        ("generator.width=8", "generator.width: 4 before, 8 now"),
        ("run.seed=1", "run.seed: 0 before, 1 now"),
        ("train.batch_size=16", "train.batch_size: 8 before, 16 now"),
        ("train.bn_group=4", "train.bn_group: None before, 4 now"),
        ("optim.g_lr=0.5", "distgan rollback"),
    ],
)
def test_another_run_is_refused_with_the_difference(override, difference, train, run, left_alone):
    shutil.copytree(left_alone, run)
    before = contents(run)
    assert difference in fail(*train(override, "train.steps=20"))
    assert contents(run) == before


def test_data_is_compared_by_content(train, run, shards, left_alone, tmp_path):
    succeed(*train(), prelude=signal_at(5, "SIGTERM"))
    before = contents(run)
    assert "fingerprint" in fail(*train(f"data.path={make_shards(tmp_path / 'other', seed=1)}"))
    assert "size: 8 before, 16 now" in fail(*train("data.size=16"))
    assert contents(run) == before
    shutil.copytree(shards, tmp_path / "moved")
    succeed(*train(f"data.path={tmp_path / 'moved'}"))
    assert_same_outcome(run, left_alone)


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "checkpoints/100/model.pt", "samples/5.png"])
def test_files_of_another_tool_are_not_overwritten(name, train, run):
    (run / name).parent.mkdir(parents=True)
    (run / name).write_text("theirs: 1\n")
    assert "another run.dir" in fail(*train())
    assert contents(run) == {run / name: b"theirs: 1\n"}


def test_an_edited_config_of_the_run_is_compared_too(run, left_alone):
    shutil.copytree(left_alone, run)
    config = RunFolder(run).config
    config.write_text(config.read_text().replace("width: 4", "width: 8"))
    assert "generator.width" in fail("train", config)


def test_the_config_of_a_moved_run_means_that_run(train, run, left_alone):
    succeed(*train(), prelude=signal_at(5, "SIGTERM"))
    moved = run.rename(run.with_name("moved"))
    succeed("train", moved / "config.yaml")
    assert not run.exists()
    assert_same_outcome(moved, left_alone)


def test_a_run_outlives_a_change_of_its_preset(train, run, left_alone):
    new_release = """
from dataclasses import replace
from distgan.runs import resuming
read = resuming.read_config
def read_changed(name):
    file = read(name)
    return replace(file, inherited=file.inherited | {"optim.d_lr": 0.5, "generator.split_z": False})
resuming.read_config = read_changed
"""
    succeed(*train(), prelude=signal_at(3, "SIGTERM"))
    succeed("train", run / "config.yaml", prelude=signal_at(5, "SIGTERM"))  # as a batch script does
    assert "optim.d_lr: 0.002 before, 0.5 now" in fail(*train("optim.d_lr=0.5"), prelude=new_release)
    assert "keeps its generator.split_z, optim.d_lr" in succeed(*train(), prelude=new_release)
    assert_same_outcome(run, left_alone)


def test_a_dry_run_prints_a_config_and_writes_nothing(train, run, shards, tmp_path):
    output = succeed(*train(), "--dry-run")
    assert "45 images" in output and "parameters: G" in output and "batch: 8" in output
    assert not run.exists()
    (tmp_path / "printed.yaml").write_text(output)
    config, *overrides = arguments(shards, run)
    assert load_settings(tmp_path / "printed.yaml") == load_settings(config, overrides)


def test_a_dry_run_needs_no_data():
    output = succeed("train", "biggan-cifar10", "--dry-run")
    assert "assumes images of 32×32 with 3 channels and 10 classes" in output
    assert "4,304,387" in output and yaml.safe_load(output)["train"]["batch_size"] == 50
