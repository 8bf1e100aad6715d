"""One start of a run: the checks before anything is written, its record, and how it ended."""

import os
import platform
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import distgan
from distgan.config.loading import Origin, with_values
from distgan.config.plugin_code import code_digests
from distgan.config.settings import Settings
from distgan.core.credentials import without_credentials
from distgan.core.errors import UserError, first_line, forbid_requeue, notify
from distgan.core.pretrained import alignment_checksum
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.stream import Stream
from distgan.objectives.schedules import describe_burn_in
from distgan.runs import resuming
from distgan.runs.claim import Claim
from distgan.runs.folder import amend_last_record, append_record
from distgan.runs.history import note_failure, rewind
from distgan.runtime.launch_flags import with_launch_flags
from distgan.runtime.ranks import Runtime
from distgan.runtime.trackers import check_trackers_installed
from distgan.training.fine_tuning import source_fingerprint
from distgan.training.inputs import needs_pixels
from distgan.training.outputs.telemetry import Telemetry
from distgan.training.pace import UNTIL_TIMED
from distgan.training.planning.review import review_settings
from distgan.training.resume import describe_data, find_start, with_first_normalisation
from distgan.training.supervision.health import Diverged
from distgan.training.supervision.preemption import Interrupted
from distgan.training.teachers import aligns, teachers_of


