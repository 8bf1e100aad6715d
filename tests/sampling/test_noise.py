import numpy as np
import pytest
import torch
from scipy import stats

from distgan.conditions.base import Subset
from distgan.sampling.generation import noise, noise_indices, to_uint8, truncate
from distgan.sampling.plans import make_plan


def test_a_row_depends_on_its_seed_and_index_alone():
    together = noise(3, range(9), (5,))
    assert torch.equal(noise(3, [7, 2, 2, 8], (5,)), together[[7, 2, 2, 8]])
    assert torch.equal(noise(3, torch.tensor([4]), (5,))[0], together[4])
    assert len(torch.cat([together, noise(4, range(9), (5,))]).unique()) == 90


def test_noise_comes_from_the_philox_stream_which_numpy_keeps_stable():
    uniform = np.random.Generator(np.random.Philox(5)).random((3, 8))
    np.testing.assert_allclose(noise(5, range(3), (2, 4)).flatten(1), stats.norm.ppf(uniform), atol=1e-6)


def test_classes_get_independent_normal_noise():
    numbers = torch.arange(300)
    first, second = (noise(0, noise_indices(torch.tensor(label), numbers), (100,)).flatten() for label in (0, 1))
    assert stats.kstest(first, "norm").pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


@pytest.mark.parametrize("threshold", [0.04, 0.5, 2.0, 50.0])
def test_truncation_gives_the_truncated_normal(threshold):
    z = noise(0, range(100), (50,))
    expected = stats.truncnorm(-threshold, threshold).ppf(stats.norm.cdf(z.double()))
    np.testing.assert_allclose(truncate(z, threshold), expected, atol=1e-5)
    assert not truncate(z, 0).any()


def test_every_grey_level_survives_the_way_to_floats_and_back():
    levels = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(to_uint8(levels / 127.5 - 1), levels)
    assert to_uint8(torch.tensor([-3.0, 3.0])).tolist() == [0, 255]


def test_a_plan_follows_the_weights_and_a_smaller_count_gives_its_prefix():
    random = np.random.default_rng(0)
    for _ in range(30):
        weights = np.r_[random.random(random.integers(1, 9)) ** 3, 0]
        subsets = [Subset("", np.array([0]), weight=weight) for weight in weights]
        count = int(random.integers(1, 400))
        plan, longer = make_plan(subsets, count), make_plan(subsets, count + 50)
        counts = np.bincount(plan.members, minlength=len(subsets))
        assert counts.sum() == count and counts[-1] == 0
        assert np.abs(counts - count * weights / weights.sum()).max() < 2
        assert torch.equal(longer.members[:count], plan.members)
        assert plan.numbers[plan.members == 0].tolist() == list(range(counts[0]))
