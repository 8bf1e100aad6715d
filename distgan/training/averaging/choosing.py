"""The best of several widths, by their scores."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from distgan.core.errors import notify
from distgan.core.files import hidden_beside, write_json
from distgan.runs.scores import Result, rank, scores_of
from distgan.runtime.ranks import Runtime
from distgan.training.averaging.stored import StoredAverages

WIDTHS_TO_TRY = (0.02, 0.05, 0.1, 0.15, 0.2, 0.25)


def keep_best(
    stored: StoredAverages, widths: Sequence[float], score: Callable[[Path], Result] | None, out: Path, runtime: Runtime
) -> Result:
    """Collective. Gives what it writes to `out`/average.json. A single width needs no `score`."""
    work, scores = runtime.on_main(lambda: hidden_beside(out)), []
    try:
        losses = {}
        for width in widths:
            folder = work / str(width)
            runtime.on_main(lambda: stored.write_snapshot(width, folder))  # noqa: B023
            if score:
                result = score(folder)
                values = {key: value for name in result["metrics"] for key, value in scores_of(result, name).items()}
                losses[width] = rank(result, values)[1]
                scores.append({"width": width} | values)
                if runtime.is_main:
                    notify(f"width {width}: {', '.join(f'{name} {value:.4g}' for name, value in values.items())}")
        best = min(widths, key=lambda width: losses.get(width, 0))
        choice = {"step": stored.step, "width": best, "scores": scores}
        runtime.on_main(lambda: _hand_over(work / str(best), choice, out))
    finally:
        if runtime.is_main:
            shutil.rmtree(work, ignore_errors=True)
    return choice


def _hand_over(snapshot: Path, choice: Result, out: Path) -> None:
    write_json(snapshot / "average.json", choice)
    snapshot.replace(out)
