"""Files that are fetched once and kept in the cache."""

import http.client
import shutil
import urllib.request
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from distgan.core.errors import PassingFault
from distgan.core.files import atomic, locked
from distgan.core.waits import waiting_for

TIMEOUT_SECONDS = 20


def download_once(url: str, target: Path, is_sound: Callable[[Path], bool], remedy: str) -> Path:
    """Of several jobs, one downloads and the others wait. A file that is not sound never gets the target's name."""
    if target.exists():
        return target
    with waiting_for("outside"), locked(Path(f"{target}.lock")):
        if not target.exists():
            with atomic(target) as partial:
                try:
                    _fetch(url, partial, target.name)
                except (OSError, http.client.HTTPException) as error:
                    raise PassingFault(f"Could not download {url} ({error}). {remedy}") from None
                if not is_sound(partial):
                    raise PassingFault(f"The download of {url} failed its check: it is cut or another file. {remedy}")
    return target


def _fetch(url: str, path: Path, title: str) -> None:
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        tqdm.wrapattr(file, "write", total=response.length, desc=title, disable=None, leave=False) as counted,
    ):
        shutil.copyfileobj(response, counted)
