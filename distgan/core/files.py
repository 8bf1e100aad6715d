"""Writes that are checked first and are whole or absent, locks, and the root of all caches."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from distgan.core.errors import UserError
from distgan.core.waits import waiting_for

PARTIAL_PREFIX = ".partial-"
_HIDING = f"{re.escape(PARTIAL_PREFIX)}[0-9a-f]{{8}}-"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def weights_cache() -> Path:
    return cache_root() / "weights"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distgan"
    return Path(os.environ.get("DISTGAN_CACHE") or default).expanduser()


def check_output_file(target: Path, option: str, suffixes: Sequence[str] = ()) -> None:
    """Before the work is done. The suffix also keeps a slip from replacing a file of another kind."""
    if suffixes and target.suffix.lower() not in suffixes:
        raise UserError(f"{option} is '{target}', and must end in {' or '.join(suffixes)}.")
    if target.exists() and not target.is_file():
        raise UserError(f"'{target}' is a folder or a device. Give {option} the name of a file.")
    check_writable(target, option)


def check_writable(target: Path, option: str) -> None:
    folder = nearest_existing(target)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write in '{folder}'. Give {option} another place.")


def nearest_existing(target: Path) -> Path:
    return target if target.is_dir() else next(filter(os.path.lexists, target.absolute().parents))


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield an unused path to make a file or a folder at. It becomes `target` once it is whole and on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = hidden_beside(target)
    try:
        with naming(target):
            yield partial
            for path in (*partial.rglob("*"), partial):
                _sync(path)
            partial.replace(target)
            _sync(target.parent)
    finally:
        _delete(partial)


@contextmanager
def naming(target: Path) -> Iterator[None]:
    """Around writes to `target`. The error of a full disk names no file, and that of a hidden one means nothing."""
    try:
        yield
    except OSError as error:
        if PARTIAL_PREFIX in str(error.filename) or (error.filename is None and error.errno in NO_ROOM):
            error.filename = str(target)
        raise


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Keeps processes from doing the same work twice. A file system without locks gets none.

    A second process waits for the first, or ends with the message `refusal` if there is one.
    """
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, blocking=not refusal, poll_interval=0.01, fallback_to_soft=False, preserve_lock_file=True)
    with ExitStack() as held:
        try:
            with waiting_for("outside"):
                held.enter_context(lock)
        except Timeout:
            raise UserError(refusal) from None
        except OSError as error:
            if error.filename:  # the file could not be made, which is no lack of locks
                raise
        yield


def remove(target: Path) -> None:
    """Delete a file or a folder so that a crash never leaves half of it under its name."""
    doomed = hidden_beside(target)
    target.replace(doomed)
    _delete(doomed)


def remove_partials(folder: Path, names: str) -> None:
    """Delete what killed writers left of targets that nobody else writes, whose names match the expression."""
    for path in folder.glob(f"{PARTIAL_PREFIX}*"):
        if re.fullmatch(f"{_HIDING}({names})", path.name):
            with suppress(FileNotFoundError):
                remove(path)  # by a rename, so that a writer that does live fails, and does not lose files unawares


def write_text(target: Path, text: str) -> None:
    with atomic(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hidden_beside(target: Path) -> Path:
    """It keeps the suffix, from which writers take the format, and stays within the limit on a name's length."""
    name = re.sub(_HIDING, "", target.name)
    return target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{name[-50:]}")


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
