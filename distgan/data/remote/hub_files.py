"""hf:// files, with few calls to the Hub's API, which limits them for each user.

`HfFileSystem` lists a folder in every process that reads from it. Here it only lists, once for all ranks, and files
come from their download addresses, which are no part of the API.
"""

import re
import threading
import urllib.parse
from typing import Any

import fsspec
from fsspec.utils import glob_translate
from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import get_token_to_send, hf_raise_for_status, http_backoff

from distgan.core.errors import UserError
from distgan.data.remote.answers import Answer, shared_answer

_URL = re.compile(
    r"hf://(?:models/)?(?P<repository>(?P<kind>(?:datasets|spaces|buckets)/)?+[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)


class HubFiles:
    """As much of an fsspec file system as `remote` uses."""

    def __init__(self) -> None:
        self._hub = fsspec.filesystem("hf")
        self._listings: dict[tuple[str, bool], Answer] = {}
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
        for listing in list(self._listings.values()):
            if listing.is_fresh and url in listing.value:
                return listing.value[url]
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
        deep = "/" in rest or "**" in rest
        for (above, whole), listing in list(self._listings.items()):
            if whole and listing.is_fresh and pattern.startswith(f"{above}/"):
                return listing.value
        return self._files(folder, deep)

    def _files(self, folder: str, deep: bool) -> dict[str, Any]:
        def ask() -> dict[str, Any]:
            self._hub.invalidate_cache()
            root = self._hub.resolve_path(folder).unresolve()
            found = self._hub.find(folder, maxdepth=None if deep else 1, detail=True, expand_info=False)
            return {
                folder + name.removeprefix(root): {
                    "size": info["size"],
                    "blob_id": info.get("blob_id") or info.get("xet_hash"),  # a bucket has only the second
                }
                for name, info in found.items()
            }

        _parts(folder)
        with self._listing_lock:
            listing = self._listings.get((folder, deep))
            if not listing or not listing.is_fresh:
                listing = self._listings[folder, deep] = shared_answer([self._hub.endpoint, folder, deep], ask)
        return listing.value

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
