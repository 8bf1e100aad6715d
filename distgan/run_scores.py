"""Which of a run's snapshots score best, by the results in its folder: those of training and of `distgan eval`."""

import math

from distgan.run_folder import RunFolder, read_object

HIGHER_IS_BETTER = frozenset(
    {"is", "precision", "recall", "density", "coverage", "diversity", "agreement", "psnr", "ms_ssim"}
)
# `method` covers the others, but results of release 0.1.0 have none.
_METHOD = ("method", "protocol", "reference_fingerprint", "count", "real_count", "seed", "truncation", "arithmetic")


def best_scored_steps(folder: RunFolder) -> set[int]:
    """For each method of scoring, the best snapshot by the first metric that was asked for."""
    best: dict[str, tuple[float, int]] = {}
    for step in folder.snapshot_folders():
        newest = read_object(folder.eval / f"{step}.json")
        for result in (newest, *newest.get("earlier", ())):
            metric = next((name for name in result.get("asked", ()) if name != "all"), "fid")
            if isinstance(score := result.get(metric), float) and math.isfinite(score):
                method = repr([metric, *map(result.get, _METHOD)])
                entry = (-score if metric in HIGHER_IS_BETTER else score, step)
                best[method] = min(entry, best.get(method, entry))
    return {step for _, step in best.values()}
