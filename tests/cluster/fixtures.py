"""A very small run, for the tests of every folder."""

import pytest

from tests.cluster.runs import arguments, make_shards
from tests.cluster.warm import succeed


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def left_alone(shards, tmp_path_factory):
    """A finished run that nothing interrupted."""
    run = tmp_path_factory.mktemp("alone") / "run"
    succeed("train", *arguments(shards, run))
    return run


@pytest.fixture(scope="session")
def left_alone_on_two(shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone") / "run"
    succeed("train", *arguments(shards, run), ranks=2)
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(shards, run):
    """The words of the command that trains `run`."""
    return lambda *overrides: ["train", *arguments(shards, run, *overrides)]
