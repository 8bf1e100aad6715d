from tests.cluster.campaign import FAULTS, campaign


def test_one_fault_of_each_kind_changes_no_bit(shards, tmp_path):
    assert set(campaign(len(FAULTS), 1, tmp_path, shards, steps=60)) == set(FAULTS)
