"""What a user can ask of a score. Nothing here imports torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from distgan.config.evaluation import MAX_COUNT
from distgan.core.errors import UserError
from distgan.data.labels.text import is_text_encoding
from distgan.evaluation.protocols import DEFAULT_PROTOCOL, PRECISIONS, PROTOCOLS, check_protocol, parse_metrics

DEFAULT_COUNT = 50_000
MAX_SIZE = 4096


@dataclass(frozen=True)
class Options:
    """The command's options, under the same names."""

    metrics: str | tuple[str, ...] | list[str] | None = None
    protocol: str | None = None
    """None is `clean`, but does not vouch for statistics that name no protocol."""
    count: int | None = None
    real_count: int | None = None
    seed: int = 0
    truncation: float | None = None
    model_frequencies: bool = False
    size: int | None = None
    any_size: bool = False
    channels: int | None = None
    intensity_range: tuple[float, float] | None = None
    real_range: tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None
    labels: str | Path | None = None
    condition: Literal["class", "multilabel", "vector", "none"] | None = None
    columns: tuple[str, ...] = ()
    split: str | None = None
    encoding: str | None = None
    picture: str | Path | None = None
    precision: str = "fp32"
    batch_size: int | None = None
    workers: int | None = None
    cache: bool = True

    def __post_init__(self) -> None:
        check_protocol(self.protocol_name)
        _ = self.metric_names
        for name, value, least, most in (
            ("count", self.count, 2, MAX_COUNT),
            ("real-count", self.real_count, 2, MAX_COUNT),
            ("size", self.size, 8, MAX_SIZE),
            ("batch-size", self.batch_size, 1, 4096),
            ("workers", self.workers, 0, 256),
            ("seed", self.seed, 0, 2**63 - 1),
        ):
            if value is not None and not least <= value <= most:
                raise UserError(f"--{name} must be from {least:,} to {most:,}, not {value}.")
        if self.channels not in (None, 1, 3):
            raise UserError(f"--channels must be 1 (grey) or 3 (colour), not {self.channels}.")
        if self.precision not in PRECISIONS:
            raise UserError(f"--precision must be one of {', '.join(PRECISIONS)}, not '{self.precision}'.")
        if self.truncation is not None and not 0 < self.truncation < math.inf:
            raise UserError(f"--truncation must be above 0, not {self.truncation}.")
        for ends in filter(None, (self.intensity_range, self.real_range)):
            if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
                raise UserError("A range is LOW,HIGH: the values of black and of white, such as -1,1.")
        if self.bands and (len(self.bands) not in (1, 3) or min(self.bands) < 0):
            raise UserError("--bands takes one band or three, counted from 0, such as 3,2,1.")
        if self.encoding is not None and not is_text_encoding(self.encoding):
            raise UserError(f"--encoding takes a text encoding such as gbk or cp1252, not '{self.encoding}'.")
        if self.condition not in (None, "class", "multilabel", "vector", "none"):
            raise UserError(f"--condition must be class, multilabel, vector or none, not '{self.condition}'.")

    @property
    def protocol_name(self) -> str:
        return self.protocol or DEFAULT_PROTOCOL

    @property
    def metric_names(self) -> tuple[str, ...]:
        return parse_metrics(PROTOCOLS[self.protocol_name].default_metrics if self.metrics is None else self.metrics)
