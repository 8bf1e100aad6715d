"""Remote files through fsspec, with retries, and with errors that show no secret."""

import errno
import functools
import glob
import logging
import re
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from distgan.core.errors import PassingFault, UserError
from distgan.core.files import NO_ROOM
from distgan.core.waits import waiting_for
from distgan.data.remote.locations import expand_braces, is_shard, join, shown, split_query

T = TypeVar("T")

# The pause doubles from 0.1 s: about 6 s in all before a start gives up, and 100 s before a running job does.
ATTEMPTS_AT_START = 7
ATTEMPTS = 11
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "generation", "blob_id")
_TRY_LATER = (408, 425, 429, 499)
# By name, since botocore and google-auth may not be installed.
_LOGIN_ERRORS = re.compile("Credentials|SSOToken|TokenRetrieval|RefreshError")
_BAD_REQUESTS = ("InvalidURL", "InvalidUrlClientError", "ParamValidationError", "ProfileNotFound", "HfUriError")
# gcsfs gives these as a plain OSError or ValueError that begins with the text.
_GCSFS_TEXTS = {"Forbidden": 403, "Bad Request": 400, "Bucket is requester pays": 400}


class Absent(UserError):
    """The server has no such file, or will not give it."""


def read(url: str, start: int | None = None, end: int | None = None, attempts: int = ATTEMPTS) -> bytes:
    """A server that knows no ranges answers with the whole file."""
    options: dict[str, Any] = {"start": start, "end": end}
    if url.startswith(("http", "hf")):  # given the range itself, fsspec would refuse or cut that answer
        options = {"headers": {"Range": f"bytes={start or 0}-{end - 1}"} if end else {}}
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
    if pattern.startswith("hf://") and "{" in pattern:  # else each folder that the braces name would be listed
        _retry(pattern, ATTEMPTS_AT_START, lambda system, path: system.survey(path))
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
    path = _quoted(url) if scheme.startswith("http") else url
    for attempt in range(attempts):
        try:
            return work(_filesystem(scheme), path)
        except Exception as error:  # each back end has errors of its own, and their texts hold the whole URL
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            problem = cause or error  # fsspec calls any failure of an HTTP `info` a missing file
        _raise_if_lasting(problem, shown(url))
        if attempt + 1 < attempts:
            time.sleep(0.1 * 2**attempt)
    reason = f"status {status}" if (status := _status_of(problem)) else type(problem).__name__
    raise PassingFault(
        f"{shown(url)} could not be read in {attempts} attempts ({reason}). Check the server and network."
    )


def _raise_if_lasting(problem: BaseException, name: str) -> None:
    """Only a fault that may pass is worth another try, or another start of the job."""
    status, kind = _status_of(problem), type(problem).__name__
    is_local = isinstance(problem, OSError) and (problem.filename or problem.errno in NO_ROOM)
    if isinstance(problem, UserError) or (is_local and getattr(problem, "errno", None) != errno.ESTALE):
        raise problem
    if isinstance(problem, FileNotFoundError) or status in (404, 410):
        raise Absent(f"{name} does not exist. Check the URL.")
    no_login = _LOGIN_ERRORS.search(kind) and not getattr(problem, "retryable", False)
    if isinstance(problem, PermissionError) or status in (401, 403) or no_login:
        raise Absent(f"Access to {name} was refused. Check the URL and your credentials.")
    if status == 416:
        raise UserError(f"The shard {name} was cut or changed. Copy or pack it again.")
    if status and 400 <= status < 500 and status not in _TRY_LATER:
        raise Absent(f"The request for {name} was refused with status {status}. Check the URL and your credentials.")
    if kind in _BAD_REQUESTS:
        raise UserError(f"{name} cannot be requested ({kind}). Check the URL, and the settings of its client.")


def _status_of(error: BaseException) -> int | None:
    """The HTTP status, from wherever a client keeps it."""
    response = getattr(error, "response", None)
    places = (
        error.status if hasattr(error, "request_info") else None,  # type: ignore[attr-defined]  # aiohttp
        getattr(response, "status_code", None),  # the Hub
        response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None,  # S3
        getattr(error, "code", None) if type(error).__name__ == "HttpError" else None,  # gcsfs
        _GCSFS_TEXTS.get(str(error).partition(":")[0].partition(".")[0]),
    )
    status = next((place for place in places if isinstance(place, int)), None)
    if status is None and error.__cause__:  # s3fs wraps the error that has it
        return _status_of(error.__cause__)
    return status


def _quoted(url: str) -> str:
    """Escapes only what no URL may hold, since a signature covers the exact text."""
    return urllib.parse.quote(url, safe="%/:=&?~+!$,;'@()*[]", errors="surrogateescape")


@functools.cache
def _filesystem(scheme: str) -> Any:
    if scheme.startswith("http"):
        return _http_filesystem()
    if scheme == "hf":
        from distgan.data.remote.hub_files import HubFiles

        return HubFiles()
    import fsspec

    logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # else each refusal prints a traceback
    try:
        return fsspec.filesystem(scheme)
    except ImportError:
        raise UserError(f"{scheme}:// needs an extra package: pip install 'distgan[{_EXTRAS[scheme]}]'") from None


def _http_filesystem() -> Any:
    import aiohttp
    import fsspec
    from yarl import URL

    class Request(aiohttp.ClientRequest):
        def __init__(self, method: str, url: URL, **options: Any) -> None:
            """A careless server redirects to an address with a space or an accent in it."""
            super().__init__(method, URL(_quoted(str(url.with_fragment(None))), encoded=True), **options)

    session = {
        "timeout": aiohttp.ClientTimeout(sock_connect=20, sock_read=60),
        "trust_env": True,
        "requote_redirect_url": False,
        "request_class": Request,
    }
    system = fsspec.filesystem("http", encoded=True, client_kwargs=session)  # a signed URL must stay as it is
    # fsspec's own retries log the whole URL. This is no argument, since older releases would hand it to aiohttp.
    system.retries = 0
    return system
