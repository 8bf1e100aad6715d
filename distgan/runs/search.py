"""The runs that a folder stands for: itself, or those of a sweep, a comparison or a race."""

from pathlib import Path

from distgan.core.errors import UserError
from distgan.runs.folder import RunFolder

_PLACES = ("*/", "*/seed-*/")


def runs_in(path: Path) -> list[RunFolder]:
    own = RunFolder(path)
    if _has_begun(own):
        return [own]
    inner = (RunFolder(child) for place in _PLACES for child in own.root.glob(place))
    if found := sorted(filter(_has_begun, inner), key=lambda run: run.root):
        return found
    if own.config.is_file():
        return [own]
    raise UserError(f"'{path}' holds no run. Name a run.dir, a sweep's folder, or the --out of `compare` or `race`.")


def _has_begun(folder: RunFolder) -> bool:
    return any(path.is_file() for path in (folder.status, folder.job, folder.metrics, folder.attempts))
