"""Where things lie in a run folder, for all who write or read one."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
        self.samples = self.root / "samples"
        self.eval = self.root / "eval"
        self.logs = self.root / "logs"
        self.ranks = self.logs / "ranks"
        self.job = self.logs / "job.json"
        self.abandoned = self.root / "abandoned"
        self.claims = self.root / ".claims"

    def checkpoint_folders(self) -> dict[int, Path]:
        """By step, oldest first, damaged ones too. A user's folder that is named like a step is none."""
        return _holding(self.checkpoints, "checkpoint.json", "state.safetensors")

    def snapshot_folders(self) -> dict[int, Path]:
        return _holding(self.snapshots, "generator.safetensors", "prior.safetensors")

    def read_status(self) -> dict[str, Any]:
        return read_object(self.status)

    def last_attempt(self) -> dict[str, Any]:
        return [{}, *read_records(self.attempts)][-1]


def numbered(parent: Path) -> dict[int, Path]:
    """What has a number for its name, lowest first."""
    return dict(sorted((int(path.name), path) for path in parent.glob("*") if re.fullmatch(NUMBER, path.name)))


def _holding(parent: Path, *names: str) -> dict[int, Path]:
    return {step: path for step, path in numbered(parent).items() if any((path / name).exists() for name in names)}


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a JSON-lines log, less one that a writer has not finished or a crash has torn."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict):
                yield record


def read_object(path: Path) -> dict[str, Any]:
    """A small JSON file; empty if it is absent, cut short or holds no object."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
