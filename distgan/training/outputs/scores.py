"""Scores during training, and which step is the best."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from distgan.config.settings import Settings
from distgan.runs.folder import RunFolder, read_object
from distgan.runs.history import scored_records
from distgan.runs.scores import best_scored_steps, way_of_scoring
from distgan.runtime.ranks import Runtime


class Evaluator(Protocol):
    def __call__(self, snapshot: Path, /) -> dict[str, float]: ...

    def is_better(self, new: dict[str, float], old: dict[str, float], /) -> bool: ...


MakeEvaluator = Callable[[Settings, Runtime], Evaluator]


class Scoreboard:
    """The run folder is its only memory, so a resume or a rollback finds the best step that belongs to it.

    Scores are compared only with those measured the same way, which `scoring` stands for. Each way keeps its best.
    """

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        way = settings.eval
        self._folder = folder
        self._way = (way.metrics[0], way.protocol or "clean", way.precision, way.count, way.seed, way.real_count)
        self._best: dict[int, dict[str, Any]] = {
            line["scoring"]: line for line in scored_records(folder) if line["best_step"] == line["step"]
        }

    def best_steps(self) -> set[int]:
        """By the scores in training, and by those that `distgan eval` has left in the folder."""
        return {line["step"] for line in self._best.values()} | best_scored_steps(self._folder)

    def enter(self, step: int, scores: dict[str, float], evaluator: Evaluator) -> dict[str, float]:
        """What the scores add to the step's line."""
        result = read_object(self._folder.eval / f"{step}.json")
        scoring = zlib.crc32(repr((self._way, way_of_scoring(result, self._way[0]))).encode())
        finite = {name: value for name, value in scores.items() if math.isfinite(value)}
        best = self._best.get(scoring)
        if best is None or evaluator.is_better(finite, best):
            best = self._best[scoring] = finite | {"step": step}
        return finite | {"best_step": best["step"], "scoring": scoring}
