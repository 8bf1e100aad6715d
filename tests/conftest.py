import gc
import os

import pytest

from tests import reference
from tests.cluster.fixtures import left_alone, left_alone_on_two, run, shards, train  # noqa: F401
from tests.helpers import SHARED

# Tests run side by side, and equal bits need an equal number of threads.
os.environ["OMP_NUM_THREADS"] = "1"
# With torch, transformers and the compiler loaded, full collections would take a tenth of the time.
gc.set_threshold(*gc.get_threshold()[:2], 1000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    cache, session = tmp_path_factory.mktemp("cache"), tmp_path_factory.getbasetemp()
    compiled = (session.parent if "PYTEST_XDIST_WORKER" in os.environ else session) / "inductor"
    compiled.mkdir(exist_ok=True)
    (cache / "inductor").symlink_to(compiled)  # the workers compile the same headers and kernels
    os.environ["DISTGAN_CACHE"] = str(cache)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the folder ../shared, with reference data and peers' checkpoints")
    return SHARED


@pytest.fixture(scope="session")
def cifar10():
    return reference.cifar10() or pytest.skip("needs CIFAR-10 from the folder ../shared")


@pytest.fixture(scope="session")
def imagenet_sample(shared):
    return reference.unpacked(shared / "data/imagenet-sample.tar") / "imagenet-sample"


@pytest.fixture(scope="session")
def inception_weights():
    return reference.inception_weights() or pytest.skip("needs Inception's weights from the folder ../shared")


@pytest.fixture(scope="session")
def demo_shards(tmp_path_factory):
    """The demo's 4,000 grey images of 32 pixels in ten classes."""
    from distgan.data.packing.pack import pack
    from distgan.demo.first_run import write_photos

    folder = tmp_path_factory.mktemp("demo")
    write_photos(folder / "photos")
    pack(str(folder / "photos"), folder / "shards", 32)
    return folder / "shards"


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    from tests.backbones import write_backbone

    return write_backbone(tmp_path_factory.mktemp("backbone") / "frozen")
