"""Statistics that other tools wrote: clean-fid's by name, and local files that do not say how they were made."""

import re
from pathlib import Path

import numpy as np
import torch

from distgan.errors import UserError
from distgan.evaluation.downloads import download_once
from distgan.evaluation.statistics import Provenance, Statistics, array_names, is_statistics, read_statistics
from distgan.files import cache_root

PREFIX = "clean-fid:"
BASE_URL = "https://www.cs.cmu.edu/~clean-fid/stats"
_NAME = re.compile(r"\w+?_(?P<protocol>clean|legacy_pytorch|legacy_tensorflow)_[a-z0-9]+_(?P<size>\d+|na)", re.ASCII)


def fetch_published(text: str, with_features: bool = False) -> Path:
    name = text.removeprefix(PREFIX).removesuffix(".npz").lower()
    if not _NAME.fullmatch(name):
        raise UserError(
            f"'{text}' is no name of clean-fid's statistics. Write {PREFIX}DATASET_PROTOCOL_SPLIT_SIZE, "
            f"such as {PREFIX}cifar10_clean_train_32."
        )
    file = f"{name}_kid.npz" if with_features else f"{name}.npz"
    target = cache_root() / "published" / file
    remedy = f"Check the name. Without internet, download the file elsewhere and copy it to '{target}'."
    is_sound = (lambda path: "feats" in array_names(path)) if with_features else is_statistics
    return download_once(f"{BASE_URL}/{file}", target, is_sound, remedy)


def load_published(text: str, with_features: bool) -> Statistics:
    path = fetch_published(text)
    statistics = read_statistics(path)
    statistics.name, statistics.provenance = text, _from_name(path)
    if with_features:
        with np.load(fetch_published(text, with_features=True)) as file:
            statistics.features = torch.from_numpy(file["feats"]).float()
    return statistics


def vouch_for(statistics: Statistics, path: Path, protocol: str | None) -> None:
    """Give a file that names no protocol the one that the user declares, unless the file shows another."""
    if "spatial" in statistics.moments:
        statistics.provenance = Provenance(protocol="adm")
    else:
        statistics.provenance = _from_name(path)
    if protocol is None:
        likely = statistics.provenance.protocol
        raise UserError(
            f"The statistics '{path}' do not name their protocol. "
            + (f"They look like {likely}'s: add --protocol {likely}." if likely else "Declare it with --protocol: ")
            + ("" if likely else "clean for clean-fid, legacy_pytorch for pytorch-fid, legacy_tensorflow for TTUR.")
        )
    if statistics.provenance.protocol is None:
        statistics.provenance = Provenance(protocol=protocol)


def _from_name(path: Path) -> Provenance:
    found = _NAME.fullmatch(path.stem)
    if not found:
        return Provenance()
    side = None if found["size"] == "na" else int(found["size"])
    return Provenance(protocol=found["protocol"], shape=(side, side) if side else None)
