"""hf:// files, with few calls to the Hub's API, which limits them for each user.

`HfFileSystem` lists a folder in every process that reads from it. Here it only lists, once for all ranks, and files
come from their download addresses, which are no part of the API.
"""

import os
import re
import threading
import time
import urllib.parse
from typing import Any, NamedTuple

import fsspec
from fsspec.utils import glob_translate
from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import get_token_to_send, hf_raise_for_status, http_backoff

from distgan.core.errors import UserError
from distgan.core.files import cache_root, locked, write_json
from distgan.data.remote.cache import STARTED, again_if_evicted
from distgan.data.sources.items import digest
from distgan.runs.folder import read_object

_FRESH_SECONDS = 60
_URL = re.compile(
    r"hf://(?:models/)?(?P<repository>(?P<kind>(?:datasets|spaces|buckets)/)?+[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)


class _Listing(NamedTuple):
    time: float = 0
    value: Any = None

    @property
    def is_fresh(self) -> bool:
        """One from before this command began may miss a change that the user made for it."""
        return self.time >= STARTED and abs(time.time() - self.time) < _FRESH_SECONDS


class HubFiles:
    """As much of an fsspec file system as `remote` uses."""

    def __init__(self) -> None:
        self._hub = fsspec.filesystem("hf")
        self._listings: dict[tuple[str, bool], _Listing] = {}
        self._listing_lock = threading.Lock()

    def cat_file(self, url: str, headers: dict[str, str]) -> bytes:
        headers = headers | self._login()
        response = http_backoff("GET", self._address(url), headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        hf_raise_for_status(response)
        return response.content

    def get_file(self, url: str, target: str) -> None:
        with open(target, "wb") as file:
            http_get(self._address(url), file, headers=self._login())

    def info(self, url: str) -> dict[str, Any]:
        if info := self._files(url.rpartition("/")[0], deep=False).get(url):
            return info
        raise FileNotFoundError

    def invalidate_cache(self) -> None:
        """Listings expire by themselves."""

    def glob(self, pattern: str) -> list[str]:
        return list(filter(re.compile(glob_translate(pattern)).match, self.survey(pattern)))

    def survey(self, pattern: str) -> dict[str, Any]:
        """All files that a pattern of wildcards or braces could mean, from one listing."""
        folder = re.split(r"[*?\[{]", pattern)[0].rpartition("/")[0]
        rest = pattern[len(folder) + 1 :]
        if not _URL.fullmatch(folder):  # the braces name several repositories
            return {}
        return self._files(folder, deep="/" in rest or "**" in rest)

    def _files(self, folder: str, deep: bool) -> dict[str, Any]:
        """These files, and perhaps more."""
        _parts(folder)
        with self._listing_lock:
            for (above, whole), listing in self._listings.items():
                covers = f"{folder}/".startswith(f"{above}/") if whole else folder == above and not deep
                if covers and listing.is_fresh:
                    return listing.value
            # A single rank has nobody to share with, and a dry run must write nothing.
            ask = self._list if os.environ.get("WORLD_SIZE", "1") == "1" else self._list_for_all_ranks
            listing = self._listings[folder, deep] = ask(folder, deep)
        return listing.value

    def _list_for_all_ranks(self, folder: str, deep: bool) -> _Listing:
        path = cache_root().absolute() / "listings" / f"{digest([self._hub.endpoint, folder, deep])}.json"
        with locked(path.with_suffix(".lock")):
            listing = _Listing(**again_if_evicted(lambda: read_object(path)))
            if not listing.is_fresh:
                listing = self._list(folder, deep)
                write_json(path, listing._asdict())
        return listing

    def _list(self, folder: str, deep: bool) -> _Listing:
        self._hub.invalidate_cache()
        root, files = self._hub.resolve_path(folder).unresolve(), {}
        for name, info in self._hub.find(folder, maxdepth=None if deep else 1, detail=True, expand_info=False).items():
            version = info.get("blob_id") or info.get("xet_hash")  # a bucket has only the second
            files[folder + name.removeprefix(root)] = {"size": info["size"], "blob_id": version}
        return _Listing(time.time(), files)

    def _login(self) -> dict[str, str]:
        """Not `build_hf_headers`, whose telemetry can call the API from each worker."""
        token = get_token_to_send(self._hub.token)
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _address(self, url: str) -> str:
        parts = _parts(url)
        revision = urllib.parse.quote(urllib.parse.unquote(parts["revision"] or "main"), safe="")
        route = "resolve" if parts["kind"] == "buckets/" else f"resolve/{revision}"
        return f"{self._hub.endpoint}/{parts['repository']}/{route}/{urllib.parse.quote(parts['path'] or '')}"


def _parts(url: str) -> re.Match[str]:
    if parts := _URL.fullmatch(url):
        return parts
    raise UserError(f"{url} names no repository. Write hf://datasets/OWNER/NAME/PATH, or NAME@REVISION/PATH.")
