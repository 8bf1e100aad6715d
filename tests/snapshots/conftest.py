import pytest

from tests.snapshots.making import make_snapshot


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_snapshot(tmp_path_factory.mktemp("model") / "snapshot", attention=(16,))
