"""The extractors' weights and clean-fid's published statistics.

Nothing here imports torch, so a login node can fetch and check them.
"""

import http.client
import os
import re
import shutil
import urllib.request
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cleanfid
from tqdm import tqdm

from distgan.config.evaluation import EvalSettings
from distgan.config.metrics import needs_of
from distgan.core.errors import PassingFault, UserError
from distgan.core.files import atomic, cache_root, locked, sha256_of, weights_cache
from distgan.core.pretrained import dinov2_folder
from distgan.core.waits import waiting_for
from distgan.evaluation.options import Options

INCEPTION_VARIABLE = "DISTGAN_INCEPTION_WEIGHTS"
INCEPTION_URL = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/pt_inception-2015-12-05-6726825d.pth"
)
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
GET_INCEPTION = (
    f"On a machine with internet, download {INCEPTION_URL}, copy it here, and set {INCEPTION_VARIABLE} to its path."
)
DINOV2_VARIABLE = "DISTGAN_DINOV2_WEIGHTS"
DINOV2_MODEL = "facebook/dinov2-large"
PUBLISHED = "clean-fid:"
PUBLISHED_URL = "https://www.cs.cmu.edu/~clean-fid/stats"
STEM = re.compile(r"[\w-]+?_(?P<protocol>clean|legacy_pytorch|legacy_tensorflow)_[a-z0-9]+_(?P<size>\d+|na)", re.ASCII)
TIMEOUT_SECONDS = 20


class Weights(NamedTuple):
    path: Path
    sha256: str


def check_weights_present(settings: EvalSettings) -> None:
    """Fail now, not hours into a job, if scoring in training could not start. Downloads what is missing."""
    if not settings.every:
        return
    metrics = Options.of(settings).asked
    if settings.reference and settings.reference.startswith(PUBLISHED):
        for with_features in {False, "features" in needs_of(metrics, real=True)}:
            fetch_published(settings.reference, with_features)
    if needs_of(metrics) - {"dinov2"}:
        find_inception()
    if "dinov2" in needs_of(metrics):
        find_dinov2()


def find_inception() -> Weights:
    if named := os.environ.get(INCEPTION_VARIABLE):
        path = Path(named).expanduser()
        if not path.is_file():
            raise UserError(f"{INCEPTION_VARIABLE} names '{path}', which is no file. {GET_INCEPTION}")
        with path.open("rb") as file:
            is_archive = file.read(2) == b"PK"  # torch's older format is a bare stream, which only loading can check
        if not path.stat().st_size or (is_archive and not zipfile.is_zipfile(path)):
            raise damaged_inception(path)
        return Weights(path, sha256_of(path))
    path = weights_cache() / INCEPTION_URL.rpartition("/")[2]
    _download_once(INCEPTION_URL, path, lambda file: sha256_of(file) == INCEPTION_SHA256, GET_INCEPTION)
    if sha256_of(path) != INCEPTION_SHA256:
        raise UserError(f"The Inception weights '{path}' are truncated or damaged. Delete them to download them again.")
    return Weights(path, INCEPTION_SHA256)


def damaged_inception(path: Path) -> UserError:
    return UserError(f"The Inception weights '{path}' are truncated, damaged or no plain state dict. {GET_INCEPTION}")


def find_dinov2() -> Weights:
    """The weights' file. Its folder also holds the model's config.json."""
    model = os.environ.get(DINOV2_VARIABLE) or DINOV2_MODEL
    path = dinov2_folder(model, "FD-DINOv2", DINOV2_MODEL, DINOV2_VARIABLE) / "model.safetensors"
    return Weights(path, sha256_of(path))


def fetch_published(text: str, with_features: bool = False) -> Path:
    name = text.removeprefix(PUBLISHED).removesuffix(".npz").lower()
    if not STEM.fullmatch(name):
        raise UserError(
            f"'{text}' is no name of clean-fid's statistics. Write {PUBLISHED}DATASET_PROTOCOL_SPLIT_SIZE, "
            f"such as {PUBLISHED}cifar10_clean_train_32."
        )
    file = f"{name}_kid.npz" if with_features else f"{name}.npz"
    # clean-fid's own downloads and `make_custom_stats` write here, and a cut download keeps its name.
    if zipfile.is_zipfile(theirs := Path(cleanfid.__file__).parent / "stats" / file):
        return theirs
    target = cache_root() / "published" / file
    remedy = f"Check the name. Without internet, download the file elsewhere and copy it to '{target}'."
    return _download_once(f"{PUBLISHED_URL}/{file}", target, zipfile.is_zipfile, remedy)


def _download_once(url: str, target: Path, is_sound: Callable[[Path], bool], remedy: str) -> Path:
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
