"""`distgan submit`: all checks first, then the files, then the queue."""

import os
from collections.abc import Sequence
from pathlib import Path

from distgan.config.batches import plan_batches
from distgan.config.loading import load_settings
from distgan.config.plugin_code import plugin_names
from distgan.core.credentials import write_guarded
from distgan.core.errors import UserError, notify
from distgan.core.files import write_json
from distgan.data.shards.manifest import check_data_present
from distgan.effects import idle_in_all, object_to
from distgan.launch import slurm, sweeps
from distgan.launch.scripts import Job, Submission
from distgan.runs.claim import Claim
from distgan.runs.folder import RunFolder
from distgan.runs.ledger import Ledger
from distgan.runs.resuming import (
    RepeatsDivergence,
    earlier_start,
    find_origin,
    load_for_run,
    run_folder_of,
    settings_for_folder,
    with_absolute_paths,
    write_config,
)


def prepare(config: str, overrides: Sequence[str], sweep: Sequence[str], trains: bool) -> Submission:
    """Resolve the settings, and hold them against what the run folders hold. Writes nothing."""
    root = run_folder_of(load_for_run(config, overrides)).root.absolute()
    members = sweeps.expand(sweep)
    if sweep and RunFolder(root).attempts.exists():
        raise UserError(f"{root} holds a single run. A sweep needs a run.dir of its own, with a folder for each run.")
    origin = find_origin(config, [*overrides, *sweep])
    runs, todo = [], []
    for index, (name, values) in enumerate(members.items()):
        words = [*overrides, *values, f"run.dir={root / name}"]
        settings = load_for_run(config, words)
        try:
            settings = settings_for_folder(settings, origin)
        except RepeatsDivergence:
            if trains and not sweep:
                raise
            notify(f"{root / name} has diverged, and is not trained further.")
            if (stored := RunFolder(root / name).config).is_file():  # with what this command leaves unsaid
                settings = load_settings(stored, words)
        else:
            status = run_folder_of(settings).read_status()
            if (status.get("state"), status.get("step")) != ("finished", settings.train.steps):
                todo.append(index)
        runs.append(with_absolute_paths(settings))
    return Submission(Path(os.path.abspath(root)), runs, origin, bool(sweep), todo)


def check_effects(submission: Submission, scores: bool) -> None:
    idle = idle_in_all(submission.runs)
    useless = {key: need for key, need in idle.items() if not (scores and key.startswith("eval."))}
    # Runs differ in what is swept, and the others would repeat the first one's warnings.
    for index, (settings, folder) in enumerate(zip(submission.runs, submission.folders, strict=True)):
        own = {key: need for key, need in useless.items() if not index or key in submission.origin.typed}
        object_to(own, settings, submission.origin, earlier_start(folder).get("settings", {}))


def check_inputs(submission: Submission) -> None:
    for path in {str(settings.data.path) for settings in submission.runs}:
        check_data_present(path)
    for reference in {settings.eval.reference for settings in submission.runs}:
        if reference and not any(mark in reference for mark in ":*{") and not Path(reference).expanduser().exists():
            raise UserError(f"eval.reference={reference} does not exist. Check the path.")
    for key, name in {part for settings in submission.runs for part in plugin_names(settings).items()}:
        if (source := name.rpartition(":")[0]).endswith(".py") and not Path(source).is_file():
            raise UserError(f"{key}={name}: there is no {source}. Paths start at the folder that you submit from.")


def check_trainable(submission: Submission, job: Job) -> None:
    runs, folders = submission.runs, submission.folders
    for index in submission.todo:
        plan_batches(runs[index].train, job.world_size)
        Claim(folders[index]).refuse_if_held()
        source = runs[index].train.init_from
        if source and not folders[index].checkpoint_folders() and not Path(source).expanduser().exists():
            raise UserError(
                f"train.init_from={source} is no folder here, and a compute node may have no network. Check the "
                "path; fetch a Hub model with `hf download NAME --local-dir FOLDER`."
            )
    for root, (queued, state) in slurm.queued_jobs([folders[index] for index in submission.todo]).items():
        if state == slurm.UNKNOWN:
            raise UserError(
                f"SLURM does not say whether job {queued} for {root} has ended. Try again when `squeue` answers, or "
                f"delete {RunFolder(root).job} if you know that it has."
            )
        if state != "completing":
            raise UserError(f"Job {queued} is {state} for {root}. Let it run, or end it with `{queued.cancellation}`.")


def queue_training(submission: Submission, script: str) -> slurm.Queued:
    folders = submission.folders
    for index in submission.todo:
        write_config(submission.runs[index], submission.origin)
    queued = _queue(RunFolder(submission.root), "train", script)
    for index in submission.todo:
        own = queued._replace(id=f"{queued.id}_{index}") if submission.is_sweep else queued
        write_json(folders[index].job, own._asdict())
    return queued


def queue_scoring(submission: Submission, script: str, after: slurm.Queued | None) -> slurm.Queued:
    options = []
    if after:  # its id means something only on the cluster that took it
        dependency = f"--dependency={'aftercorr' if submission.is_sweep else 'afterok'}:{after.id}"
        options = [dependency, "--kill-on-invalid-dep=yes", *after.cluster_option]
    return _queue(RunFolder(submission.root), "score", script, *options)


def _queue(folder: RunFolder, job: str, script: str, *options: str) -> slurm.Queued:
    path = folder.batch_script(job)
    folder.logs.mkdir(parents=True, exist_ok=True)
    with Ledger(folder).writing(path) as partial:
        write_guarded(partial, script, private=True)  # a line of set-up may export a token
    return slurm.sbatch(path, *options)
