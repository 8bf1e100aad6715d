"""The package as users get it, outside the checkout."""

import shutil
import sys
import sysconfig
import zipfile

import pytest

from tests.cluster.runs import contents
from tests.helpers import REPOSITORY, run

pytestmark = pytest.mark.xdist_group("installing")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree's files, so that building leaves nothing here."""
    if not (REPOSITORY / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("clone")
    for name in run(["git", "ls-files", "-co", "--exclude-standard"], cwd=REPOSITORY).stdout.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
        run(["git", *words], cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone])
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_file_and_owns_one_name(wheel, clone):
    files = run(["git", "ls-files", "distgan", "evaluation", "launch", "configs"], cwd=clone).stdout.splitlines()
    expected = {f"distgan/{name.removeprefix('distgan/')}" for name in files if not (clone / name).is_symlink()}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
    assert "distgan/py.typed" in expected


def install(source, folder):
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    run([sys.executable, "-m", "pip", "--python", folder, "install", "--no-deps", "--no-compile", source])
    return folder / "bin", next(folder.glob("lib/*/site-packages"))


def test_git_installs_the_files_of_the_wheel(wheel, clone, tmp_path):
    tools, packages = install(f"git+file://{clone}", tmp_path / "env")
    with zipfile.ZipFile(wheel) as archive:
        expected = {packages / name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert contents(packages / "distgan") == expected and (tools / "distgan").exists()


def test_the_demo_runs_where_it_is_installed(wheel, tmp_path):
    tools, packages = install(wheel, tmp_path / "env")
    # Borrows the dependencies, which are gigabytes, but not the editable install: that is a .pth file of its own.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = run([tools / "python", "-c", "import distgan.evaluation as e; print(e.__file__)"], cwd=tmp_path).stdout
    assert where.startswith(str(packages))
    run([tools / "distgan", "demo", "train.steps=2"], cwd=tmp_path)
    assert (tmp_path / "distgan-demo/run/report.html").exists()
    assert "--metrics" in run([tools / "distgan-eval", "--help"], cwd=tmp_path).stdout


def test_help_loads_no_torch():
    imported = run([sys.executable, "-X", "importtime", "-m", "distgan", "--help"]).stderr
    assert "| distgan.cli.app" in imported and " torch" not in imported and " numpy" not in imported
