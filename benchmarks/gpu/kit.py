"""`make gpu-kit`: gathers what `make gpu-check` needs on a node that has torch and no network."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu.bundles import KEPT, KIT, WHEELS, write_bundle
from benchmarks.gpu.start import TOOLS
from tests import reference

NEWEST_GLIBC = 35


def needed_packages(python: str, machine: str, present: Collection[str]) -> list[str]:
    """All that distgan and the tests import, at the versions installed here, but for what the node has."""
    node = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    waiting, seen = [Requirement(name) for name in ("distgan", *TOOLS)], set()
    while waiting:
        package = waiting.pop()
        name = canonicalize_name(package.name)
        for extra in {"", *package.extras} if name not in ("torch", "torchvision") else ():
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or ())
                waiting += [need for need in needs if not need.marker or need.marker.evaluate(node | {"extra": extra})]
    # setuptools builds distgan in an environment of its own, which sees nothing of the node's.
    names = {name for name, _ in seen} - {"distgan", *present}
    return [*(f"{name}=={metadata.version(name)}" for name in sorted(names)), "setuptools"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the node's version (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` says there (default: %(default)s)")
    parser.add_argument("--has", type=Path, help="the node's `pip freeze`; those packages are left out")
    parser.add_argument("--cifar10", type=Path, help="a tar archive of cifar10/{train,test}/CLASS/*.jpg")
    parser.add_argument("--inception", type=Path, help="the weights of the 2015 Inception")
    options = parser.parse_args()
    present = re.findall(r"^[A-Za-z0-9][\w.-]*", options.has.read_text(), re.MULTILINE) if options.has else []
    packages = needed_packages(options.python, options.machine, list(map(canonicalize_name, present)))
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, NEWEST_GLIBC + 1))]
    target = [f"--python-version={options.python}", *(f"--platform={name}_{options.machine}" for name in systems)]
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        if subprocess.run([*download, *target, "--dest", folder, *packages]).returncode:
            sys.exit("The wheels could not be downloaded; the cause is above.")
        parts = write_bundle("wheels", {str(WHEELS.relative_to(KEPT)): Path(folder)}, KIT)
    for name, place, path in (
        ("cifar10", reference.CIFAR10_ARCHIVE, options.cifar10 or reference.cifar10_archive()),
        ("inception", reference.INCEPTION, options.inception or reference.inception_weights()),
    ):
        if path:
            parts += write_bundle(name, {place: path}, KIT)
        else:
            print(f"Without --{name}, the checks that need it will be skipped.")
    print(f"Copy these into {KIT.name}/ of the node's checkout, and run `make gpu-check` there:")
    for part in parts:
        print(f"{part.stat().st_size / 2**20:5.0f} MiB  {part.name}")


if __name__ == "__main__":
    main()
