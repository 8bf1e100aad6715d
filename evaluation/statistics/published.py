"""clean-fid's published statistics, by name. Nothing here imports torch."""

import re
import zipfile
from pathlib import Path

import cleanfid

from distgan.core.errors import UserError
from distgan.core.files import cache_root
from distgan.evaluation.extractors.downloads import download_once

PREFIX = "clean-fid:"
BASE_URL = "https://www.cs.cmu.edu/~clean-fid/stats"
NAME = re.compile(r"[\w-]+?_(?P<protocol>clean|legacy_pytorch|legacy_tensorflow)_[a-z0-9]+_(?P<size>\d+|na)", re.ASCII)


def fetch_published(text: str, with_features: bool = False) -> Path:
    name = text.removeprefix(PREFIX).removesuffix(".npz").lower()
    if not NAME.fullmatch(name):
        raise UserError(
            f"'{text}' is no name of clean-fid's statistics. Write {PREFIX}DATASET_PROTOCOL_SPLIT_SIZE, "
            f"such as {PREFIX}cifar10_clean_train_32."
        )
    file = f"{name}_kid.npz" if with_features else f"{name}.npz"
    # clean-fid's own downloads and `make_custom_stats` write here, and a cut download keeps its name.
    if zipfile.is_zipfile(theirs := Path(cleanfid.__file__).parent / "stats" / file):
        return theirs
    target = cache_root() / "published" / file
    remedy = f"Check the name. Without internet, download the file elsewhere and copy it to '{target}'."
    return download_once(f"{BASE_URL}/{file}", target, zipfile.is_zipfile, remedy)
