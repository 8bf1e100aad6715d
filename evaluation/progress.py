"""Progress bars: on a terminal only, and from one rank."""

import os
from collections.abc import Iterable

from tqdm import tqdm


def progress(steps: Iterable | None, title: str, unit: str, total: int | None = None) -> tqdm:
    silent = os.environ.get("RANK", "0") != "0"
    return tqdm(steps, title, total=total, unit=unit, disable=silent or None, leave=False, delay=0.5)
