"""What a snapshot tells of the real labels."""

import pytest
import torch

from distgan.data.loading.prior import GROUP_ROWS, ConditionPrior


def people(count):
    """An age, a height that follows it, and a flag."""
    random = torch.Generator().manual_seed(0)
    age = torch.rand(count, generator=random) * 60 + 20
    return torch.stack([age, 150 + age / 2 + torch.randn(count, generator=random), (age > 60).float()], 1)


@pytest.mark.parametrize("count", [5, 45, 4096])
def test_a_summary_holds_no_real_value_and_keeps_the_distribution(count):
    real = people(count)
    stored = ConditionPrior(rows=real).summarised(binary=False).tensors()
    assert stored["group_sizes"].min() >= min(count, GROUP_ROWS) and stored["group_sizes"].sum() == count
    made = ConditionPrior.from_tensors(stored).rows
    assert not (torch.cat([made, stored["group_means"]])[:, None] == real).all(2).any()
    torch.testing.assert_close(made.mean(0), real.mean(0), atol=1, rtol=0)
    torch.testing.assert_close(made.std(0), real.std(0, correction=0), atol=0, rtol=0.05)
    if count > 1000:
        torch.testing.assert_close(made.T.corrcoef(), real.T.corrcoef(), atol=0.02, rtol=0)
        assert ((made[:, 2] == 0) | (made[:, 2] == 1)).float().mean() > 0.99


def test_labels_that_exclude_each_other_still_do_and_a_rare_set_is_not_stored():
    random = torch.Generator().manual_seed(0)
    weather = torch.eye(3)[torch.randint(3, (2000,), generator=random)]
    real = torch.cat([weather, (torch.rand(2000, 30, generator=random) < 0.3).float()], 1)
    prior = ConditionPrior(rows=real).summarised(binary=True)
    assert (prior.rows[:, :3].sum(1) == 1).all() and set(prior.rows.unique().tolist()) == {0, 1}
    torch.testing.assert_close(prior.rows.mean(0), real.mean(0), atol=0.03, rtol=0)
    assert torch.cdist(prior.tensors()["group_means"], real).min() > 1
