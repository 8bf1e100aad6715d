"""That the benchmarks run and do their arithmetic right. No timing is judged here."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from distgan.bench import experiments
from distgan.config.loading import load_settings
from distgan.core.errors import UserError
from distgan.launch.status import read_runs
from distgan.training.planning.arithmetic import step_flops
from tests.data.making import numbered, write_tar
from tests.helpers import distgan, refusal
from tests.networks import make_trainer, spec_of

NARROW = ("generator.width=2", "discriminator.width=2", "train.batch_size=4")


@pytest.mark.parametrize(
    ("preset", "size", "teraflop"), [("biggan-cifar10", 32, 2.50), ("biggan-imagenet128", 128, 55.5)]
)
def test_the_work_of_a_step_with_4x4_kernels_is_the_known_one(preset, size, teraflop, monkeypatch):
    monkeypatch.setattr("distgan.models.layers.WIDE", 10**6)
    settings = load_settings(preset, ["train.batch_size=256"] * (size == 128))
    assert step_flops(settings, spec_of(size=size)) / 1e12 == pytest.approx(teraflop, rel=0.08)


def test_a_product_counts_once_in_each_sweep_that_needs_it():
    shrunk = ("generator.width=64", "discriminator.width=64", "generator.depth=1", "discriminator.depth=1")

    def work(*more):
        return step_flops(load_settings("r3gan-cifar10", [*shrunk, *more]), spec_of(size=32)) / 512

    networks = make_trainer(*shrunk, config="r3gan-cifar10", spec=spec_of(size=32))
    labels = torch.zeros(1, dtype=torch.int64)
    with FlopCounterMode(display=False) as g:
        image = networks.generator(torch.zeros(1, 64), labels)
    with FlopCounterMode(display=False) as d:
        networks.discriminator(image, labels)
    g, d = g.get_total_flops(), d.get_total_flops()
    plain = work("loss.r1=0", "loss.r2=0")
    assert plain == pytest.approx((g + 2 * 3 * d) + (3 * g + 3 * d), rel=0.05)  # G's update judges real partners too
    assert work() - plain == pytest.approx(2 * d, rel=0.1)
    assert work("loss.r2=0", "loss.penalty_every=4") - plain == pytest.approx(d / 4, rel=0.1)


def test_bench_times_the_step_beside_another_command(demo_shards, tmp_path):
    options = [
        "--stages",
        "step",
        "--beside",
        f"{sys.executable} -c print(2.5)",
        "--json",
        "rows.json",
        "--trace",
        "trace.json",
    ]
    distgan("bench", "tiny", f"data.path={demo_shards}", *NARROW, *options, cwd=tmp_path)
    ours, other = json.loads((tmp_path / "rows.json").read_text())
    assert ours["rate"] * ours["details"]["seconds"] == pytest.approx(4)
    assert other["details"]["times ours"] * ours["details"]["seconds"] == pytest.approx(2.5)
    assert "convolution" in (tmp_path / "trace.json").read_text()
    assert "no stage 'steps'" in refusal("bench", "tiny", "--stages", "steps")


def test_compare_trains_and_scores_each_variant(demo_shards, inception_weights, tmp_path, monkeypatch):
    words = [
        f"data.path={demo_shards}",
        *NARROW,
        "train.steps=2",
        "eval.count=4",
        "eval.real_count=4",
        "eval.metrics=fid",
    ]
    variants = [
        "--variant",
        "discriminator.head=acgan",
        "--variant",
        "optim.d_lr=1e6",
        "--seeds",
        "1",
        "--out",
        tmp_path,
    ]
    table = distgan("compare", "tiny", *words, *variants, env={"DISTGAN_INCEPTION_WEIGHTS": inception_weights}).stdout
    fid = json.loads((tmp_path / "variant-0/seed-0/eval/2.json").read_text())["fid"]
    rows = [line.split() for line in table.splitlines()[1:]]
    assert rows == [
        ["discriminator.head=acgan", f"{fid:.4g}", *["0", "of", "1"]],
        ["optim.d_lr=1e6", "none", "1", "of", "1"],
    ]
    assert [(Path(run["run"]).parent.name, run["state"]) for run in read_runs(tmp_path)] == [
        ("variant-0", "finished"),
        ("variant-1", "diverged"),
    ]

    def again(*variants, more=()):
        return experiments.compare("tiny", [*words, *more], variants, 1, tmp_path)

    monkeypatch.setenv("DISTGAN_INCEPTION_WEIGHTS", str(inception_weights))
    monkeypatch.setattr(experiments, "DISTGAN", ["true"])
    acgan, wild = "discriminator.head=acgan", "optim.d_lr=1e6"
    assert again(acgan, wild, more=["checkpoint.keep=9"]) == table.strip()
    other_data = write_tar(tmp_path / "other.tar", {f"{number}.png": numbered(number) for number in range(4)})
    for variants, more, named in [
        ((wild, acgan), (), "discriminator.head"),
        ((acgan, "optim.d_lr=1e-3"), (), "optim.d_lr"),  # `train` would go on with that
        ((f"{acgan} run.precision=bf16",), (), "run.precision"),
        ((acgan,), ["eval.count=8"], "eval.count"),
        ((acgan,), ["train.steps=1"], "train.steps"),
        ((acgan,), [f"eval.reference={other_data}"], "eval.reference"),
        ((acgan,), [f"data.path={other_data}"], "data.path"),
        ((acgan, acgan), (), "twice"),
        (("run.seed=4",), (), "--seeds"),
    ]:
        with pytest.raises(UserError, match=named):
            again(*variants, more=more)
    with pytest.raises(UserError, match="margin has no effect"):
        again(acgan, wild, "discriminator.margin=0.5")
    monkeypatch.setattr(experiments, "DISTGAN", ["false"])
    with pytest.raises(UserError, match="did not finish"):
        again(acgan)


def test_a_race_goes_to_the_baseline_s_mean_fid(monkeypatch, tmp_path):
    def curve(*points):
        return [{"seconds": seconds, "fid": fid} for seconds, fid in points]

    curves = {
        "biggan-cifar10": [curve((90, 18)), curve((110, 22))],
        "tiny": [curve((10, 30), (25, 19.5), (40, 12)), curve((10, 30), (40, 20.5))],
    }
    monkeypatch.setattr(experiments.Entry, "curves", lambda entry, *_: curves[entry.name])
    signed = "data.path=https://example.invalid/set?sig=hush"
    title, _, first, second = experiments.race("biggan-cifar10", "tiny", [signed], None, 2, tmp_path).splitlines()
    assert "hush" not in (tmp_path / "curves.json").read_text()
    assert "FID 20.00" in title and "100 s" in title
    assert first.split()[3:] == ["25", "0.25", "12.00"] and second.split()[3:] == ["never", "20.50"]
