"""The scores of a run's snapshots, in RUN/eval/STEP.json."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from distgan.core.errors import UserError, notify
from distgan.core.files import write_json
from distgan.evaluation.inputs.opening import model_fingerprint
from distgan.evaluation.scorer import RESULT_VERSION, Scorer
from distgan.runs.folder import RunFolder
from distgan.runs.scores import Result, results_at


def score_snapshots(run_dir: str | Path, scorer: Scorer) -> list[Result]:
    """Oldest first. A snapshot that has been scored in the same way is not scored again."""
    run, runtime = RunFolder(run_dir), scorer.runtime
    snapshots = runtime.on_main(run.snapshot_folders)
    if not snapshots:
        raise UserError(
            f"'{run_dir}' has no snapshots. --all-snapshots needs the folder of a run that has written one."
        )
    results = []
    for step, folder in snapshots.items():
        try:
            done = runtime.on_main(partial(_find_done, step, run, scorer))
            if runtime.is_main:
                notify(f"step {step}: {'scored already, skipped' if done else 'scoring'}")
            results.append(done or score_snapshot(step, run, scorer))
        except (UserError, FileNotFoundError):
            if runtime.on_main(folder.exists):
                raise
            if runtime.is_main:
                notify(f"step {step}: skipped, as the run has deleted this snapshot")
    if not results:
        raise UserError(f"The snapshots of '{run_dir}' were deleted before they could be scored. Score it again.")
    return results


def score_snapshot(step: int, run: RunFolder, scorer: Scorer) -> Result:
    """Collective. Results of the same snapshot by other settings move to the file's `earlier`."""
    result = scorer(run.snapshot(step), run.memorisation_picture(step)) | {"asked": list(scorer.asked)}

    def store() -> None:
        earlier = [old for old in _read(run, step) if not _covers(result, old, old.get("metrics", ()))]
        write_json(run.result(step), result | ({"earlier": earlier} if earlier else {}))

    scorer.runtime.on_main(store)
    return result


def _find_done(step: int, run: RunFolder, scorer: Scorer) -> Result | None:
    wanted = {"identity": scorer.identity(model_fingerprint(run.snapshot(step))), "user_metrics": scorer.user_metrics}
    for old in _read(run, step):
        if _covers(old, wanted, scorer.asked) and scorer.extractors.hashes.items() <= old["weights_sha256"].items():
            return old
    return None


def _covers(result: Result, other: Result, metrics: Iterable[str]) -> bool:
    """Whether a result holds these metrics of another, of the same snapshot, by the same options and code."""
    ours, theirs = (found.get("user_metrics", {}) for found in (result, other))
    held = {*result["metrics"], *result.get("asked", ())}
    same = all(name in held and ours.get(name) == theirs.get(name) for name in metrics)
    return same and result.get("identity") == other.get("identity")


def _read(run: RunFolder, step: int) -> list[Result]:
    path = run.result(step)
    if not path.exists() or not path.stat().st_size:
        return []
    newest, *earlier = results_at(run, step)
    if "weights_sha256" not in newest:
        raise UserError(f"'{path}' is damaged or no result of distgan's, and would be overwritten. Move it.")
    if newest.get("version", 0) > RESULT_VERSION:
        raise UserError(f"'{path}' is a result of version {newest['version']}, from a newer distgan. Upgrade.")
    return [newest, *earlier]
