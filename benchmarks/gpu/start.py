"""`make gpu-check`: sets up beside this Python's own packages, from the kit if there is one, and runs the checks."""

import importlib.util
import os
import site
import subprocess
import sys
import sysconfig
import time
import tomllib
import venv

from benchmarks.gpu.bundles import KEPT, KIT, ROOT, WHEELS, unpack_bundles

TOOLS = ("pytest", "pytest-xdist", "diffusers")
ENVIRONMENT = KEPT / "gpu-check" / f"python{sysconfig.get_python_version()}"


def main() -> None:
    started = time.time()
    for problem in unpack_bundles(KIT, KEPT):
        print(f"warning: {problem}", file=sys.stderr)
    # The node's torch may itself be in a virtual environment, which system_site_packages would not show.
    venv.create(ENVIRONMENT, symlinks=True, with_pip=not _has_pip())
    (packages,) = ENVIRONMENT.glob("lib/*/site-packages")
    (packages / "node.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in _site_folders()))
    python = str(ENVIRONMENT / "bin/python")
    source = ["--no-index", "--find-links", str(WHEELS)] if KIT.is_dir() else []
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile", *source]
    # clean-fid asks for torchvision, which would replace the node's torch, and which no check needs.
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    libraries = [need for need in needs if not need.startswith("clean-fid")]
    steps = [*libraries, *TOOLS], ["--no-deps", "clean-fid", "--editable", str(ROOT)]
    if any(subprocess.run([*install, *words]).returncode for words in steps):
        sys.exit(f"Installing failed. With no network, run `make gpu-kit` elsewhere, and copy all its parts to {KIT}.")
    os.execv(python, [python, "-m", "benchmarks.gpu.check", f"--started={started}", *sys.argv[1:]])


def _site_folders() -> list[str]:
    return [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]


def _has_pip() -> bool:
    return importlib.util.find_spec("pip") is not None


if __name__ == "__main__":
    main()
