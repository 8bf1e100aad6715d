"""Where things lie in a run folder, and the format of its logs, for all who write or read one."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distgan.core.errors import UserError
from distgan.core.files import naming, write_text

NUMBER = "0|[1-9][0-9]*"


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self.config = self.root / "config.yaml"
        self.status = self.root / "status.json"
        self.metrics = self.root / "metrics.jsonl"
        self.attempts = self.root / "attempts.jsonl"
        self.ledger = self.root / "written.jsonl"
        self.checkpoints = self.root / "checkpoints"
        self.snapshots = self.root / "snapshots"
        self.averages = self.root / "averages"
        self.samples = self.root / "samples"
        self.eval = self.root / "eval"
        self.logs = self.root / "logs"
        self._failures = self.logs / "ranks"
        self.job = self.logs / "job.json"
        self.abandoned = self.root / "abandoned"
        self.data = self.root / "data"
        self.frozen = self.root / "frozen"
        self.report = self.root / "report.html"
        self.claims = self.root / ".claims"

    def is_run(self) -> bool:
        """Whether one was queued or begun here. Other tools also write a config.yaml or a metrics.jsonl."""
        described = self.status.is_file() and (self.config.is_file() or self.metrics.is_file())
        return described or self.attempts.is_file() or self.job.is_file() or bool(self.snapshot_folders())

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def snapshot(self, step: int) -> Path:
        return self.snapshots / str(step)

    def average_file(self, step: int) -> Path:
        return self.averages / f"{step}.safetensors"

    def grid(self, step: int) -> Path:
        return self.samples / f"{step}.png"

    def result(self, step: int) -> Path:
        return self.eval / f"{step}.json"

    def memorisation_picture(self, step: int) -> Path:
        return self.eval / f"{step}-memorisation.png"

    def batch_script(self, job: str) -> Path:
        return self.root / f"{job}.sbatch"

    def failure(self, rank: int) -> Path:
        return self._failures / f"{rank}.failure"

    def checkpoint_folders(self) -> dict[int, Path]:
        """By step, oldest first, damaged ones too. A user's folder that is named like a step is none."""
        return _holding(self.checkpoints, "checkpoint.json", "state.safetensors")

    def snapshot_folders(self) -> dict[int, Path]:
        return _holding(self.snapshots, "generator.safetensors", "prior.safetensors")

    def average_files(self) -> dict[int, Path]:
        return numbered(self.averages, ".safetensors")

    def grids(self) -> dict[int, Path]:
        return numbered(self.samples, ".png")

    def results(self) -> dict[int, Path]:
        return numbered(self.eval, ".json")

    def memorisation_pictures(self) -> dict[int, Path]:
        return numbered(self.eval, "-memorisation.png")

    def failures(self) -> list[Path]:
        """Earliest first: the other ranks only fail in its wake."""
        return sorted(numbered(self._failures, ".failure").values(), key=os.path.getmtime)

    def read_status(self) -> dict[str, Any]:
        return read_object(self.status)

    def last_attempt(self) -> dict[str, Any]:
        return [{}, *read_records(self.attempts)][-1]


def runs_in(path: Path) -> list[RunFolder]:
    """The runs that a folder stands for: itself, or those of a sweep, a comparison or a race."""
    own = RunFolder(path)
    if own.is_run():
        return [own]
    inner = sorted(child for place in ("*/", "*/seed-*/") for child in own.root.glob(place))
    if found := list(filter(RunFolder.is_run, map(RunFolder, inner))):
        return found
    if own.config.is_file() or own.metrics.is_file():
        return [own]
    raise UserError(f"'{path}' holds no run. Name a run.dir, a sweep's folder, or the --out of `compare` or `race`.")


def numbered(parent: Path, ending: str = "") -> dict[int, Path]:
    """What has a number for its name, lowest first."""
    stems = {path.name.removesuffix(ending): path for path in parent.glob(f"*{ending}")}
    return dict(sorted((int(stem), path) for stem, path in stems.items() if re.fullmatch(NUMBER, stem)))


def _holding(parent: Path, *names: str) -> dict[int, Path]:
    return {step: path for step, path in numbered(parent).items() if any((path / name).exists() for name in names)}


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a JSON-lines log, less one that a writer has not finished or a crash has torn."""
    if path.exists():
        with path.open("rb") as lines:
            yield from filter(None, map(_as_object, lines))


def append_record(path: Path, record: dict[str, Any]) -> None:
    with naming(path), path.open("a", encoding="utf-8") as log:
        log.write(json.dumps(record, allow_nan=False) + "\n")


def amend_last_record(path: Path, record: dict[str, Any]) -> None:
    records = [*list(read_records(path))[:-1], record]
    write_text(path, "".join(json.dumps(each, allow_nan=False) + "\n" for each in records))


def newest_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """A log's whole lines from the last to the first, each with the offset of its end."""
    content = path.read_bytes() if path.exists() else b""
    end = content.rfind(b"\n") + 1
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        if record := _as_object(content[start:end]):
            yield end, record
        end = start


def read_object(path: Path) -> dict[str, Any]:
    """A small JSON file; empty if it is absent."""
    try:
        return _as_object(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _as_object(text: bytes) -> dict[str, Any]:
    """Empty if the JSON is cut short or holds no object."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
