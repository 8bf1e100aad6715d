"""What every benchmark shares."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Timing:
    """One row of `distgan bench`."""

    stage: str
    case: str
    rate: float
    unit: str
    details: dict[str, float | str] = field(default_factory=dict)


def median_seconds(
    work: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> float:
    durations = []
    for _ in range(repeats):
        start = clock()
        work()
        durations.append(clock() - start)
    return statistics.median(durations)
