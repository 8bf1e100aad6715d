"""The metrics by name, with what each one needs. Their code, in `evaluation.metrics`, is imported only to score."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from distgan.config.loading import nearest
from distgan.core.errors import UserError


@dataclass(frozen=True)
class Metric:
    title: str
    function: str | Callable[..., Any]
    """`f(generated, real)`, or its name. It returns a number, or a dict of them whose first is the score."""
    reads: Literal["features", "inception", "spatial", "dinov2", "clean_fid", "pixels"] = "features"
    """Each image's Inception features, the mean and covariance in a space of features, or enlarged and true pixels."""
    higher_is_better: bool = False
    joint: bool = False
    """The function takes the whole `Comparison`, and returns the result's entries for all metrics that name it."""
    reads_real: bool = True
    fewest_images: int = 2
    classes: Literal["needed", "if present"] | None = None
    needs_classifier: bool = False
    in_all: bool = True
    is_users: bool = False


def _built_in(title: str, function: str, **traits: Any) -> Metric:
    return Metric(title, f"distgan.evaluation.metrics.{function}", **traits)


_HIGHER = {"higher_is_better": True, "joint": True}
METRICS = {
    "fid": _built_in("FID", "frechet:fid", reads="inception"),
    "clean_fid": _built_in("FID by clean-fid", "cross_check:fid", reads="clean_fid", joint=True, in_all=False),
    "sfid": _built_in("sFID", "frechet:fid", reads="spatial"),
    "fd_dinov2": _built_in("FD-DINOv2", "frechet:fid", reads="dinov2", in_all=False),
    "is": _built_in("IS", "divergences:inception", reads_real=False, needs_classifier=True, **_HIGHER),
    "kid": _built_in("KID", "divergences:kid", joint=True),
    "precision": _built_in("precision", "neighbours:manifold", fewest_images=6, **_HIGHER),
    "recall": _built_in("recall", "neighbours:manifold", fewest_images=6, **_HIGHER),
    "density": _built_in("density", "neighbours:manifold", fewest_images=6, **_HIGHER),
    "coverage": _built_in("coverage", "neighbours:manifold", fewest_images=6, **_HIGHER),
    "intra_fid": _built_in("intra-class FID", "classes:by_class", classes="needed", joint=True),
    "diversity": _built_in("diversity", "classes:by_class", classes="if present", **_HIGHER),
    "agreement": _built_in("class agreement", "classes:by_class", classes="needed", fewest_images=6, **_HIGHER),
    "memorisation": _built_in("memorisation", "memorisation:memorisation", fewest_images=6, joint=True),
    "psnr": _built_in("PSNR", "reconstruction:psnr", reads="pixels", higher_is_better=True),
    "ms_ssim": _built_in("MS-SSIM", "reconstruction:ms_ssim", reads="pixels", higher_is_better=True),
}
ALL = "all"
"""Stands for every metric that is `in_all` and that the inputs allow."""

_KNOWN = METRICS | {ALL: Metric(ALL, "")}
_ALIASES = {"isc": "is", "memorization": "memorisation", "prdc": "precision recall density coverage"}


def parse_metrics(asked: Any) -> dict[str, Metric]:
    """From names, `file.py:function`, functions, a list of any of them, or a dict that names the user's own."""
    metrics: dict[str, Metric] = {}
    for name, metric in _named(asked):
        if metrics.setdefault(name, metric) != metric:
            raise UserError(f"Two metrics are called '{name}'. Rename a function, or pass metrics={{'name': f}}.")
    if ALL in metrics and (taken := [name for name in metrics if name in _KNOWN and metrics[name].is_users]):
        raise UserError(f"Your metric '{taken[0]}' has the name of one in `{ALL}`. Rename the function.")
    return metrics


def _named(asked: Any) -> Iterator[tuple[str, Metric]]:
    if isinstance(asked, str):
        for word in map(str.strip, asked.split(",")):
            yield from [_users(word.rpartition(":")[2], word)] if ":" in word else _built_ins(word)
    elif callable(asked):
        yield _users(getattr(getattr(asked, "func", asked), "__name__", type(asked).__name__), asked)
    elif isinstance(asked, Mapping):
        for name, function in asked.items():
            if not callable(function) and ":" not in str(function):
                raise UserError(f"The metric '{name}' is no function. Put built-in ones beside the dict, in a list.")
            yield _users(str(name), function)
    elif isinstance(asked, Iterable):
        for part in asked:
            yield from _named(part)
    else:
        raise UserError(f"A metric is a name or a function of the generated and the real features, not {asked!r}.")


def _users(name: str, function: str | Callable[..., Any]) -> tuple[str, Metric]:
    name = name.replace("<lambda>", "lambda")
    return name, Metric(name, function, is_users=True)


def _built_ins(text: str) -> Iterator[tuple[str, Metric]]:
    for word in text.lower().replace("-", "_").split():
        for name in _ALIASES.get(word, word).split():
            if name not in _KNOWN:
                raise UserError(
                    f"There is no metric '{name}'. Did you mean '{nearest(name, METRICS)}'? "
                    f"The metrics are {', '.join(METRICS)} and {ALL}, or your own as file.py:function."
                )
            yield name, _KNOWN[name]


def needs_of(metrics: Mapping[str, Metric], real: bool = False) -> frozenset[str]:
    """What a pass over the generated, or the real, images must keep."""
    return frozenset(metric.reads for metric in metrics.values() if metric.reads_real or not real) - {"pixels"}
