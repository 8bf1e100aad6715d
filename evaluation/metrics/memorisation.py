"""The share of samples that copy a real image, and a picture of those that come closest."""

from typing import Any

import numpy as np

from distgan.data.images.fitting import fit
from distgan.evaluation.metrics.comparison import Comparison
from distgan.evaluation.metrics.neighbours import NEIGHBOURS
from distgan.sampling.grids import draw_sheet, save_picture

COPY_RATIO = 2 / 3  # recompressed, noisy, shifted and mirrored copies fall below it
SHOWN = 16
LARGEST_CELL = 256


def memorisation(comparison: Comparison) -> dict[str, Any]:
    nearest, generated, real = comparison.search.nearest_real, comparison.generated.images, comparison.real.images
    # The distance to the nearest real image over that to the fifth: near 0 for a copy, else near 1.
    ratios = (nearest.distances[:, 0] / nearest.distances[:, -1].clamp(min=1e-12)).cpu().sqrt()
    scores = {"memorisation": float((ratios < COPY_RATIO).double().mean())}
    if not generated or not real:
        return scores
    closeness, rows = (part[:SHOWN].tolist() for part in ratios.sort(stable=True))
    neighbours = nearest.indices[rows].tolist()
    if path := comparison.picture:
        samples, reals = generated.pictures(rows), real.pictures(np.ravel(neighbours).tolist())
        side = min(LARGEST_CELL, *samples[rows[0]].shape[:2])
        lines = [
            (f"{ratio:.2f}", np.stack([fit(image, side, 3) for image in (samples[row], *(reals[at] for at in near))]))
            for ratio, row, near in zip(closeness, rows, neighbours, strict=True)
        ]
        save_picture(draw_sheet(lines, ["sample", *(f"real {rank + 1}" for rank in range(NEIGHBOURS))]), path)
        comparison.notes.append(f"The samples nearest to real images are drawn in '{path}'.")
    sample_names, real_names = generated.names(rows), real.names([near[0] for near in neighbours])
    closest = [
        {"sample": sample_names[row], "real": real_names[near[0]], "ratio": ratio}
        for ratio, row, near in zip(closeness, rows, neighbours, strict=True)
    ]
    return scores | {"closest": closest}
