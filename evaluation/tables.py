"""A result as text for people, and progress bars."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

from distgan.data.sources.items import some
from distgan.runs.scores import is_scored, scores_of, titles, worst_classes

WORST_SHOWN = 10
_CLASS_COLUMNS = {
    "name": "class",
    "count": "samples",
    "real_count": "real",
    "fid": "FID",
    "floor": "floor",
    "excess": "excess",
    "diversity": "diversity",
    "agreement": "agreement",
}


def describe(result: dict[str, Any]) -> str:
    scores = [(titles(result)[name], _number(result[name]), _beside(name, result)) for name in result["metrics"]]
    parts = [_aligned(scores, left=(0, 2))]
    if classes := list(filter(is_scored, worst_classes(result.get("classes", ())))):
        columns = [key for key in _CLASS_COLUMNS if key in classes[0]]
        rows = [[_number(row[key], 2) for key in columns] for row in classes[:WORST_SHOWN]]
        title = f"The worst {len(rows)} of {len(classes)} classes" if len(rows) < len(classes) else "Worst class first"
        if unscored := len(result["classes"]) - len(classes):
            title += f" ({unscored:,} more have too few images for a score)"
        parts.append(f"{title}:\n" + _aligned([[_CLASS_COLUMNS[key] for key in columns], *rows]))
    return "\n\n".join([*parts, describe_method(result)])


def describe_history(results: Sequence[dict[str, Any]]) -> str:
    metrics = results[-1]["metrics"]
    rows = [[str(result["step"]), *(_number(result.get(name)) for name in metrics)] for result in results]
    header = ["step", *(titles(results[-1])[name] for name in metrics)]
    return _aligned([header, *rows], left=()) + "\n\n" + describe_method(results[-1])


def describe_method(result: dict[str, Any]) -> str:
    def counted(count: int | None, name: str) -> str:
        return f"{count:,} of {name}" if count else name

    size = f", size {result['size']}" if result["size"] else ""
    weights = "".join(f", {name} {sha256[:8]}" for name, sha256 in result["weights_sha256"].items())
    lines = [
        f"{counted(result['count'], result['generated'])} against {counted(result['real_count'], result['reference'])}",
        f"protocol {result['protocol']}{size}, seed {result['seed']}, {result['arithmetic']}{weights}",
        *(f"note: {note}" for note in result["notes"]),
    ]
    return "\n".join(map(_printable, lines))


def listed(names: Sequence[str], most: int = 5) -> str:
    return some([f"'{name}'" for name in names], most)


def _beside(name: str, result: dict[str, Any]) -> str:
    others = {key.removeprefix(f"{name}_"): value for key, value in scores_of(result, name).items() if key != name}
    return "  ".join(f"{'±' if key == 'std' else key + ':'} {_number(value)}" for key, value in others.items())


def _number(value: Any, digits: int = 4) -> str:
    if isinstance(value, float):
        return f"{value:.{6 if digits > 2 and 0 < abs(value) < 0.1 else digits}f}"
    return "-" if value is None else _printable(str(value))


def _printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[at]) if at in left else cell.rjust(widths[at]) for at, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def progress(steps: Iterable | None, title: str, unit: str, total: int | None = None) -> tqdm:
    silent = os.environ.get("RANK", "0") != "0"
    return tqdm(steps, title, total=total, unit=unit, disable=silent or None, leave=False, delay=0.5)
