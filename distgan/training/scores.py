"""Scores during training, and which step is the best."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from distgan.config.settings import Settings
from distgan.data.locations import shown
from distgan.run_folder import RunFolder
from distgan.run_history import scored_records
from distgan.runtime.ranks import Runtime


class Evaluator(Protocol):
    def __call__(self, snapshot: Path, /) -> dict[str, float]: ...

    def is_better(self, new: dict[str, float], old: dict[str, float], /) -> bool: ...


MakeEvaluator = Callable[[Settings, Runtime], Evaluator]


class Scoreboard:
    """The log is its only memory, so a resume or a rollback finds the best step that belongs to it.

    Scores are compared only with those measured the same way, which `scoring` stands for. Each way keeps its best.
    """

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        way = settings.eval
        method = (way.metrics[0], way.protocol or "clean", way.precision)
        sets = (way.count, way.seed, way.reference and shown(way.reference), way.real_count)
        self._scoring = zlib.crc32(repr((method, sets)).encode())
        self._best: dict[int, dict[str, Any]] = {
            line["scoring"]: line for line in scored_records(folder) if line["best_step"] == line["step"]
        }

    @property
    def best_steps(self) -> set[int]:
        return {line["step"] for line in self._best.values()}

    def enter(self, step: int, scores: dict[str, float], evaluator: Evaluator) -> dict[str, float]:
        """What the scores add to the step's line."""
        finite = {name: value for name, value in scores.items() if math.isfinite(value)}
        best = self._best.get(self._scoring)
        if best is None or evaluator.is_better(finite, best):
            best = self._best[self._scoring] = finite | {"step": step}
        return finite | {"best_step": best["step"], "scoring": self._scoring}
