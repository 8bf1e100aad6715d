"""The picture of the samples that come closest to real images."""

from pathlib import Path
from typing import Any

import numpy as np

from distgan.data.images.fitting import fit
from distgan.evaluation.inputs.image_sets import ImageSet
from distgan.evaluation.metrics.neighbours import NEIGHBOURS, Neighbourhoods
from distgan.sampling.grids import draw_sheet, save_picture

SHOWN = 16
LARGEST_CELL = 256


def draw_closest(
    search: Neighbourhoods, generated: ImageSet, real: ImageSet, path: Path | None
) -> list[dict[str, Any]]:
    """Each row is a sample and its nearest real images, the likeliest copy first. Returns the same by name."""
    closeness, rows = (part[:SHOWN].tolist() for part in search.closeness().sort(stable=True))
    neighbours = search.nearest_real.indices[rows].tolist()
    if path:
        samples, reals = generated.pictures(rows), real.pictures(np.ravel(neighbours).tolist())
        side = min(LARGEST_CELL, *samples[rows[0]].shape[:2])
        lines = [
            (f"{ratio:.2f}", np.stack([fit(image, side, 3) for image in (samples[row], *(reals[at] for at in near))]))
            for ratio, row, near in zip(closeness, rows, neighbours, strict=True)
        ]
        save_picture(draw_sheet(lines, ["sample", *(f"real {rank + 1}" for rank in range(NEIGHBOURS))]), path)
    sample_names, real_names = generated.names(rows), real.names([near[0] for near in neighbours])
    return [
        {"sample": sample_names[row], "real": real_names[near[0]], "ratio": ratio}
        for ratio, row, near in zip(closeness, rows, neighbours, strict=True)
    ]
