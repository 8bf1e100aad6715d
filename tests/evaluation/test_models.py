"""Snapshots as the generated side, for each kind of condition."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import torch
from PIL import Image

from distgan import load_generator, train
from distgan.conditions import kind_of
from distgan.config import plugins
from distgan.config.data import Condition
from distgan.config.plugin_code import _first_digest
from distgan.core.errors import UserError
from distgan.data.loading.prior import ConditionPrior
from distgan.data.packing.pack import pack
from distgan.evaluation import Sampler, save_statistics, score
from distgan.evaluation.metrics.reconstruction import ms_ssim
from distgan.evaluation.monitor import score_snapshots
from distgan.evaluation.options import Options
from distgan.evaluation.scorer import Scorer
from distgan.sampling.generation import Renderer
from distgan.sampling.plans import make_plan
from distgan.sampling.writers import save_folder
from distgan.snapshots.snapshot import load_snapshot
from tests.evaluation.making import ALONE, monitor, notes, pixels, snapshot, write

pytestmark = pytest.mark.usefixtures("stand_in")

NAMES = ["ant", "bee", "cat"] * 8


def counts(result):
    return {row["name"]: row["count"] for row in result["classes"]}


@pytest.mark.parametrize("condition", [Condition(kind="class", names=("ant", "bee", "cat")), Condition()])
def test_a_model_scores_as_its_saved_samples(condition):
    model, real = load_snapshot(snapshot("model", condition)), write("real", pixels(24), NAMES)
    plan = make_plan(kind_of(model.spec.condition).subsets(model.prior), 42, seed=3)
    save_folder(Renderer(model.generator, 32), plan, Path("samples"), ALONE, 16)
    expected = score("samples", real)["fid"]
    for batch_size in (1, 64):
        assert score("model", real, count=42, seed=3, batch_size=batch_size)["fid"] == pytest.approx(expected)
    assert score(real, "model", real_count=42, seed=3)["fid"] == pytest.approx(expected)
    assert score(load_generator("model"), real, count=42, seed=3)["fid"] == pytest.approx(expected, rel=1e-3)
    assert score("model", real, count=42, seed=4)["fid"] != pytest.approx(expected)
    assert score("model", real, count=42, seed=3, truncation=0.3)["fid"] != pytest.approx(expected)


def test_samples_follow_the_references_classes_by_name():
    snapshot("model", Condition(kind="class", names=("cat", "bee", "ant")))
    real = write("real", pixels(20), ["ant"] * 15 + ["cat"] * 5)
    save_statistics(real, "real.npz", metrics="all")
    for reference in (real, "real.npz"):
        assert counts(score("model", reference, count=40, metrics="intra_fid")) == {"ant": 30, "cat": 10}
    own = score("model", real, count=30, metrics="intra_fid", model_frequencies=True)
    assert counts(own) == {"ant": 10, "bee": 10, "cat": 10}
    assert "follow its training data's" in notes(score("model", pixels(9), count=9))
    with pytest.raises(UserError, match=r"lacks: 'dog'.*--model-frequencies"):
        score("model", (pixels(8), ["ant", "dog"] * 4), count=9)


def test_photographs_get_what_the_training_data_got():
    photographs = [pixels(1, n, (40 + 8 * n, 96))[0] for n in range(9)]
    np.savez("deep.npz", np.concatenate([pixels(9, shape=(48, 64)), pixels(9, 1, (48, 64))], 3).astype(np.uint16) * 9)
    for source, spec in [
        (write("photos", photographs), {"channels": 1}),
        ("deep.npz", {"intensity_range": (100, 2000), "bands": (4, 0, 2)}),
    ]:
        shards, model = Path(f"{source}-shards"), snapshot(f"{source}-model", Condition(), **spec)
        pack(source, shards, 32, workers=0, **spec)
        result = score(model, source, count=9)
        assert (result["fid"], result["size"]) == (pytest.approx(score(model, shards, count=9)["fid"]), 32)
    with pytest.raises(UserError, match="--range 100,2000"):
        score(snapshot("other", Condition(), intensity_range=(0, 4095)), shards, count=9)


def test_statistics_of_another_size_or_colour_are_refused():
    save_statistics(pixels(9, shape=(64, 64)), "large.npz")
    save_statistics(pixels(9), "colour.npz")
    with pytest.raises(UserError, match="stats --size 32"):
        score(snapshot("model"), "large.npz", count=9)
    with pytest.raises(UserError, match="--channels 1"):
        score(snapshot("grey", channels=1), "colour.npz", count=9)
    assert score("model", "large.npz", count=9, size=64)["size"] == 64


def test_labels_and_vectors_come_from_the_reference_by_name():
    write("real", pixels(12))
    Path("labels.csv").write_text("file,red,big\n" + "".join(f"{n:03}.png,1,{int(n < 6)}\n" for n in range(12)))
    prior = ConditionPrior(rows=torch.zeros(4, 2))
    snapshot("labels", Condition(kind="multilabel", names=("big", "red")), prior)
    found = counts(score("labels", "real", labels="labels.csv", count=200, metrics="intra_fid,agreement"))
    assert found["red"] == 200 and 80 < found["big"] < 120

    Path("ages.csv").write_text("file,age\n" + "".join(f"{n:03}.png,7.5\n" for n in range(12)))
    age = Condition(kind="vector", names=("age",), mean=(5,), std=(1,))
    young, old = (snapshot(f"age-{n}", age, ConditionPrior(rows=torch.full((4, 1), n))) for n in (1.0, 7.5))
    followed = score(young, "real", labels="ages.csv", count=9)["fid"]
    assert followed == score(old, "real", count=9)["fid"] != score(young, "real", count=9)["fid"]


def test_super_resolution_stands_beside_bicubic_and_needs_no_weights(stand_in):
    model, originals = snapshot("model", Condition(kind="image"), architecture="superres"), pixels(6)
    result = score(model, originals, metrics="psnr,ms_ssim")
    assert (stand_in.images_seen, result["weights_sha256"], result["count"]) == (0, {}, 6)

    def bicubic(band):
        small = Image.fromarray(band.astype(np.float32)).resize((8, 8), Image.Resampling.BILINEAR)
        return np.asarray(small.resize((32, 32), Image.Resampling.BICUBIC)).round().clip(0, 255)

    errors = [np.mean([(bicubic(band) - band) ** 2 for band in image.transpose(2, 0, 1)]) for image in originals]
    assert result["psnr_bicubic"] == pytest.approx(np.mean(10 * np.log10(255**2 / np.array(errors))), abs=0.01)
    assert result["psnr"] < result["psnr_bicubic"] and result["ms_ssim"] < result["ms_ssim_bicubic"] < 1
    both = score(model, originals, metrics="all", batch_size=1, picture="nearest.png")
    assert both["psnr"] == pytest.approx(result["psnr"], abs=1e-3) and both["fid"] > 0


def test_ms_ssim_equals_its_formula():
    x = pixels(1, shape=(176, 192), channels=1)[0, ..., 0].astype(float)
    y = (x + np.random.default_rng(0).normal(0, 30, x.shape)).round().clip(0, 255)
    found = ms_ssim(*(torch.from_numpy(image).to(torch.uint8)[None, None] for image in (x, y)))
    window = np.outer(*[scipy.signal.windows.gaussian(11, 1.5)] * 2)

    def mean(image):
        return scipy.signal.convolve2d(image, window / window.sum(), "valid")

    expected = 1
    for scale, weight in enumerate([0.0448, 0.2856, 0.3001, 0.2363, 0.1333]):
        covariance, variances = mean(x * y) - mean(x) * mean(y), mean(x * x + y * y) - mean(x) ** 2 - mean(y) ** 2
        luminance = (2 * mean(x) * mean(y) + 2.55**2) / (mean(x) ** 2 + mean(y) ** 2 + 2.55**2) if scale == 4 else 1
        expected *= (luminance * (2 * covariance + 7.65**2) / (variances + 7.65**2)).mean() ** weight
        if scale < 4:
            x, y = (image.reshape(len(image) // 2, 2, -1, 2).mean((1, 3)) for image in (x, y))
    assert found.item() == pytest.approx(expected, abs=1e-4)


def test_every_snapshot_is_scored_once_for_each_way_of_scoring(stand_in):
    real = write("real", pixels(24), NAMES)

    def samples_scored(**options):
        score("run", real, **options)  # fills the cache
        stand_in.images_seen = 0
        results = score_snapshots("run", Scorer(real, Options(**options), ALONE))
        assert [result["step"] for result in results] == steps
        return stand_in.images_seen

    steps = [5, 10]
    for step in steps:
        snapshot(f"run/snapshots/{step}", step=step)
    assert [samples_scored(count=9), samples_scored(count=9)] == [18, 0]
    steps.append(100)
    snapshot("run/snapshots/100", step=100)
    assert samples_scored(count=9) == 9
    assert [samples_scored(count=9, metrics="all"), samples_scored(count=9, metrics="all")] == [27, 0]
    assert [samples_scored(count=12), samples_scored(count=9, metrics="kid")] == [36, 0]
    stored = json.loads(Path("run/eval/5.json").read_text())
    assert [result["count"] for result in (stored, *stored["earlier"])] == [12, 9]
    snapshot("run/snapshots/5", step=5, channels=1)  # as after a rollback
    assert samples_scored(count=12) == 12 + 24


PLUGIN = """
from distgan.models.families import GENERATORS

