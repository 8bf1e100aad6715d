"""A slip in a command's words gets one message, and leaves every file as it was."""

import os
import shlex
import shutil

import numpy as np
import pytest

from tests.cluster.runs import NARROW, contents, make_shards
from tests.cluster.warm import fail, succeed

TRAIN = f"train tiny {' '.join(NARROW)} train.steps=1 data.path=shards"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    make_shards(home)
    succeed(*shlex.split(f"{TRAIN} run.dir=run"), **at(home))
    (home / "labels.csv").write_text("file,label\n0.png,ant\n")
    (home / "folder.png").mkdir()
    os.mkfifo(home / "pipe")
    np.savez(home / "statistics.npz", mu=np.zeros(2), sigma=np.eye(2))
    return home


def at(home):
    return {"cwd": home, "env": {"HOME": home}}


@pytest.mark.parametrize(
    "command, words",
    [
        ("inspect shards --sheet labels.csv", "must end in .png"),
        ("inspect shards --sheet folder.png", "is a folder"),
        ("eval run photos --json labels.csv", "no earlier result"),
        ("eval run photos --json shards/manifest.json", "no earlier result"),
        ("eval run photos --json pipe", "a device"),
        ("eval run photos --json labels.csv/scores.json", "Cannot write in"),
        ("eval run photos --metrics memorisation --picture labels.csv", "must end in .png"),
        ("eval photos photos --range 1", "black and of white"),
        ("eval photos photos --bands red", "--bands takes numbers"),
        ("eval photos ''", "shell variable"),
        ("pack '' new --size 8", "shell variable"),
        ("pack photos labels.csv/new --size 8", "Cannot write in"),
        ("sample run --out statistics.npz", "no samples of distgan"),
        ("export run labels.csv/g.pt2", "Cannot write in"),
        ("report run --out labels.csv", "must end in .html"),
        ("import photos new --bn-eps -1", "--bn-eps"),
        ("rollback nowhere 3", "check the path"),
        ("train run", "run/config.yaml"),
        ("train data.path=shards run.dir=new", "must come before"),
        (f"{TRAIN} run.dir=shards", "holds data"),
        (f"{TRAIN} run.dir=run/snapshots/1", "holds a snapshot"),
        (f"{TRAIN} run.dir=labels.csv/new", "Cannot write in"),
        (f"{TRAIN} run.dir=new train.init_from=", "train.init_from=null"),
        (f"{TRAIN} run.dir=new train.init_from=labels.csv", "neither a run nor a snapshot"),
        (f"{TRAIN} run.dir=new data.classes=1000000000000", "data.classes"),
        (f"{TRAIN} run.dir=new eval.count=99999999999", "eval.count"),
        (f"{TRAIN} run.dir=new generator.z_dim=100000000000000", "Memory ran out|generator.z_dim"),
    ],
    ids=lambda text: text.removeprefix(TRAIN),
)
def test_a_slip_is_named_and_changes_nothing(command, words, home):
    before = contents(home)
    message = fail(*shlex.split(command), **at(home))
    assert any(choice in message for choice in words.split("|")), message
    assert contents(home) == before


def test_a_tilde_that_the_shell_left_alone_and_a_long_name(home):
    name = "n" * 250 + ".npz"
    for _ in range(2):  # samples may replace samples
        succeed("sample", "run", f"--out=~/{name}", "--count", 3, **at(home))
    assert (home / name).is_file() and not (home / "~").exists()


def test_only_its_owner_can_read_a_config_that_holds_credentials(home, tmp_path):
    (home / "signed.yaml").write_text("extends: tiny\neval: {reference: 'https://data.invalid/a?token=x'}")
    succeed(*shlex.split(TRAIN.replace("tiny", "signed.yaml")), f"run.dir={tmp_path}", **at(home))
    assert (tmp_path / "config.yaml").stat().st_mode & 0o077 == 0
    assert (home / "run/config.yaml").stat().st_mode == (home / "run/status.json").stat().st_mode


def test_no_error_quotes_a_signed_url(home):
    (home / "broken.yaml").write_text("data: {path: https://data.invalid/a/long/way/down/to/the/shards?sig=SECRET: 1}")
    for words in (
        ["broken.yaml"],
        ["tiny", "https://data.invalid/a?sig=SECRET"],
        ["tiny", "run.seed=https://a:SECRET@b"],
    ):
        assert "SECRET" not in fail("train", *words, **at(home))


def test_json_of_another_shape_counts_as_damaged(home, tmp_path):
    run = shutil.copytree(home / "run", tmp_path / "run")
    (run / "status.json").write_text("[]")
    with (run / "metrics.jsonl").open("a") as log:
        log.write("3\n")
    assert "checkpoints  1" in succeed("status", run)
    succeed("report", run)


def test_fine_tuning_takes_the_discriminator_s_settings_from_the_run(home):
    words = "train tiny data.path=shards run.dir=tuned train.init_from=run train.steps=1 train.batch_size=4"
    assert "Initialised anew: nothing" in succeed(*words.split(), "log.trackers=[]", **at(home))
