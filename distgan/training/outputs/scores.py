"""Scores during training, and which step is the best."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distgan.config.settings import Settings
from distgan.runs.folder import RunFolder
from distgan.runs.history import scored_records
from distgan.runs.scores import best_scored_steps, rank, results_at
from distgan.runtime.ranks import Runtime

Evaluator = Callable[[Path], dict[str, float]]
"""Stores a snapshot's result in the run folder, and returns its finite scores."""
MakeEvaluator = Callable[[Settings, Runtime], Evaluator]


class Scoreboard:
    """The run folder is its only memory, so a resume or a rollback finds the best step that belongs to it.

    Scores are compared only with those measured the same way, which `scoring` stands for. Each way keeps its best.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._best: dict[int, dict[str, Any]] = {
            line["scoring"]: line for line in scored_records(folder) if line["best_step"] == line["step"]
        }

    def best_steps(self) -> set[int]:
        """By the scores in training, and by those that `distgan eval` has left in the folder."""
        return {line["step"] for line in self._best.values()} | best_scored_steps(self._folder)

    def enter(self, step: int, scores: dict[str, float]) -> dict[str, float]:
        """What the scores add to the step's line."""
        result = results_at(self._folder, step)[0]
        way, loss = rank(result, scores)
        scoring = zlib.crc32(way.encode())
        best = self._best.get(scoring)
        if best is None or loss < rank(result, best)[1]:
            best = self._best[scoring] = scores | {"step": step}
        return scores | {"best_step": best["step"], "scoring": scoring}
