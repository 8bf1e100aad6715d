"""Writes that are whole or absent, and the root of all caches."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distgan.waits import waiting_for

PARTIAL_PREFIX = ".partial-"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distgan"
    return Path(os.environ.get("DISTGAN_CACHE") or default).expanduser()


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield an unused path to make a file or a folder at. It becomes `target` once it is whole and on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{target.name}")
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            _sync(path)
        partial.replace(target)
        _sync(target.parent)
    finally:
        _delete(partial)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Keeps processes from doing the same work twice. A file system without locks gets none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        try:
            with waiting_for("outside"):
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield


def remove(target: Path) -> None:
    """Delete a file or a folder so that a crash never leaves half of it under its name."""
    doomed = target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{target.name}")
    target.replace(doomed)
    _delete(doomed)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left in a folder that nobody else writes to."""
    for path in folder.glob(f"{PARTIAL_PREFIX}*"):
        _delete(path)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
