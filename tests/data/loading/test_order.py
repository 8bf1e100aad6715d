import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from distgan.data.loading.order import Balanced, Shuffled


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 700), st.integers(1, 40), st.integers(1, 30), st.integers(0, 2**64), st.integers(0, 10**9))
def test_each_sample_comes_once_an_epoch(count, run, window_runs, seed, epoch):
    samples = Shuffled(count, run, seed, window_runs).samples(epoch * count + np.arange(count))
    assert sorted(samples) == list(range(count))


def test_the_released_order_never_changes():
    positions = np.array([0, 1, 2, 1_000_000, 10**11])
    assert Shuffled(50_000, 780, 0).samples(positions).tolist() == [37263, 24234, 21221, 2862, 25759]
    assert Shuffled(1_281_167, 78, 7).samples(positions).tolist() == [759294, 601548, 201755, 1167357, 973201]
    assert Balanced(np.arange(1000) ** 2 % 7, 3).samples(positions).tolist() == [42, 943, 825, 194, 437]


@pytest.mark.parametrize("count", [3, 10, 103])
def test_every_sample_is_as_likely_at_every_place_and_after_every_other(count):
    epochs = Shuffled(count, 5, 1).samples(np.arange(count * 3000)).reshape(3000, count)
    places = np.bincount((epochs * count + np.arange(count)).ravel())
    pairs = np.bincount((epochs[:, :-1] * count + epochs[:, 1:]).ravel(), minlength=count**2).reshape(count, count)
    assert stats.chisquare(places).pvalue > 1e-3
    assert stats.chisquare(pairs[~np.eye(count, dtype=bool)]).pvalue > 1e-3


def test_a_window_needs_few_runs_and_its_run_starts_name_them():
    order = Shuffled(10_007, 10, 0, window_runs=100)
    positions = 10_007 + np.arange(3 * order.window, 4 * order.window)
    runs = set(order.samples(positions) // 10)
    assert len(runs) <= 102
    assert set(order.run_starts(order.window_at(positions[0])) // 10) == runs


def test_imagenet_sorted_by_class_gives_mixed_batches():
    batches = Shuffled(1_281_167, 36, 0).samples(np.arange(256 * 50)).reshape(50, 256) // 1282
    assert min(len(set(batch)) for batch in batches) > 190  # 226 on average under a shuffle of the whole


def test_balanced_rounds_and_laps():
    classes = np.array([0] * 12 + [2] * 3 + [3])
    samples = Balanced(classes, 0).samples(np.arange(36))
    assert all(sorted(turn) == [0, 2, 3] for turn in classes[samples].reshape(12, 3).tolist())
    assert np.bincount(samples).tolist() == [1] * 12 + [4] * 3 + [12]
