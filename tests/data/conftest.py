import pytest

from distgan.data.packing.pack import pack
from tests.data.making import class_files, write_files


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGAN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """103 images in three classes and three shards. Tests that damage it take a copy."""
    folder = tmp_path_factory.mktemp("packed")
    pack(write_files(folder / "photos", class_files(103)), folder / "shards", 8, shard_size=40, workers=0)
    return folder / "shards"
