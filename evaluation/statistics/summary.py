"""What one pass keeps of a set of images, and its file, which may be another tool's."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from distgan.config.base import Section
from distgan.config.data import Condition
from distgan.core.errors import UserError
from distgan.core.files import atomic
from distgan.data.images.fitting import READING_VERSION
from distgan.evaluation.downloads import STEM
from distgan.evaluation.metrics.frechet import Moments

VERSION = 1
REVISIONS = {"reading": READING_VERSION, "dinov2": 2}
"""Of how files become pixels, and of DINOv2's features. Each rises when the same input comes to give other numbers."""
SUFFIXES: dict[str, str] = {"inception": "", "spatial": "_s", "dinov2": "_dinov2"}
"""Of `mu` and `sigma`. The first two are the names that clean-fid, pytorch-fid and guided-diffusion read."""


class Provenance(Section, frozen=False):
    """How statistics were made. Another tool's file leaves most of it unknown."""

    format: Literal["distgan-statistics"] = "distgan-statistics"
    version: int = VERSION
    protocol: str | None = None
    weights: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    precision: str | None = None
    source: str | None = None
    fingerprint: str | None = None
    count: int | None = None
    shape: tuple[int, int] | Literal["mixed"] | None = None
    """Height and width of the images as they reached the protocol's resize."""
    grey: bool | None = None
    intensity_range: tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None
    condition: Condition = Condition()
    notes: tuple[str, ...] = ()


@dataclass
class Statistics:
    provenance: Provenance
    moments: dict[str, Moments] = field(default_factory=dict)
    features: Tensor = field(default_factory=lambda: torch.empty(0))
    """Inception's, one row an image. Empty unless a metric needs them."""
    conditions: Tensor | None = None
    """One row an image; of vectors, an evenly spaced subset."""
    digests: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    """Of each image's pixels."""
    paired_scores: dict[str, float] = field(default_factory=dict)
    outdated: frozenset[str] = frozenset()
    """The `REVISIONS` that were others when it was written."""


_ROWS = ("features", "conditions", "digests")


def write_statistics(statistics: Statistics, path: Path) -> None:
    arrays = {"distgan": np.array(statistics.provenance.model_dump_json())}
    arrays["revisions"] = np.array(json.dumps(REVISIONS))
    for space, moments in statistics.moments.items():
        arrays |= {f"mu{SUFFIXES[space]}": moments.mean, f"sigma{SUFFIXES[space]}": moments.covariance}
    arrays |= {name: rows.numpy() for name in _ROWS if (rows := getattr(statistics, name)) is not None and len(rows)}
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def read_statistics(path: Path, with_features: bool = True) -> Statistics:
    try:
        with np.load(path) as file:
            provenance = _read_provenance(file, path)
            moments = {
                space: _checked(file[f"mu{suffix}"], file[f"sigma{suffix}"])
                for space, suffix in SUFFIXES.items()
                if f"mu{suffix}" in file or f"sigma{suffix}" in file
            }
            wanted = [name for name in _ROWS[not with_features :] if name in file and "distgan" in file]
            rows = {name: torch.from_numpy(file[name]) for name in wanted}
            revisions = dict(json.loads(str(file["revisions"]))) if "revisions" in file else {}
            outdated = frozenset(name for name in REVISIONS if revisions.get(name, 1) != REVISIONS[name])
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"The statistics '{path}' are damaged ({cause}). Copy or compute them again.") from None
    return Statistics(provenance, moments, outdated=outdated, **rows)  # type: ignore[arg-type]


def _read_provenance(file: Mapping[str, np.ndarray], path: Path) -> Provenance:
    """Of other tools' files, guided-diffusion's alone serve sFID, and clean-fid's have telling names."""
    if "distgan" in file:
        if (version := json.loads(str(file["distgan"]))["version"]) > VERSION:
            raise UserError(f"The statistics '{path}' are of version {version}, from a newer distgan. Upgrade.")
        return Provenance.model_validate_json(str(file["distgan"]))
    if "mu_s" in file:
        return Provenance(protocol="adm")
    if not (named := STEM.fullmatch(path.stem)):
        return Provenance()
    return Provenance(protocol=named["protocol"], shape=None if named["size"] == "na" else (int(named["size"]),) * 2)


def _checked(mean: np.ndarray, covariance: np.ndarray) -> Moments:
    if mean.ndim != 1 or covariance.shape != (len(mean), len(mean)) or covariance.dtype.kind != "f":
        raise ValueError(f"mu is {mean.shape} and sigma is {covariance.dtype} {covariance.shape}")
    if not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
        raise ValueError("they are not finite")
    return Moments(mean, covariance)
