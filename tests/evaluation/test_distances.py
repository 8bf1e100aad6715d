"""Each metric on synthetic features, against its definition or torch-fidelity."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

from distgan.evaluation.metrics import divergences, neighbours
from distgan.evaluation.metrics.classes import class_distances
from distgan.evaluation.metrics.frechet import Gaussian, Moments, RunningMoments, frechet_distance
from distgan.evaluation.metrics.matching import match_names
from distgan.runtime.ranks import Runtime

CPU = torch.device("cpu")


def features(count, width=24, seed=0, shift=0.0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(count, width, generator=random) * torch.linspace(0.2, 1, width) + shift


def moments(rows, dtype=np.float64):
    return Moments(rows.double().mean(0).numpy().astype(dtype), np.cov(rows.double().numpy().T).astype(dtype))


@pytest.mark.parametrize("counts", [(200, 300), (10, 300), (300, 10), (5, 7), (24, 25), (2, 2)])
def test_frechet_distance_equals_the_matrix_root(counts):
    a, b = features(counts[0]), features(counts[1], seed=1, shift=0.3)
    first, second = moments(a), moments(b)
    root_trace = np.sqrt(scipy.linalg.eigvals(first.covariance @ second.covariance).real.clip(0)).sum()
    expected = ((first.mean - second.mean) ** 2).sum() + np.trace(first.covariance + second.covariance) - 2 * root_trace
    assert frechet_distance(first.gaussian, second.gaussian) == pytest.approx(expected, abs=1e-5)
    assert frechet_distance(Gaussian.of_rows(a), Gaussian.of_rows(b)) == pytest.approx(expected, abs=1e-4)
    assert frechet_distance(moments(a, np.float32).gaussian, second.gaussian) == pytest.approx(expected, abs=1e-4)


def test_degenerate_sets_give_finite_distances():
    rows = features(50)
    assert 0 <= frechet_distance(moments(rows).gaussian, moments(rows).gaussian) < 1e-9
    running = RunningMoments(24, CPU)
    running.add(rows[:1].expand(9, -1))
    expected = (rows[0] - rows.mean(0)).square().sum() + rows.var(0).sum()
    for point in (running.finish(Runtime(CPU)), Moments(rows[0].numpy(), np.zeros((24, 24)))):
        assert frechet_distance(point.gaussian, moments(rows).gaussian) == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("batch", [1, 7, 512, 1300])
def test_running_moments_equal_numpys(batch):
    rows, running = features(1300, shift=3), RunningMoments(24, CPU)
    for part in rows.split(batch):
        running.add(part)
    found, expected = running.finish(Runtime(CPU)), moments(rows)
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-12)
    np.testing.assert_allclose(found.covariance, expected.covariance, atol=1e-12)


def test_inception_score_equals_torch_fidelitys():
    rows, classifier = features(203), features(30, seed=1)
    expected = isc_features_to_metric(rows @ classifier.T)
    assert divergences.inception_score(rows, classifier) == pytest.approx(tuple(expected.values()), rel=1e-5)


def test_inception_score_shuffles_sorted_classes():
    one_hot = torch.eye(10).repeat_interleave(1000, dim=0)
    assert divergences.inception_score(one_hot, 1000 * torch.eye(10))[0] == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("counts", [(40, 30), (120, 150), (900, 1000)])  # one subset; each pair once; subset by subset
def test_kernel_distance_equals_torch_fidelitys(counts, monkeypatch):
    monkeypatch.setattr(divergences, "KID_SUBSET_SIZE", 50)
    a, b = features(counts[0]), features(counts[1], seed=1, shift=0.3)
    expected = kid_features_to_metric(a, b, kid_subset_size=min(50, *counts), verbose=False)
    mean, deviation = expected.values()
    assert divergences.kernel_distance(a, b, CPU) == pytest.approx(
        (mean, deviation if counts[0] > 50 else None), abs=1e-6
    )


@pytest.mark.parametrize("block", [3, 64, 2048])
def test_neighbour_metrics_equal_their_definitions(block, monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK", block)
    generated, real = features(70, 6, shift=50.3), features(67, 6, seed=1, shift=50)
    search = neighbours.Neighbourhoods(generated, real, CPU)
    scores = search.manifold_scores(with_nearest=True)
    peer = prc_features_to_metric(generated.double(), real.double(), verbose=False)
    across = torch.cdist(generated.double(), real.double())
    inside = across < torch.cdist(real.double(), real.double()).kthvalue(6).values
    assert scores == pytest.approx(
        {
            "precision": peer["precision"],
            "recall": peer["recall"],
            "density": inside.sum().item() / 5 / 70,
            "coverage": inside.any(0).double().mean().item(),
        }
    )
    for found in (search, neighbours.Neighbourhoods(generated, real, CPU)):
        assert torch.equal(found.nearest_real.indices, across.topk(5, largest=False).indices)


def test_a_set_against_itself_is_perfect():
    rows = features(300)
    scores = neighbours.Neighbourhoods(rows, rows.clone(), CPU).manifold_scores()
    assert scores == {"precision": 1, "recall": 1, "density": 1, "coverage": 1}


def test_a_rare_class_with_perfect_samples_does_not_look_worst():
    def mean_distances(count, shift):
        rows = [class_distances(features(count, 64, n, shift), features(count, 64, n + 50)) for n in range(20)]
        return {key: np.mean([row[key] for row in rows]) for key in rows[0]}

    rare_and_perfect, common_and_poor = mean_distances(12, 0), mean_distances(400, 0.3)
    assert rare_and_perfect["fid"] > common_and_poor["fid"]
    assert abs(rare_and_perfect["excess"]) < 1.5
    assert common_and_poor["excess"] == pytest.approx(64 * 0.3**2, rel=0.1)


@pytest.mark.parametrize(
    ("ours", "theirs", "matches", "by_position"),
    [
        (["cat", "dog"], ["ant", "dog", "cat"], {0: 2, 1: 1}, False),
        (["a%2Fb", "cafe\u0301"], ["café", "a/b"], {0: 1, 1: 0}, False),
        (["0", "1", "2"], ["002", "000", "001"], {0: 1, 1: 2, 2: 0}, False),
        (["0", "1"], ["cat", "dog"], {0: 0, 1: 1}, True),
        (["0", "1"], ["1", "2"], {0: 0, 1: 1}, True),
        (["0", "1"], ["ant", "cat", "dog"], {}, False),
    ],
)
def test_classes_match_by_name_and_bare_indices_by_position(ours, theirs, matches, by_position):
    assert match_names(ours, theirs) == (matches, by_position)
