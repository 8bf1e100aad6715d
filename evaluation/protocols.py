"""The protocols and metrics by name, and what each one needs. Nothing here imports torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from distgan.config.loading import nearest
from distgan.core.errors import UserError

Filter = Literal["bicubic", "bilinear", "tensorflow"]
Space = Literal["inception", "spatial", "dinov2"]


@dataclass(frozen=True)
class Protocol:
    """How pixels reach Inception: resized to 299 by `filter`, then (x - centre) / centre."""

    filter: Filter
    centre: float
    default_metrics: tuple[str, ...] = ("fid",)


PROTOCOLS = {
    "clean": Protocol("bicubic", 128),
    "legacy_pytorch": Protocol("bilinear", 127.5),
    "legacy_tensorflow": Protocol("tensorflow", 128),
    "adm": Protocol("tensorflow", 128, ("fid", "sfid", "precision", "recall")),
}
DEFAULT_PROTOCOL = "clean"
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


@dataclass(frozen=True)
class Metric:
    title: str
    space: Space | None = "inception"
    rows: bool = True
    """Needs the features of each image, not only their mean and covariance."""


METRICS = {
    "fid": Metric("FID", rows=False),
    "sfid": Metric("sFID", "spatial", rows=False),
    "fd_dinov2": Metric("FD-DINOv2", "dinov2", rows=False),
    "is": Metric("IS"),
    "kid": Metric("KID"),
    "precision": Metric("precision"),
    "recall": Metric("recall"),
    "density": Metric("density"),
    "coverage": Metric("coverage"),
    "intra_fid": Metric("intra-class FID"),
    "diversity": Metric("diversity"),
    "agreement": Metric("class agreement"),
    "memorisation": Metric("memorisation"),
    "psnr": Metric("PSNR", None, rows=False),
    "ms_ssim": Metric("MS-SSIM", None, rows=False),
}
BY_CLASS = ("intra_fid", "agreement")
PAIRED = ("psnr", "ms_ssim")
ALL = "all"
"""Stands for every metric that the inputs allow, but for FD-DINOv2, whose extractor is optional."""

_ALIASES = {
    "isc": ("is",),
    "memorization": ("memorisation",),
    "prdc": ("precision", "recall", "density", "coverage"),
}


def parse_metrics(names: str | Iterable[str]) -> tuple[str, ...]:
    words = names if isinstance(names, str) else ",".join(names)
    metrics: list[str] = []
    for word in words.lower().replace("-", "_").replace(",", " ").split():
        if word not in (*METRICS, *_ALIASES, ALL):
            raise UserError(
                f"There is no metric '{word}'. Did you mean '{nearest(word, METRICS)}'? "
                f"The metrics are {', '.join(METRICS)} and {ALL}."
            )
        metrics += _ALIASES.get(word, (word,))
    if not metrics:
        raise UserError(f"No metric is named. Choose from {', '.join(METRICS)} and {ALL}.")
    return tuple(dict.fromkeys(metrics))


def check_protocol(name: str) -> str:
    if name not in PROTOCOLS:
        raise UserError(
            f"There is no protocol '{name}'. Did you mean '{nearest(name, PROTOCOLS)}'? "
            f"The protocols are {', '.join(PROTOCOLS)}."
        )
    return name


def spaces_of(metrics: Iterable[str]) -> frozenset[Space]:
    spaces = (METRICS[name].space if name != ALL else "inception" for name in metrics)
    return frozenset(space for space in spaces if space)


def needs_real_rows(metrics: Iterable[str]) -> bool:
    return any(name == ALL or (METRICS[name].rows and name != "is") for name in metrics)
