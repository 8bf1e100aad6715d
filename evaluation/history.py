"""The scores of a run's snapshots, in RUN/eval/STEP.json."""

from functools import partial
from pathlib import Path
from typing import Any

from distgan.core.errors import UserError, notify
from distgan.core.files import write_json
from distgan.evaluation.inputs.models import model_fingerprint
from distgan.evaluation.scorer import RESULT_VERSION, Scorer
from distgan.runs.folder import RunFolder, read_object

Result = dict[str, Any]


def score_snapshots(run_dir: str | Path, scorer: Scorer) -> list[Result]:
    """Oldest first. A snapshot that has been scored in the same way is not scored again."""
    run, runtime = RunFolder(Path(run_dir).expanduser()), scorer.runtime
    snapshots = runtime.on_main(run.snapshot_folders)
    if not snapshots:
        raise UserError(
            f"'{run_dir}' has no snapshots. --all-snapshots needs the folder of a run that has written one."
        )
    results = []
    for step, folder in snapshots.items():
        try:
            done = runtime.on_main(partial(_find_done, folder, run, scorer))
            if runtime.is_main:
                notify(f"step {step}: {'scored already, skipped' if done else 'scoring'}")
            results.append(done or score_snapshot(folder, run, scorer))
        except (UserError, FileNotFoundError):
            if runtime.on_main(folder.exists):
                raise
            if runtime.is_main:
                notify(f"step {step}: skipped, as the run has deleted this snapshot")
    if not results:
        raise UserError(f"The snapshots of '{run_dir}' were deleted before they could be scored. Score it again.")
    return results


def score_snapshot(folder: Path, run: RunFolder, scorer: Scorer) -> Result:
    """Collective. Results of the same snapshot by other settings move to the file's `earlier`."""
    path = run.eval / f"{folder.name}.json"
    result = scorer(folder, picture=run.eval / f"{folder.name}-memorisation.png") | {"asked": list(scorer.asked)}

    def store() -> None:
        earlier = [old for old in _read(path) if not _covers(result, old.get("identity"), old.get("metrics", ()))]
        write_json(path, result | ({"earlier": earlier} if earlier else {}))

    scorer.runtime.on_main(store)
    return result


def _find_done(folder: Path, run: RunFolder, scorer: Scorer) -> Result | None:
    identity = scorer.identity(model_fingerprint(folder))
    for old in _read(run.eval / f"{folder.name}.json"):
        if _covers(old, identity, scorer.asked) and scorer.extractors.hashes.items() <= old["weights_sha256"].items():
            return old
    return None


def _covers(result: Result, identity: str | None, metrics: Any) -> bool:
    return result.get("identity") == identity and set(metrics) <= {*result["metrics"], *result.get("asked", ())}


def _read(path: Path) -> list[Result]:
    if not path.exists() or not path.stat().st_size:
        return []
    newest = read_object(path)
    if "weights_sha256" not in newest:
        raise UserError(f"'{path}' is damaged or no result of distgan's, and would be overwritten. Move it.")
    if newest.get("version", 0) > RESULT_VERSION:
        raise UserError(f"'{path}' is a result of version {newest['version']}, from a newer distgan. Upgrade.")
    return [newest, *newest.pop("earlier", [])]
