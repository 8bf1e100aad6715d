"""`distgan submit`: all checks first, then the files, then the queue."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from distgan.config.batches import plan_batches
from distgan.config.credentials import write_guarded
from distgan.config.loading import load_settings
from distgan.config.resuming import (
    Origin,
    RepeatsDivergence,
    find_origin,
    load_for_run,
    run_folder_of,
    settings_for_folder,
    with_absolute_paths,
    write_config,
)
from distgan.config.settings import Settings
from distgan.data.presence import check_data_present
from distgan.errors import UserError, notify
from distgan.files import write_json
from distgan.launch import slurm, sweeps
from distgan.launch.scripts import Job, scoring_script, training_script
from distgan.run_claim import Claim
from distgan.run_folder import RunFolder, step_folders


@dataclass(frozen=True)
class Submission:
    """One run, or the runs of a sweep. `todo` are the indices of those that have steps left."""

    root: Path
    runs: list[Settings]
    origin: Origin | None
    is_sweep: bool
    todo: list[int]

    @property
    def folders(self) -> list[RunFolder]:
        return [run_folder_of(settings) for settings in self.runs]

    def training_script(self, job: Job) -> str:
        return training_script(job, self.root, [folder.root for folder in self.folders], self._array(self.todo))

    def scoring_script(self, job: Job, indices: list[int]) -> str:
        roots = [folder.root for folder in self.folders]
        return scoring_script(job, self.root, roots, self._array(indices), self.runs)

    def with_snapshots(self) -> list[int]:
        found = [index for index, folder in enumerate(self.folders) if step_folders(folder.snapshots)]
        if not found:
            raise UserError(f"{self.root} has no snapshot to score yet. Use --eval to score after training.")
        return found

    def _array(self, indices: list[int]) -> list[int] | None:
        return indices if self.is_sweep else None


def prepare(config: str, overrides: Sequence[str], sweep: Sequence[str], trains: bool) -> Submission:
    """Resolve the settings, and hold them against what the run folders hold. Writes nothing."""
    root = run_folder_of(load_for_run(config, overrides)).root.absolute()
    members = sweeps.expand(sweep)
    if sweep and RunFolder(root).attempts.exists():
        raise UserError(f"{root} holds a single run. A sweep needs a run.dir of its own, with a folder for each run.")
    origin = find_origin(config, [*overrides, *sweep])
    runs, todo = [], []
    for index, (name, values) in enumerate(members.items()):
        settings = load_settings(config, [*overrides, *values, f"run.dir={root / name}"])
        try:
            settings = settings_for_folder(settings, origin)
        except RepeatsDivergence:
            if trains and not sweep:
                raise
            notify(f"{root / name} has diverged, and is not trained further.")
        else:
            status = run_folder_of(settings).read_status()
            if (status.get("state"), status.get("step")) != ("finished", settings.train.steps):
                todo.append(index)
        runs.append(with_absolute_paths(settings))
    return Submission(Path(os.path.abspath(root)), runs, origin, bool(sweep), todo)


def check_inputs(submission: Submission) -> None:
    for path in {str(settings.data.path) for settings in submission.runs}:
        check_data_present(path)
    for reference in {settings.eval.reference for settings in submission.runs}:
        if reference and not any(mark in reference for mark in ":*{") and not Path(reference).expanduser().exists():
            raise UserError(f"eval.reference={reference} does not exist. Check the path.")


def check_trainable(submission: Submission, job: Job) -> None:
    runs, folders = submission.runs, submission.folders
    for index in submission.todo:
        plan_batches(runs[index].train, job.world_size)
        Claim(folders[index]).refuse_if_held()
        source = runs[index].train.init_from
        if source and not step_folders(folders[index].checkpoints) and not Path(source).expanduser().exists():
            raise UserError(
                f"train.init_from={source} is no folder here, and a compute node may have no network. Check the "
                "path; fetch a Hub model with `hf download NAME --local-dir FOLDER`."
            )
    for root, (job_id, state) in slurm.queued_jobs([folders[index] for index in submission.todo]).items():
        if state != "completing":
            raise UserError(f"Job {job_id} is {state} for {root}. Let it run, or end it with `scancel {job_id}`.")


def queue_training(submission: Submission, script: str) -> str:
    folders = submission.folders
    for index in submission.todo:
        write_config(submission.runs[index], submission.origin)
    job_id = _queue(submission.root / "train.sbatch", script)
    for index in submission.todo:
        write_json(folders[index].job, {"id": f"{job_id}_{index}" if submission.is_sweep else job_id})
    return job_id


def queue_scoring(submission: Submission, script: str, after: str | None) -> str:
    dependency = f"--dependency={'aftercorr' if submission.is_sweep else 'afterok'}:{after}"
    options = [dependency, "--kill-on-invalid-dep=yes"] if after else []
    return _queue(submission.root / "score.sbatch", script, *options)


def _queue(path: Path, script: str, *options: str) -> str:
    RunFolder(path.parent).logs.mkdir(parents=True, exist_ok=True)
    write_guarded(path, script)
    return slurm.sbatch(path, *options)
