"""Statistics that other tools wrote, which do not say how they were made."""

from pathlib import Path

import numpy as np
import torch

from distgan.core.errors import UserError
from distgan.evaluation.statistics.published import NAME, fetch_published
from distgan.evaluation.statistics.summary import Provenance, Statistics, read_statistics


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
        remedy = "Add --protocol: clean for clean-fid's, legacy_pytorch for pytorch-fid's, legacy_tensorflow for TTUR's"
        if likely := statistics.provenance.protocol:
            remedy = f"They look like {likely}'s: add --protocol {likely}"
        raise UserError(f"The statistics '{path}' do not name their protocol. {remedy}.")
    if statistics.provenance.protocol is None:
        statistics.provenance = Provenance(protocol=protocol)


def _from_name(path: Path) -> Provenance:
    found = NAME.fullmatch(path.stem)
    if not found:
        return Provenance()
    side = None if found["size"] == "na" else int(found["size"])
    return Provenance(protocol=found["protocol"], shape=(side, side) if side else None)
