"""Reference data, from ../shared or as a GPU node's kit left it in .cache. Each is None where neither has it."""

import sys
import tarfile

from distgan.core.files import atomic, locked
from tests.helpers import REPOSITORY, SHARED, run

KEPT = REPOSITORY / ".cache"
CIFAR10_ARCHIVE, INCEPTION = "cifar10-jpeg.tar.xz", "inception.pth"


def made_once(name, make):
    """A file or folder that is kept between test runs."""
    target = KEPT / name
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


def cifar10_archive():
    return next((path for path in (SHARED / "data" / CIFAR10_ARCHIVE, KEPT / CIFAR10_ARCHIVE) if path.exists()), None)


def cifar10():
    """{train,test}/CLASS/NNNN.jpg"""
    archive = cifar10_archive()
    return archive and unpacked(archive) / "cifar10"


def inception_weights():
    if SHARED.is_dir() or (KEPT / INCEPTION).exists():
        return made_once(INCEPTION, lambda path: run([sys.executable, SHARED / "tools/fid-test-weights", path]))
    return None
