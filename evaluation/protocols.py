"""The protocols by name. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Literal

from distgan.config.loading import nearest
from distgan.core.errors import UserError

Filter = Literal["bicubic", "bilinear", "tensorflow"]


@dataclass(frozen=True)
class Protocol:
    """How pixels reach Inception: resized to 299 by `filter`, then (x - centre) / centre."""

    filter: Filter
    centre: float
    default_metrics: str = "fid"


PROTOCOLS = {
    "clean": Protocol("bicubic", 128),
    "legacy_pytorch": Protocol("bilinear", 127.5),
    "legacy_tensorflow": Protocol("tensorflow", 128),
    "adm": Protocol("tensorflow", 128, "fid,sfid,precision,recall"),
}


def protocol_named(name: str | None) -> str:
    if name and name not in PROTOCOLS:
        raise UserError(
            f"There is no protocol '{name}'. Did you mean '{nearest(name, PROTOCOLS)}'? "
            f"The protocols are {', '.join(PROTOCOLS)}."
        )
    return name or "clean"
