import os
import sys
import tarfile

import pytest

from tests.helpers import REPOSITORY, SHARED, run

# Tests run side by side, and equal bits need an equal number of threads.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DISTGAN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the folder ../shared, with reference data and peers' checkpoints")
    return SHARED


def made_once(name, make):
    """A file or folder that is kept between test runs."""
    from distgan.files import atomic, locked

    target = REPOSITORY / ".cache" / name
    with locked(target.with_name(f"{name}.lock")):
        if not target.exists():
            with atomic(target) as partial:
                make(partial)
    return target


def unpacked(archive):
    def unpack(folder):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")

    return made_once(archive.name.split(".")[0], unpack)


@pytest.fixture(scope="session")
def cifar10(shared):
    """{train,test}/CLASS/NNNN.jpg"""
    return unpacked(shared / "data/cifar10-jpeg.tar.xz") / "cifar10"


@pytest.fixture(scope="session")
def imagenet_sample(shared):
    return unpacked(shared / "data/imagenet-sample.tar") / "imagenet-sample"


@pytest.fixture(scope="session")
def inception_weights(shared):
    return made_once("inception.pth", lambda path: run([sys.executable, shared / "tools/fid-test-weights", path]))


@pytest.fixture(scope="session")
def demo_shards(tmp_path_factory):
    """The demo's 4,000 grey images of 32 pixels in ten classes."""
    from distgan.data.packing import pack
    from distgan.demo.first_run import write_photos

    folder = tmp_path_factory.mktemp("demo")
    write_photos(folder / "photos")
    pack(str(folder / "photos"), folder / "shards", 32)
    return folder / "shards"
