"""A user's function of the two sets of features."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.spatial
import torch

from distgan.config import plugins
from distgan.config.plugin_code import _first_digest
from distgan.core.errors import UserError
from distgan.evaluation import save_statistics, score
from distgan.evaluation.monitor import score_snapshots
from distgan.evaluation.options import Options
from distgan.evaluation.scorer import Scorer
from distgan.evaluation.tables import describe, describe_history
from distgan.runs.folder import RunFolder, append_record
from distgan.runs.scores import best_scored_steps, titles
from distgan.training.outputs.scores import Scoreboard
from tests.evaluation.making import ALONE, monitor, notes, pixels, snapshot

pytestmark = pytest.mark.usefixtures("stand_in")

GENERATED, REAL = pixels(8), pixels(12, seed=1)


def gap(generated, real):
    return (generated.mean(0) - real.mean(0)).norm()


def write_metric(body="(generated.mean(0) - real.mean(0)).norm()", ending=""):
    Path("My Metrics-1.py").write_text(f"def gap(generated, real):\n    return {body}\n{ending}")
    for cached in (_first_digest, plugins._import_file):  # as in a new process
        cached.cache_clear()
    return "My Metrics-1.py:gap"


@pytest.fixture
def expected():
    """From the means in saved statistics."""
    for name, images in (("a.npz", GENERATED), ("b.npz", REAL)):
        save_statistics(images, name)
    return pytest.approx(np.linalg.norm(np.load("a.npz")["mu"] - np.load("b.npz")["mu"]), rel=1e-4)


def test_every_spelling(expected):
    named = write_metric()
    for metrics in (
        gap,
        partial(gap),
        ["fid", gap],
        ["all", gap],
        {"gap": gap},
        ["kid", {"gap": named}],
        f"fid,{named}",
    ):
        result = score(GENERATED, REAL, metrics=metrics)
        assert json.loads(json.dumps(result))["gap"] == expected and result["metrics"][-1] == "gap"
        assert f"{result['gap']:.4f}" in describe(result)
    assert score(GENERATED, REAL, metrics=lambda a, b: len(a) - len(b))["lambda"] == -4
    assert score(GENERATED, REAL, metrics={"recall": gap, "g": gap})["recall"] == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.cdist(a.mean(dim=0, keepdim=True), b.double().mean(0)[None].float()),
        lambda a, b: np.linalg.norm(np.mean(a, axis=0) - np.mean(b, axis=0)),
        lambda a, b: np.sqrt(np.sum((a.astype(np.float64).mean(axis=0) - b.copy().mean(axis=0)) ** 2)),
        lambda a, b: np.sum(np.square(np.ones(8) @ a / 8 - np.concatenate([b, b]).mean(0))) ** 0.5,
        lambda a, b: (a.mean(0) - b.mean(0)).norm()[None, None].min(axis=1).mean() + a[:1].std(axis=0).sum(),
        lambda a, b: float(f"{(a.mean(0) - b.mean(0)).norm():.6f}"),
        lambda a, b: scipy.spatial.distance.euclidean(a.mean(0), np.asarray(b).mean(0)),
        lambda a, b: torch.from_numpy(a.cpu().numpy()).mean(0).dist(b.mean(0)).item(),
    ],
)
def test_features_serve_torch_and_numpy(function, expected):
    assert score(GENERATED, REAL, metrics={"gap": function})["gap"] == expected


def test_a_function_can_train_a_classifier():
    def accuracy(generated, real):
        rows, layer = torch.cat([generated + 100, real]), torch.nn.Linear(16, 1)
        is_real, optimiser = (torch.arange(20) >= 8).float(), torch.optim.SGD(layer.parameters(), 1)
        torch.nn.functional.binary_cross_entropy_with_logits(layer(rows - rows.mean(0))[:, 0], is_real).backward()
        optimiser.step()
        return ((layer(rows - rows.mean(0))[:, 0] > 0) == is_real).float().mean()

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert score(GENERATED, REAL, metrics=accuracy)["accuracy"] == 1


def test_a_function_cannot_change_the_features_of_the_next(expected):
    assert score(GENERATED, REAL, metrics=[lambda a, b: a.zero_().sum() + b.zero_().sum(), gap])["gap"] == expected


def test_a_dict_gives_several_numbers_and_the_first_is_the_score():
    result = score(GENERATED, REAL, metrics={"rows": lambda a, b: {"made": len(a), "true": len(b), "odd": np.nan}})
    assert [result[key] for key in ("rows", "rows_made", "rows_true", "rows_odd")] == [8, 8, 12, None]
    assert "true: 12" in describe(result) and "'rows_odd' is not finite" in notes(result)
    assert list(titles(result)) == ["rows", "rows_made", "rows_true"]


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (lambda a, b: a.mean(0), r"'lambda' returned \(16,\) values. Return a scalar"),
        (lambda a, b: None, "returned NoneType"),
        (lambda a, b: {"x": "1"}, "returned str"),
        (lambda a, b: a - b, r"'lambda' failed at .*test_own_metrics.py:\d+: RuntimeError"),
        (lambda a: 0, r"must be a function f\(generated, real\)"),
        ([lambda a, b: 0, lambda a, b: 1], "Two metrics are called 'lambda'"),
        (["fid", {"fid": gap}], "Two metrics are called 'fid'"),
        (["all", {"kid": gap}], "name of one in `all`"),
        ({"step": gap}, "cannot be called 'step'"),
        (["kid", {"kid_std": gap}], "'kid_std', which is taken"),
        ({"a": "fid"}, "no function"),
        (3, "a name or a function"),
        ("absent.py:gap", "cannot be loaded"),
    ],
)
def test_mistakes_are_named(metrics, message):
    with pytest.raises(UserError, match=message):
        score(GENERATED, REAL, metrics=metrics)


def test_statistics_must_hold_features(expected):
    with pytest.raises(UserError, match=r"'b\.npz' lack .*features.*stats --metrics all"):
        score(GENERATED, "b.npz", metrics=gap)
    save_statistics(REAL, "b.npz", metrics=gap)
    assert score(GENERATED, "b.npz", metrics=gap)["gap"] == expected


def test_stored_results_serve_only_the_same_code(stand_in):
    snapshot("run/snapshots/5", step=5)

    def scored(*source):
        stand_in.images_seen = 0
        results = score_snapshots("run", Scorer(REAL, Options(metrics=write_metric(*source), count=9), ALONE))
        assert describe_history(results).split()[:2] == ["step", "gap"]
        return results[0]["gap"], stand_in.images_seen

    assert [scored("1"), scored("1", "# a remark"), scored("2"), scored("1")] == [(1, 21), (1, 0), (2, 9), (1, 0)]


def train(steps, *overrides):
    """The log's lines for scores of these steps."""
    run, evaluator = RunFolder("run"), monitor(*overrides)
    for step in steps:
        snapshot(run.snapshot(step), step=step)
        line = {"step": step} | Scoreboard(run).enter(step, evaluator(run.snapshot(step)))
        append_record(run.metrics, line)
        yield line