class Attempt:
    """Making one only reads. Inside `running` the main rank holds the claim, and has `telemetry`."""

    claim: Claim
    telemetry: Telemetry

    def __init__(self, settings: Settings, origin: Origin, runtime: Runtime) -> None:
        self.runtime, self._origin = runtime, origin
        self.asked = runtime.on_main(lambda: self._wait_for_folder(settings))
        self.settings = with_launch_flags(self.asked)  # like the number of ranks, these hold for one start
        self.asked = with_values(self.asked, {"optim.clip": self.settings.optim.clip})  # but this is mathematics
        self.folder, self._code = resuming.run_folder_of(self.settings), code_digests(self.settings)
        self.dataset = runtime.together(lambda: open_dataset(self.settings.data))
        self.start = runtime.on_main(lambda: find_start(self.settings, self.folder, self.dataset))
        latents = runtime.on_main(lambda: with_first_normalisation(self.dataset, self.settings, self.folder))
        self.dataset = replace(self.dataset, spec=self.dataset.spec.model_copy(update={"latents": latents}))
        runtime.on_main(self._review)
        self.step = self.start.position.step
        self.untimed = origin.goes_by_time(self.settings) and not self.step
        """The number of steps is still to be found from the minutes."""
        if self.untimed:
            self.settings = with_values(self.settings, UNTIL_TIMED)
        self.state = "finished" if self.start.finished else "running"
        self.reason: str | None = None
        self.record: dict[str, Any] = {}

    @contextmanager
    def running(self, choices: dict[str, Any]) -> Iterator[None]:
        with ExitStack() as held:
            self.runtime.on_main(lambda: self._begin(choices, held))
            try:
                yield
            except Interrupted as stop:
                self.state, self.reason = "preempted", str(stop)
                self.step = max(self.folder.checkpoint_folders(), default=0)
            except Diverged as error:
                self.state, self.reason = "diverged", str(error)
                raise Diverged(self._explain_divergence()) from None
            except OSError as error:
                self._note_failure(error)
                raise UserError(
                    f"Training stopped at step {self.step}: {error}. The checkpoints in {self.folder.root} are intact. "
                    "Mend that (is the disk or the quota full?), and the same command goes on."
                ) from None
            except Exception as error:
                self._note_failure(error)
                raise

    def open_stream(self) -> Stream:
        settings = self.settings
        stream = Stream(
            self.dataset,
            settings.data,
            self.runtime,
            seed=settings.run.seed,
            batch_size=settings.train.batch_size,
            batches_per_item=settings.train.real_batches,
            start=self.start.position.samples,
            pixels=needs_pixels(settings),
        )
        if self.runtime.is_main:
            self.telemetry.data_advice = stream.advice()
        return stream

    def count_step(self) -> None:
        self.step += 1
        if self.runtime.is_main:
            self.telemetry.bar.update()

    def settle(self, values: dict[str, Any]) -> None:
        """Go on with what timing has found, as if it had been given."""
        self.settings, self.asked = with_values(self.settings, values), with_values(self.asked, values)
        self.untimed = False
        self.runtime.on_main(self._record_steps)

    def end(self, reason: str | None) -> None:
        """Early, if there is a reason. The status is written at once, since a kill may follow."""
        self.state, self.reason = "preempted" if reason else "finished", reason
        self.runtime.on_main(lambda: self.telemetry.end(self.state, self.step, reason))

    def conclude(self) -> str:
        if self.runtime.is_main and self.state == "finished":
            forbid_requeue("finished")
            notify(f"The run in {self.folder.root} has finished, at step {self.step}.")
        elif self.runtime.is_main:
            saved = self.step and not self.untimed
            how = f"Saved at step {self.step} and stopped" if saved else "Stopped before the first checkpoint"
            notify(f"{how}, after {self.reason}. The same command goes on.")
        return self.state

    def _wait_for_folder(self, settings: Settings) -> Settings:
        self.claim = Claim(resuming.run_folder_of(settings))
        settings = resuming.settings_for_folder(settings, self._origin)
        check_trackers_installed(settings.log.trackers)
        self.claim.wait_until_free()
        return settings

    def _review(self) -> None:
        earlier = self._earlier = resuming.earlier_start(self.folder)
        review_settings(self.settings, self.dataset.spec, self._origin, earlier, self.dataset.shards)
        changes = resuming.differences(earlier.get("settings", {}), resuming.recorded_settings(self.asked))
        if self.start.finished and (ignored := sorted(changes.keys() - {"run.dir"})):
            notify(f"warning: no step is left, so the run ignores {', '.join(ignored)}. Raise train.steps too.")

    def _begin(self, choices: dict[str, Any], held: ExitStack) -> None:
        held.enter_context(self.claim.hold())
        if refuge := rewind(self.folder, self.step, keep_later=self.start.turns_back):
            notify(f"What the run had beyond step {self.step} is now in {refuge}.")
        resuming.write_config(self.asked, self._origin, settled=not self.untimed)
        self.record = self._describe(choices)
        append_record(self.folder.attempts, self.record)
        steps = None if self.untimed else self.settings.train.steps
        self.telemetry = Telemetry(self.asked, self.folder, self.step, steps)
        held.callback(self._close)

    def _record_steps(self) -> None:
        train = self.settings.train
        self.claim.check()
        resuming.write_config(self.asked, self._origin)
        self.record["settings"] = self._recorded_settings()
        amend_last_record(self.folder.attempts, self.record)
        self.telemetry.expect(train.steps)
        notify(f"train.minutes={train.minutes:g} makes train.steps={train.steps} here.")
        if self.settings.burn_in.images:
            notify(describe_burn_in(self.settings))

    def _recorded_settings(self) -> dict[str, Any]:
        recorded = resuming.recorded_settings(self.asked)
        return {key: value for key, value in recorded.items() if not (self.untimed and key in UNTIL_TIMED)}

    def _close(self) -> None:
        if self.state == "running":  # a failure; the run can go on from its last checkpoint
            self.state = "preempted"
        with suppress(UserError, OSError):  # the folder may be another job's by now, or full
            self.claim.check()
            self.telemetry.end(self.state, self.step, self.reason)
        self.telemetry.close()

    def _note_failure(self, error: Exception) -> None:
        explains_itself = isinstance(error, UserError | OSError)
        cause = str(error) if explains_itself else f"{type(error).__name__}: {first_line(error)[:1000]}"
        self.reason = cause = without_credentials(cause)
        with suppress(UserError):
            if self.runtime.is_main:
                self.claim.check()
            note_failure(self.folder, self.runtime.rank, cause)

    def _explain_divergence(self) -> str:
        steps = list(self.folder.checkpoint_folders())
        where = f"The last good checkpoint, of step {steps[-1]}, is intact" if steps else "There is no checkpoint yet"
        earlier = f" `distgan rollback {self.folder.root} STEP` goes back to one of {steps}." if len(steps) > 1 else ""
        return (
            f"The run diverged by step {self.step}: {self.reason}. {where}. Give the command again with other "
            f"settings, such as a lower optim.g_lr and optim.d_lr.{earlier}"
        )

    def _describe(self, choices: dict[str, Any]) -> dict[str, Any]:
        packages = {name: metadata.version(name) for name in ("distgan", "accelerate")}
        return {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "step": self.step,
            "job_id": os.environ.get("SLURM_JOB_ID"),
            "host": socket.gethostname(),
            "device": self.runtime.device.type,
            "world_size": self.runtime.world_size,
            "versions": packages | {"torch": torch.__version__, "python": platform.python_version()},
            "commit": _commit(),
            "data_fingerprint": self.dataset.fingerprint,
            "data": describe_data(self.dataset),
            "latents": self.dataset.spec.model_dump(mode="json").get("latents"),
            "choices": choices,
            "code": self._code,
            "teacher": alignment_checksum(self.settings.loss.alignment_network) if aligns(self.settings) else None,
            "teachers": teachers_of(self.settings, self._earlier if self.step else {}),
            "source": source_fingerprint(self.settings) if not self.step else None,
            "settings": self._recorded_settings(),
        }


def _commit() -> str | None:
    """Of distgan itself, where it runs from a checkout."""
    checkout = Path(distgan.__file__).parents[1]
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    done = subprocess.run(["git", "-C", checkout, "rev-parse", "HEAD"], capture_output=True, text=True)
    return done.stdout.strip() or None
