"""What a run leaves in its folder: checkpoints, snapshots, sample grids and lines of the log."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial

from torch import Tensor, nn

from distgan.conditions import kind_of
from distgan.config.settings import Settings
from distgan.core.errors import notify
from distgan.data.loading.prior import ConditionPrior
from distgan.models.generator import Generator
from distgan.runs.folder import newest_records
from distgan.runs.ledger import Ledger
from distgan.runs.retention import describe_disk_need, prune, size_of
from distgan.sampling.enlarging import save_comparison_grid
from distgan.sampling.generation import NotFinite
from distgan.sampling.grids import overview_shape, save_sample_grid
from distgan.snapshots.snapshot import save_snapshot
from distgan.training.attempt import Attempt
from distgan.training.averaging.profiles import kept_averages
from distgan.training.averaging.stored import averages_of, write_averages
from distgan.training.first_look import plain_stream
from distgan.training.outputs.checkpoint import Position, write_checkpoint, write_frozen
from distgan.training.outputs.decoded_grids import DecodedGrids
from distgan.training.outputs.saving import BackgroundSaver
from distgan.training.outputs.schedule import Due, due_after
from distgan.training.outputs.scores import Evaluator, Scoreboard
from distgan.training.pace import Costs
from distgan.training.supervision.health import CollapseAlarm, check_tensors
from distgan.training.supervision.preemption import StopRequests, abandoned_on_request
from distgan.training.supervision.watchdog import Watchdog
from distgan.training.trainer import Trainer

NAMED_CLASSES = 50

Callback = Callable[[int, dict[str, float]], object]


class Outputs:
    """The main rank writes. All ranks call the public methods together, and all get its errors."""

    def __init__(
        self,
        attempt: Attempt,
        trainer: Trainer,
        evaluator: Evaluator | None,
        watchdog: Watchdog,
        requests: StopRequests,
        callbacks: Sequence[Callback],
        decoded_grids: DecodedGrids | None,
    ) -> None:
        self._requests, self._callbacks, self._decoded_grids = requests, callbacks, decoded_grids
        self._attempt, self._trainer, self._evaluator, self._watchdog = attempt, trainer, evaluator, watchdog
        self._folder = attempt.folder
        self._seconds: dict[str, float] = {}
        self._scores: dict[int, dict[str, float]] = {}
        self._is_main, self._on_main = attempt.runtime.is_main, attempt.runtime.on_main
        self._on_main(self._prepare)
        if not attempt.untimed:
            self.tell_disk_need()

    def __enter__(self) -> "Outputs":
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_main:
            self._saver.close()  # a good checkpoint that is under way still lands

    def asks_for_checkpoint(self) -> bool:
        return self._is_main and self._saver.asks_for_save()

    def observe(self, images: Tensor, conditions: Tensor) -> None:
        if self._is_main:
            self._alarm.observe(images, conditions)

    def checkpoint(self, position: Position) -> None:
        self._begin("saving")
        self._trainer.synchronise()
        self._on_main(lambda: self._start_checkpoint(position))

    def snapshot(self) -> None:
        self._begin("taking a snapshot")
        began = time.monotonic()
        self._on_main(self._write_snapshot)
        # A call that finds the snapshot there takes no time.
        self._seconds["snapshot"] = max(time.monotonic() - began, self._seconds.get("snapshot", 0))

    def costs(self, step: float, may_try: bool) -> Costs:
        """What has not been timed yet is done now, if there is time for that."""
        if may_try and not self._seconds.keys() >= ({"score"} if self._evaluator else {"snapshot"}):
            self.snapshot()
            self._score()
        return Costs(step, **self._seconds)

    def tell_disk_need(self) -> None:
        self._on_main(lambda: notify(describe_disk_need(self._settings, self._folder, *self._sizes)))

    def publish(self, due: Due, line: dict[str, float] | None) -> None:
        if due.snapshot:
            self.snapshot()
        elif due.averages:
            self._begin("saving")
            self._on_main(self._write_averages)
        if line is None:
            return
        scores = self._score() if due.score else None
        if self._callbacks:
            self._begin("in a callback")
        self._on_main(lambda: self._write_line(line, scores))

    def catch_up(self, resumed: Position) -> None:
        """The last attempt may have ended between a step's checkpoint and its snapshot, score and line."""
        if resumed.step:
            _, newest = self._on_main(lambda: next(newest_records(self._folder.metrics), (0, {"step": 0})))
            line = resumed.line if newest["step"] < resumed.step else None
            self.publish(due_after(resumed.step, self._settings), line)

    def settle(self) -> None:
        """Wait until the last checkpoint is on disk."""
        self._begin("saving")
        self._on_main(self._settle)

    @property
    def _settings(self) -> Settings:
        return self._attempt.settings

    def _score(self) -> dict[str, float] | None:
        step, began = self._trainer.step, time.monotonic()
        if self._evaluator and step not in self._scores:
            self._begin("scoring")
            with abandoned_on_request(self._requests, self._attempt.runtime):
                if self._is_main:
                    notify(f"step {step}: scoring {self._settings.eval.count:,} samples")
                self._scores = {step: self._evaluator(self._folder.snapshot(step))}
            self._seconds["score"] = time.monotonic() - began
        return self._scores.get(step)

    def _begin(self, doing: str) -> None:
        self._watchdog.enter(doing, self._trainer.step, unhurried=True)

    def _prepare(self) -> None:
        trainer, state = self._trainer, self._trainer.state()
        self._saver = BackgroundSaver(state, self._settings.checkpoint.minutes)
        self._alarm = CollapseAlarm(trainer.spec, trainer.prior, self._attempt.runtime.device)
        self._ledger = Ledger(self._folder)
        self._frozen = write_frozen(self._folder, trainer.frozen(), self._ledger)
        self._scoreboard = Scoreboard(self._folder)
        snapshot_bytes = sum(size_of(network.state_dict()) for network in self._snapshot_networks(trainer.generator))
        images = trainer.spec.in_pixels()
        grid_bytes = math.prod(overview_shape(images.size)) * images.size**2 * images.channels
        self._stores_averages = any(kept_averages(self._settings).values())
        self._sizes = (
            size_of(state),
            snapshot_bytes,
            grid_bytes,
            size_of(averages_of(trainer)) if self._stores_averages else 0,
        )

    def _snapshot_networks(self, averaged: nn.Module) -> list[nn.Module]:
        trainable = [self._trainer.generator, self._trainer.discriminator]
        return [averaged, *trainable] if self._settings.snapshot.trainable else [averaged]

    def _start_checkpoint(self, position: Position) -> None:
        best = self._scoreboard.best_steps()
        self._saver.save(self._trainer.state(), partial(self._write_checkpoint, position, best))

    def _write_checkpoint(self, position: Position, best: set[int], tensors: dict[str, Tensor]) -> None:
        check_tensors(tensors)
        self._attempt.claim.check()
        for log in (self._folder.metrics, self._folder.attempts):  # a checkpoint vouches for the lines before it
            with log.open("a") as file:
                os.fsync(file.fileno())
        with self._ledger.writing(self._folder.checkpoint(position.step)) as folder:
            write_checkpoint(folder, tensors, position, self._attempt.record, self._frozen)
        prune(self._folder.checkpoint_folders(), self._settings.checkpoint, best | {position.step}, self._ledger)

    def _settle(self) -> None:
        self._saver.wait()
        self._attempt.claim.check()
        best = self._scoreboard.best_steps()
        prune(self._folder.checkpoint_folders(), self._settings.checkpoint, best, self._ledger)
        prune(self._folder.snapshot_folders(), self._settings.snapshot, best, self._ledger)

    def _write_averages(self) -> None:
        step = self._trainer.step
        if not self._stores_averages or not step or step in self._folder.average_files():
            return
        check_tensors(tensors := averages_of(self._trainer))
        self._attempt.claim.check()
        with self._ledger.writing(self._folder.average_file(step)) as path:
            write_averages(tensors, self._trainer, path)
        prune(self._folder.average_files(), self._settings.snapshot, self._scoreboard.best_steps(), self._ledger)

    def _write_snapshot(self) -> None:
        trainer, settings, step = self._trainer, self._settings, self._trainer.step
        self._write_averages()
        if step in self._folder.snapshot_folders():
            return
        generator = trainer.averaged_generator()
        for network in self._snapshot_networks(generator):
            check_tensors(network.state_dict())
        self._attempt.claim.check()
        if not self._decoded_grids or self._decoded_grids.affordable or step == settings.train.steps:
            self._write_grid(generator)
        more = (trainer.discriminator, settings.discriminator, trainer.generator) if settings.snapshot.trainable else ()
        with self._ledger.writing(self._folder.snapshot(step)) as folder:
            save = partial(save_snapshot, teachers=self._attempt.record["teachers"])
            save(folder, generator, settings.generator, trainer.spec, self._shared_prior, step, *more)
        prune(self._folder.snapshot_folders(), settings.snapshot, self._scoreboard.best_steps(), self._ledger)
        self._report_collapse(self._alarm.collapsed(generator))

    def _write_grid(self, generator: Generator) -> None:
        with suppress(NotFinite), self._ledger.writing(self._folder.grid(self._trainer.step)) as grid:
            if self._decoded_grids:
                self._decoded_grids.save(generator, self._shared_prior, grid)
            elif kind_of(generator.spec.condition).spatial:
                save_comparison_grid(generator, self._first_images, grid)
            else:
                save_sample_grid(generator, generator.spec, self._shared_prior, grid)

    @cached_property
    def _shared_prior(self) -> ConditionPrior:
        prior, kind = self._trainer.prior, kind_of(self._trainer.spec.condition)
        return prior if self._settings.snapshot.real_conditions else kind.publishable(prior)

    @cached_property
    def _first_images(self) -> Tensor:
        """The same in every attempt, so that the pictures of super-resolution can be compared."""
        with plain_stream(self._attempt.dataset, self._settings.data, seed=0, batch_size=8) as stream:
            return next(stream)[0][0]

    def _report_collapse(self, names: list[str]) -> None:
        self._attempt.telemetry.notes["collapsed"] = names
        if names:
            rest = f" and {len(names) - NAMED_CLASSES} more" if len(names) > NAMED_CLASSES else ""
            notify(
                f"warning: collapse at step {self._trainer.step}. Every seed gives nearly the same image for: "
                f"{', '.join(names[:NAMED_CLASSES])}{rest}. If that lasts, go back with `distgan rollback`."
            )

    def _write_line(self, line: dict[str, float], scores: dict[str, float] | None) -> None:
        self._attempt.claim.check()
        if scores:
            step = self._trainer.step
            line = line | self._scoreboard.enter(step, scores)
            listed = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
            notify(f"step {step}: {listed}; the best is step {line['best_step']}")
        self._attempt.telemetry.log(line)
        for callback in self._callbacks:
            callback(self._trainer.step, dict(line))