@pytest.mark.parametrize(("ending", "best"), [("", min), ("gap.higher_is_better = True", max)])
def test_it_is_logged_in_training_and_picks_the_best_step(ending, best):
    lines = list(train([1, 2, 3], f"eval.metrics={write_metric(ending=ending)},fid"))
    assert len({line["gap"] for line in lines}) == 3
    assert (
        best_scored_steps(RunFolder("run")) == {lines[-1]["best_step"]} == {best(lines, key=lambda n: n["gap"])["step"]}
    )


@pytest.mark.parametrize(
    ("change", "body", "same_way"),
    [
        ("eval.real_count=10", "1", False),
        ("eval.seed=1", "1", False),
        ("eval.precision=bf16", "1", False),
        ("eval.protocol=legacy_pytorch", "1", False),
        ("eval.protocol=clean", "1", True),
        ("eval.every=7", "1", True),
        ("eval.reference=shards", "1", True),
        ("eval.every=1", "2", False),
    ],
)
def test_the_best_score_is_kept_for_each_way_of_scoring(change, body, same_way):
    lines = [*train([1], f"eval.metrics={write_metric('1')}")]
    lines += train([2], f"eval.metrics={write_metric(body)}", change)
    lines += train([3], f"eval.metrics={write_metric('1')}")
    assert [line["best_step"] for line in lines] == [1, 1 if same_way else 2, 1]
