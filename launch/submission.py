"""`distgan submit`: all checks first, then the files, then the queue."""

import os
from collections.abc import Sequence
from pathlib import Path

from distgan.config.batches import plan_batches
from distgan.config.loading import AUTO, load_settings
from distgan.config.plugin_code import plugin_names
from distgan.config.python_objects import PYTHON
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.core.files import write_json
from distgan.data.shards.manifest import check_data_present, latents_to_train_on
from distgan.effects import idle_in_all, object_to, refuse_in_latents
from distgan.launch import slurm, sweeps
from distgan.runs import resuming
from distgan.runs.claim import Claim
from distgan.runs.folder import RunFolder
from distgan.runs.ledger import Ledger
from distgan.vae.files import vae_of


class Submission:
    """One run, or the runs of a sweep, held against what their folders hold. Only the `queue_` methods write."""

    def __init__(self, config: str, overrides: Sequence[str], sweep: Sequence[str], trains: bool) -> None:
        self.root = Path(os.path.abspath(resuming.run_folder_of(resuming.load_for_run(config, overrides)).root))
        self.is_sweep, members = bool(sweep), sweeps.expand(sweep)
        if sweep and RunFolder(self.root).attempts.exists():
            raise UserError(
                f"{self.root} holds a single run. A sweep needs a run.dir of its own, with a folder for each run."
            )
        self.origin = resuming.find_origin(config, [*overrides, *sweep])
        self.folders = [RunFolder(self.root / name) for name in members]
        self.runs: list[Settings] = []
        self.todo: list[int] = []  # the indices of those that have steps left
        for folder, values in zip(self.folders, members.values(), strict=True):
            words = [*overrides, *values, f"run.dir={folder.root}"]
            settings, status = resuming.load_for_run(config, words), folder.read_status()
            try:
                settings = resuming.settings_for_folder(settings, self.origin)
                if (status.get("state"), status.get("step")) != ("finished", settings.train.steps):
                    self.todo.append(len(self.runs))
            except resuming.RepeatsDivergence:
                if trains and not sweep:
                    raise
                notify(f"{folder.root} has diverged, and is not trained further.")
                if folder.config.is_file():  # with what this command leaves unsaid
                    settings = load_settings(folder.config, words)
            self.runs.append(resuming.with_absolute_paths(settings))

    def check_trainable(self, world_size: int) -> None:
        for index in self.todo:
            train, folder = self.runs[index].train, self.folders[index]
            plan_batches(train, world_size)
            Claim(folder).refuse_if_held()
            if train.init_from and not folder.checkpoint_folders() and not Path(train.init_from).expanduser().exists():
                raise UserError(
                    f"train.init_from={train.init_from} is no folder here, and a compute node may have no network. "
                    "Check the path; fetch a Hub model with `hf download NAME --local-dir FOLDER`."
                )
        slurm.refuse_if_queued([self.folders[index] for index in self.todo])

    def check_settings(self, scores: bool) -> None:
        """That what they name is there, and that each has an effect."""
        for path in {settings.data.path for settings in self.runs}:
            manifest, needed = check_data_present(path), None
            for settings in (each for each in self.runs if each.data.path == path):
                if manifest and (latents := latents_to_train_on(manifest.spec, settings.data)):
                    refuse_in_latents(settings, latents)
                    needed = latents
            if needed:
                vae_of(needed)  # a compute node may have no network
        for reference in {settings.eval.reference for settings in self.runs}:
            if reference and not any(mark in reference for mark in ":*{") and not Path(reference).expanduser().exists():
                raise UserError(f"eval.reference={reference} does not exist. Check the path.")
        for key, name in {part for settings in self.runs for part in plugin_names(settings).items()}:
            if name.startswith(PYTHON):
                raise UserError(
                    f"{key} was passed to distgan.train as an object, which a job cannot load. Name it in YAML."
                )
            if (source := name.rpartition(":")[0]).endswith(".py") and not Path(source).is_file():
                raise UserError(f"{key}={name}: there is no {source}. Paths start at the folder that you submit from.")
        idle = {key: need for key, need in idle_in_all(self.runs).items() if not (scores and key.startswith("eval."))}
        for settings, folder in zip(self.runs, self.folders, strict=True):
            object_to(idle, settings, self.origin, resuming.earlier_start(folder).get("settings", {}))
            # Runs differ in what is swept, and the others would repeat the first one's warnings.
            idle = {key: need for key, need in idle.items() if key in self.origin.typed}

    def queue_training(self, script: str) -> slurm.Queued:
        for index in self.todo:
            settings, begun = self.runs[index], bool(self.folders[index].checkpoint_folders())
            is_open = self.origin.goes_by_time(settings) or self.origin.preset == AUTO
            resuming.write_config(settings, self.origin, settled=begun or not is_open)
        queued = self._queue("train", script)
        for index in self.todo:
            own = queued._replace(id=f"{queued.id}_{index}") if self.is_sweep else queued
            write_json(self.folders[index].job, own._asdict())
        return queued

    def queue_scoring(self, script: str, after: slurm.Queued | None) -> slurm.Queued:
        if not after:
            return self._queue("score", script)
        # The id means something only on the cluster that took the job.
        dependency = f"--dependency={'aftercorr' if self.is_sweep else 'afterok'}:{after.id}"
        return self._queue("score", script, dependency, "--kill-on-invalid-dep=yes", *after.cluster_option)

    def _queue(self, job: str, script: str, *options: str) -> slurm.Queued:
        folder = RunFolder(self.root)
        folder.logs.mkdir(parents=True, exist_ok=True)
        path = folder.batch_script(job)
        Ledger(folder).write_text(path, script, private=True)  # a line of set-up may export a token
        return slurm.sbatch(path, *options)
