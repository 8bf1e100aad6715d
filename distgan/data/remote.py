"""Remote files through fsspec, with retries, and with errors that show no secret."""

import functools
import glob
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from distgan.data.locations import expand_braces, is_shard, join, shown, split_query
from distgan.errors import PassingFault, UserError
from distgan.waits import waiting_for

T = TypeVar("T")

# The pause doubles from 0.1 s: about 6 s in all before a start gives up, and 100 s before a running job does.
ATTEMPTS_AT_START = 7
ATTEMPTS = 11
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "generation", "blob_id")


class Absent(UserError):
    """The server has no such file, or will not give it."""


def read(url: str, start: int | None = None, end: int | None = None, attempts: int = ATTEMPTS) -> bytes:
    """A server that knows no ranges answers with the whole file."""
    options: dict[str, Any] = {"start": start, "end": end}
    if url.startswith("hf://"):
        options["cache_type"] = "none"  # else it reads megabytes ahead
    elif url.startswith("http") and end:  # given the range itself, fsspec would refuse or cut that answer
        options = {"headers": {"Range": f"bytes={start or 0}-{end - 1}"}}
    return _retry(url, attempts, lambda system, path: system.cat_file(path, **options))


def download(url: str, target: Path, size: int | None) -> None:
    def fetch(system: Any, path: str) -> None:
        system.get_file(path, str(target))
        if size is not None and target.stat().st_size != size and describe(url)[0] == size:
            raise EOFError

    _retry(url, ATTEMPTS, fetch)


def describe(url: str) -> tuple[int | None, str]:
    """The size, and a mark that changes with the file where the server gives one."""

    def ask(system: Any, path: str) -> dict[str, Any]:
        system.invalidate_cache()
        return system.info(path)

    info = _retry(url, ATTEMPTS_AT_START, ask)
    return info.get("size"), str([info.get(key) for key in _VERSION_KEYS])


def find_shards(pattern: str) -> list[str]:
    shards = []
    for url in expand_braces(pattern):
        if is_shard(url) and not glob.has_magic(split_query(url)[0]):
            shards.append(url)
            continue
        wanted = url if glob.has_magic(split_query(url)[0]) else join(url, "*")
        found = _retry(wanted, ATTEMPTS_AT_START, lambda system, path: system.glob(path))
        scheme = url.partition("://")[0]
        found = [path for path in sorted(found) if is_shard(path) and not path.rpartition("/")[2].startswith(".")]
        if not found:
            raise UserError(
                f"There is neither a manifest.json nor a shard at {shown(url)}. Check the URL and your access, or name "
                "the shards with a pattern such as train-{000..123}.tar."
            )
        shards += [path if "://" in path else f"{scheme}://{path}" for path in found]
    return shards


@waiting_for("outside")
def _retry(url: str, attempts: int, work: Callable[[Any, str], T]) -> T:
    scheme = url.partition("://")[0]
    system = _filesystem(scheme)
    path = urllib.parse.quote(url, safe="%/:=&?~+!$,;'@()*[]") if scheme.startswith("http") else url
    for attempt in range(attempts):
        try:
            return work(system, path)
        except Exception as error:  # each back end has errors of its own, and their texts hold the whole URL
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and scheme.startswith("http") else None
            problem = cause or error
        status = getattr(problem, "status", None) or getattr(getattr(problem, "response", None), "status_code", None)
        if isinstance(problem, UserError) or getattr(problem, "errno", None) in (28, 122):  # the disk is full
            raise problem
        if isinstance(problem, FileNotFoundError) or status in (404, 410):
            raise Absent(f"{shown(url)} does not exist. Check the URL.")
        if isinstance(problem, PermissionError) or status in (401, 403) or "Credentials" in type(problem).__name__:
            raise Absent(f"Access to {shown(url)} was refused. Check your credentials.")
        if status == 416:
            raise UserError(f"The shard {shown(url)} was cut or changed. Copy or pack it again.")
        if attempt + 1 < attempts:
            time.sleep(0.1 * 2**attempt)
    reason = f"status {status}" if status else type(problem).__name__
    raise PassingFault(
        f"{shown(url)} could not be read in {attempts} attempts ({reason}). Check the server and network."
    )


@functools.cache
def _filesystem(scheme: str) -> Any:
    if scheme.startswith("http"):
        import aiohttp

        session = {"timeout": aiohttp.ClientTimeout(sock_connect=20, sock_read=60), "trust_env": True}
        system = fsspec.filesystem(scheme, encoded=True, client_kwargs=session)  # a signed URL must stay as it is
        # fsspec's own retries log the whole URL. This is no argument, since older releases would hand it to aiohttp.
        system.retries = 0
        return system
    try:
        return fsspec.filesystem(scheme)
    except ImportError:
        raise UserError(f"{scheme}:// needs an extra package: pip install 'distgan[{_EXTRAS[scheme]}]'") from None
