"""What a user can ask of a score. Nothing here imports torch."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from typer import Option

from distgan.config.evaluation import MAX_COUNT, EvalSettings
from distgan.config.loading import nearest
from distgan.config.metrics import METRICS, Metric, parse_metrics
from distgan.core.errors import UserError

Filter = Literal["bicubic", "bilinear", "tensorflow"]


class Protocol(NamedTuple):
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
DEFAULT_COUNT = 50_000
_BOUNDS = {
    "count": (2, MAX_COUNT),
    "real_count": (2, MAX_COUNT),
    "size": (8, 4096),
    "batch_size": (1, 4096),
    "workers": (0, 256),
    "seed": (0, 2**63 - 1),
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "protocol": tuple(PROTOCOLS),
    "precision": ("fp32", "tf32", "fp16", "bf16"),
    "condition": ("class", "multilabel", "vector", "none"),
    "channels": (1, 3),
}
Range = tuple[float, float] | None


@dataclass(frozen=True)
class Options:
    """The keywords of `score`, from which the commands take their options."""

    metrics: Annotated[Any, Option(help=f"Of {', '.join(METRICS)}, all, and your own as file.py:function.")] = None
    protocol: Annotated[str | None, Option(help=f"Of {', '.join(PROTOCOLS)}. By default clean.")] = None
    """None is `clean`, but does not vouch for statistics that name no protocol."""
    cross_check: Annotated[bool, Option("--cross-check", help="Add the FID that clean-fid's own code gives.")] = False
    count: Annotated[int | None, Option(help="Samples of a model (50,000), or a random subset of images.")] = None
    real_count: Annotated[int | None, Option(help="Use a random subset of the real images.")] = None
    seed: Annotated[int, Option(help="Of a model's samples, and of the images that a count picks.")] = 0
    truncation: Annotated[
        float | None,
        Option(help="Cut a model's noise off at this many deviations; for DeepMind's BigGAN-deep, its own t up to 1."),
    ] = None
    model_frequencies: Annotated[
        bool, Option("--model-frequencies", help="Draw conditions as the training data had them, not the reference.")
    ] = False
    size: Annotated[int | None, Option(help="Centre-crop and resize to this side first, as `pack` does.")] = None
    any_size: Annotated[bool, Option("--any-size", help="Let sizes differ: images go whole, as in clean-fid.")] = False
    channels: Annotated[int | None, Option(help="1 makes all images grey first.")] = None
    intensity_range: Annotated[
        Range, Option("--range", "--intensity-range", metavar="LOW,HIGH", help="Black and white of deep images.")
    ] = None
    real_range: Annotated[Range, Option(metavar="LOW,HIGH", help="The real images' range, if it is another.")] = None
    bands: Annotated[tuple[int, ...] | None, Option(metavar="R,G,B", help="Of the real images, counted from 0.")] = None
    labels: Annotated[str | Path | None, Option(help="A label table for the real images.")] = None
    condition: Annotated[Any, Option(help="What those labels mean: class, multilabel, vector or none.")] = None
    columns: Annotated[tuple[str, ...], Option(metavar="A,B", help="The columns, keys or members that hold them.")] = ()
    split: Annotated[str | None, Option(help="The split or sub-folder of the real images, such as train.")] = None
    encoding: Annotated[str | None, Option(help="Of a label table and file names, if not UTF-8: gbk, say.")] = None
    picture: Annotated[str | Path | None, Option(help="For memorisation, in place of memorisation-grid.png.")] = None
    precision: Annotated[str, Option(help="Of the extractor: fp32, or the less exact tf32, fp16 or bf16.")] = "fp32"
    batch_size: Annotated[int | None, Option(help="Images in a pass of the extractor. It changes no score.")] = None
    workers: Annotated[int | None, Option(help="Processes that decode images. By default none on a CPU.")] = None
    cache: Annotated[bool, Option(help="Keep the real images' statistics for the next time.")] = True

    def __post_init__(self) -> None:
        for name, (least, most) in _BOUNDS.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise UserError(f"{flag(name)} must be from {least:,} to {most:,}, not {value}.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (getattr(Options, name), *choices):
                words = list(map(str, choices))
                guess = nearest(str(value), words)
                raise UserError(f"{flag(name)} takes {', '.join(words)}, not {value!r}. Did you mean '{guess}'?")
        if self.truncation is not None and not 0 < self.truncation < math.inf:
            raise UserError(f"--truncation must be above 0, not {self.truncation}.")
        for ends in filter(None, (self.intensity_range, self.real_range)):
            if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
                raise UserError("A range is LOW,HIGH: the values of black and of white, such as -1,1.")
        if self.bands and (len(self.bands) not in (1, 3) or min(self.bands) < 0):
            raise UserError("--bands takes one band or three, counted from 0, such as 3,2,1.")
        if not self.asked:
            raise UserError(f"No metric is named. Choose from {', '.join(METRICS)} and all.")

    @classmethod
    def of(cls, settings: EvalSettings) -> Self:
        return cls(**settings.model_dump(exclude={"every", "reference"}))

    @property
    def protocol_name(self) -> str:
        return self.protocol or "clean"

    @functools.cached_property
    def asked(self) -> dict[str, Metric]:
        default = PROTOCOLS[self.protocol_name].default_metrics
        return parse_metrics([default if self.metrics is None else self.metrics, "fid,clean_fid" * self.cross_check])


def flag(name: str) -> str:
    """An option as the commands spell it."""
    return "--" + name.removeprefix("intensity_").replace("_", "-")