class G(GENERATORS["resnet"]):
    def forward(self, *inputs):
        return {gain} * super().forward(*inputs)
"""


def test_a_snapshot_is_scored_again_when_its_names_or_code_change(monkeypatch):
    real = write("real", pixels(24), ["ant"] * 20 + ["bee", "cat"] * 2)
    monkeypatch.setenv("DISTGAN_PLUGINS", "mine.py:G")

    def fid(gain, names):
        Path("mine.py").write_text(PLUGIN.format(gain=gain))
        for cached in (_first_digest, plugins._import_file):  # as in a new process
            cached.cache_clear()
        snapshot("run/snapshots/5", Condition(kind="class", names=names), step=5, architecture="mine.py:G")
        return score_snapshots("run", Scorer(real, Options(count=9), ALONE))[0]["fid"]

    assert len({fid(1, ("ant", "bee", "cat")), fid(1, ("cat", "bee", "ant")), fid(0.25, ("cat", "bee", "ant"))}) == 3


def test_snapshots_that_a_live_run_deletes(stand_in, monkeypatch):
    real, extract = write("real", pixels(24), NAMES), stand_in.__call__
    first, second, _ = (snapshot(f"run/snapshots/{step}", step=step) for step in (1, 2, 3))
    expected = score(first, real, count=9)["fid"]

    def prune_and_extract(self, prepared):
        for folder in (first, second):
            shutil.rmtree(folder, ignore_errors=True)
        return extract(self, prepared)

    monkeypatch.setattr(stand_in, "__call__", prune_and_extract)
    results = score_snapshots("run", Scorer(real, Options(count=9), ALONE))
    assert [result["step"] for result in results] == [1, 3] and results[0]["fid"] == expected


def numbered_model(count, imported=False):
    condition = Condition(kind="class", names=tuple(map(str, range(count))))
    return snapshot("model", condition, origin="BigGAN-PyTorch" if imported else None)


def test_indices_are_not_matched_by_position_where_another_matching_is_plausible():
    names = [str(number) for number in range(1, 11)] * 2
    model, even, uneven = numbered_model(10), write("a", pixels(20), names), write("b", pixels(21), [*names, "10"])
    for real, metrics in ((even, "intra_fid"), (even, "diversity"), (uneven, "fid")):
        with pytest.raises(UserError, match=r"class 1 could be '2' .* or '10' .*--class-names"):
            score(model, real, count=22, metrics=metrics)
    assert score(model, even, count=22)["fid"] == score(model, even, count=22, model_frequencies=True)["fid"]
    assert "intra_fid" not in score(model, even, count=22, metrics="all")


def test_an_imported_models_indices_may_not_be_the_folders_numbers():
    names = list(range(11)) * 2
    plain, padded = (write(form, pixels(22), [format(name, form) for name in names]) for form in ("d", "02d"))
    np.savez("indices.npz", pixels(22), names)
    assert counts(score(numbered_model(11), plain, count=22, metrics="intra_fid"))["10"] == 2
    model = numbered_model(11, imported=True)
    with pytest.raises(UserError, match=r"class 2 could be '2' .* or '10'"):
        score(model, plain, count=22, metrics="intra_fid")
    for real in (padded, "indices.npz"):
        assert counts(score(model, real, count=22, metrics="intra_fid"))["10"] == 2


class Plain(torch.nn.Module):
    z_dim = 8

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 3 * 8 * 8), torch.nn.Dropout(), torch.nn.Tanh())

    def forward(self, z, labels):
        return self.layers(z).view(-1, 3, 8, 8)


@pytest.mark.parametrize("classes", [1, 2])
def test_a_plain_generator_is_scored_in_training_by_a_function(classes):
    def gap(generated, real):
        return (generated.mean(0) - real.mean(0)).norm()

    real = pixels(8, shape=(8, 8)), np.arange(8) % 2 if classes > 1 else None
    settings = {"train.steps": 1, "train.batch_size": 4, "eval.every": 1, "eval.count": 4, "eval.metrics": [gap, "fid"]}
    run = train("tiny", real, "run", settings | {"log.trackers": [], "run.execution": "eager"}, generator=Plain())
    again = score(run, real, count=4, metrics=[gap, "fid"])
    assert [run.metrics[-1][name] for name in ("gap", "fid")] == pytest.approx([again["gap"], again["fid"]], rel=1e-4)
    assert again["generated"] == str(run.dir)
    loaded, unknown = load_generator(run.dir, generator=Plain()), Plain().eval()
    unknown.load_state_dict(loaded.state_dict())
    with pytest.raises(UserError, match=r"run's folder.*Sampler\(G, z_dim=8, classes=NAMES"):
        score(unknown, real, count=4)
    for generator in (loaded, Sampler(unknown, z_dim=8, classes=classes, intensity_range=(-1, 1))):
        assert score(generator, real, count=4)["fid"] == pytest.approx(again["fid"], rel=1e-2)


def test_the_monitor_logs_scores_and_leaves_the_random_stream_alone(stand_in):
    folder = Path(snapshot("run/snapshots/7", step=7))
    state = torch.get_rng_state()
    scoring = monitor("eval.metrics=is,fid,intra_fid")
    scores = scoring(folder)
    assert torch.equal(torch.get_rng_state(), state)
    assert scores["fid"] == score(folder, "shards", count=9)["fid"]
    assert {"is", "is_std", "intra_fid"} < set(scores) and "count" not in scores
    assert json.loads(Path("run/eval/7.json").read_text()).items() >= scores.items()
    stand_in.images_seen = 0
    score_snapshots("run", Scorer("shards", Options(count=9), ALONE))
    assert stand_in.images_seen == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval.metrics=fdi"], "no metric"),
        (["eval.metrics=psnr"], "super-resolution"),
        (["eval.metrics=intra_fid", "data.condition=none"], "no classes"),
        (["eval.metrics=kid", "loss.g_terms={kid: mine.py:f}"], "both be logged"),
        (["eval.reference=missing"], "does not exist"),
        (["eval.reference=large.npz"], "stats --size 32"),
    ],
)
def test_the_monitor_refuses_at_the_start(overrides, message):
    save_statistics(pixels(9, shape=(64, 64)), "large.npz")
    with pytest.raises(UserError, match=message):
        monitor(*overrides)
