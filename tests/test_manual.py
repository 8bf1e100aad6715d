"""The manual's `sh` and `python` blocks run as written, but for smaller counts."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, distgan, run

BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
NEEDS_NO_SHELL = re.compile(r"distgan [\w ./,:=+-]+")
PAGES = [page for page in sorted(REPOSITORY.glob("docs/*.md")) if re.search("^```(sh|python)", page.read_text(), re.M)]


def made_quick(line):
    line = re.sub(r"(--(?:real-)?count |count=)[\d_]{3,}", r"\g<1>24", line)
    if re.search(r"distgan train (?!.*(--dry-run|config\.yaml|train\.steps=\d\b))", line):
        return f"{line} train.steps=2"
    if re.search(r"distgan[ -]eval (?!stats|.*--count)", line):
        return f"{line} --count 24"
    return line


@pytest.fixture(scope="module")
def workplace(tmp_path_factory, cifar10):
    folder = tmp_path_factory.mktemp("manual")
    for path in (*cifar10.glob("train/[a-c]*/000[0-5].jpg"), *cifar10.glob("train/[d-t]*/000[01].jpg")):
        (folder / "photos/train" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / "photos/train" / path.parent.name)
    distgan("pack", "photos/train", "shards", "--size", "32", cwd=folder)
    distgan("train", "tiny", "data.path=shards", "run.dir=runs/a", "train.steps=2", cwd=folder)
    distgan("sample", "runs/a", "--out", "grid.png", "--count", "2", cwd=folder)
    return folder


@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_s_commands_run(page, workplace, inception_weights, tmp_path):
    shutil.copytree(workplace, tmp_path, dirs_exist_ok=True)
    env = {"DISTGAN_INCEPTION_WEIGHTS": inception_weights}
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    codes = []
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            (tmp_path / title).write_text(text)
        elif language in ("sh", "python"):
            lines = [made_quick(re.sub(r"\s+# .*", "", line)) for line in text.replace("\\\n", " ").splitlines()]
            if all(map(NEEDS_NO_SHELL.fullmatch, lines)):
                codes += [distgan(*line.split()[1:], env=env, cwd=tmp_path).returncode for line in lines]
            else:
                command = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
                codes.append(run([*command, "\n".join(lines)], env | path, tmp_path).returncode)
    assert set(codes) == {0}


def test_the_settings_page_is_current():
    page = runpy.run_path(str(REPOSITORY / "docs/settings_page.py"))["render"]()
    assert (REPOSITORY / "docs/settings.md").read_text() == page, "run `make docs`"


def test_the_manual_builds_with_no_broken_link(tmp_path):
    run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=REPOSITORY)
    assert "projection" in (tmp_path / "method.html").read_text()
