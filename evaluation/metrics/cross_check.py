"""FID by clean-fid's own distance, of the features from its own resizer and network."""

import sys
import warnings
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import scipy.linalg
from cleanfid import fid as clean_fid

from distgan.evaluation.metrics.comparison import Comparison


def fid(comparison: Comparison) -> dict[str, Any]:
    for opened in (inputs := comparison.inputs):
        if opened.stored:
            comparison.notes.append(
                f"The statistics '{opened.name}' cannot be cross-checked without their images: clean-fid's FID takes "
                "them as they are."
            )
    a, b = (opened.statistics.moments["inception" if opened.stored else "clean_fid"] for opened in inputs)
    # Few images span few directions. Leaving out the others changes no distance, and spares a slow, singular root.
    total = a.covariance + b.covariance + np.outer(a.mean - b.mean, a.mean - b.mean)
    basis = scipy.linalg.eigh(total, subset_by_value=(1e-12 * total.trace(), np.inf))[1]
    moments = [part for side in (a, b) for part in (side.mean @ basis, basis.T @ side.covariance @ basis)]
    # clean-fid passes `disp`, which SciPy 1.18 no longer has.
    linalg = SimpleNamespace(sqrtm=lambda m, disp=True: scipy.linalg.sqrtm(m) if disp else (scipy.linalg.sqrtm(m), 0))
    try:
        with (
            patch.object(clean_fid, "linalg", linalg),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(sys.stderr),
        ):
            return {"clean_fid": float(clean_fid.frechet_distance(*moments))}
    except ValueError as error:
        comparison.notes.append(f"clean-fid's matrix root failed ({error}), as it may with few images.")
        return {"clean_fid": None}
