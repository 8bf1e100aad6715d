"""Which of a run's snapshots score best, by the results in its folder: those of training and of `distgan eval`."""

import math
from typing import Any

from distgan.runs.folder import RunFolder, read_object

HIGHER_IS_BETTER = frozenset(
    {"is", "precision", "recall", "density", "coverage", "diversity", "agreement", "psnr", "ms_ssim"}
)
# `method` covers the others, but results of release 0.1.0 have none.
_METHOD = ("method", "protocol", "reference_fingerprint", "count", "real_count", "seed", "truncation", "arithmetic")


def way_of_scoring(result: dict[str, Any], metric: str) -> str:
    """Equal for results that can be ranked by the metric."""
    extractor = result.get("weights_sha256", {}).get("dinov2" if metric == "fd_dinov2" else "inception")
    return repr([metric, extractor, *map(result.get, _METHOD)])


def best_scored_steps(folder: RunFolder) -> set[int]:
    """For each method of scoring, the best snapshot by the first metric that was asked for."""
    best: dict[str, tuple[float, int]] = {}
    for step in folder.snapshot_folders():
        newest = read_object(folder.eval / f"{step}.json")
        for result in (newest, *newest.get("earlier", ())):
            metric = next((name for name in result.get("asked", ()) if name != "all"), "fid")
            if isinstance(score := result.get(metric), float) and math.isfinite(score):
                method = way_of_scoring(result, metric)
                entry = (-score if metric in HIGHER_IS_BETTER else score, step)
                best[method] = min(entry, best.get(method, entry))
    return {step for _, step in best.values()}
