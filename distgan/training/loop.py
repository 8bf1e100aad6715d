"""The training loop."""

import time
from collections.abc import Sequence

from torch import Tensor

from distgan.config.batches import plan_batches
from distgan.config.loading import Origin, with_values
from distgan.config.plugin_code import plugin_names
from distgan.config.python_objects import provided
from distgan.config.settings import Settings
from distgan.core.errors import UserError, no_requeue_on, notify
from distgan.objectives.sketch import Sketch
from distgan.training.attempt import Attempt
from distgan.training.first_look import fit_sketch
from distgan.training.outputs.checkpoint import Position, part_of, read_tensors
from distgan.training.outputs.decoded_grids import DecodedGrids
from distgan.training.outputs.schedule import due_after
from distgan.training.outputs.scores import MakeEvaluator
from distgan.training.outputs.telemetry import Meter
from distgan.training.outputs.writer import Callback, Outputs
from distgan.training.pace import Pace
from distgan.training.supervision.health import Diverged, check_metrics
from distgan.training.supervision.preemption import SharedFlags, StopRequests, agreed_stop, compiler_may_be_killed
from distgan.training.supervision.watchdog import Watchdog, supervised
from distgan.training.trainer import Trainer


def train(
    settings: Settings, origin: Origin, make_evaluator: MakeEvaluator, callbacks: Sequence[Callback], began: float
) -> str:
    """Start or resume the run in `run.dir`. Returns "finished" or "preempted", or raises `Diverged`.

    `train.minutes` counts from `began`, by `time.monotonic`.
    """
    started = time.monotonic()
    with supervised(settings.run.hang_minutes) as (runtime, watchdog):
        with no_requeue_on(UserError, "refused"):  # nothing is written before all of this has passed
            plan_batches(settings.train, runtime.world_size)
            watchdog.enter("opening the data and the run folder", 0, unhurried=True)
            attempt = Attempt(settings, origin, runtime)
            settings = attempt.settings
            if attempt.start.finished:
                if provided.keys() & plugin_names(settings).values():  # the caller's modules get their trained weights
                    watchdog.enter("restoring the networks", 0, unhurried=True)
                    _restore_trainer(attempt, with_values(settings, {"run.execution": "eager"}))
                return attempt.conclude()
            if callbacks and runtime.is_main and runtime.world_size > 1:
                notify("Callbacks run on the main process alone, so they must change nothing that training reads.")
            watchdog.enter("loading the VAE", 0, unhurried=True)
            latents = attempt.dataset.spec.latents
            grids = runtime.together(
                lambda: DecodedGrids(latents, runtime.device) if latents and runtime.is_main else None
            )
            watchdog.enter("preparing to score", 0, unhurried=True)
            evaluator = make_evaluator(settings, runtime) if settings.eval.every else None
            watchdog.enter("building and restoring the networks", 0, unhurried=True)
            trainer = _restore_trainer(attempt, settings, steered=bool(callbacks))

        with no_requeue_on(Diverged, "diverged"), StopRequests() as requests, attempt.running(trainer.choices):
            watchdog.folder = attempt.folder
            watchdog.enter("opening the stream", trainer.step, unhurried=True)
            with Outputs(attempt, trainer, evaluator, watchdog, requests, callbacks, grids) as outputs:
                meter = Meter(attempt.start.position.seconds, started, settings.train)
                pace = Pace(attempt.asked, began, meter, runtime)
                finished = _take_steps(attempt, trainer, outputs, requests, watchdog, meter, pace)
                outputs.settle()
                attempt.end(None if finished else agreed_stop(requests, runtime))
                outputs.snapshot()  # so that a stopped run can be sampled as it is
    return attempt.conclude()


def _take_steps(
    attempt: Attempt,
    trainer: Trainer,
    outputs: Outputs,
    requests: StopRequests,
    watchdog: Watchdog,
    meter: Meter,
    pace: Pace,
) -> bool:
    """Until the last step or a request to stop. Returns whether nothing is left to do."""
    settings, runtime, resumed = attempt.settings, attempt.runtime, attempt.start.position
    flags, compiles = SharedFlags(runtime), trainer.choices["execution"] != "eager"
    with attempt.open_stream() as stream:
        with meter.paused():
            outputs.catch_up(resumed)
        meter.mark(stream)
        stop = False
        while trainer.step < settings.train.steps and not stop:
            watchdog.enter("waiting for data", trainer.step + 1, unhurried=trainer.step == resumed.step)
            images, conditions, *pixels = next(stream)
            watchdog.enter("training", trainer.step + 1, unhurried=trainer.warming_up)
            compiling = compiles and trainer.warming_up
            with compiler_may_be_killed(requests, compiling):
                trainer.advance(images, conditions, *pixels)
            attempt.count_step()
            if attempt.untimed:
                pace.count_step(warming_up=compiling or trainer.step == 1)

            wants_save = pace.has_timed_enough if attempt.untimed else outputs.asks_for_checkpoint()
            stop, save = flags.any_rank(requests.pending(), wants_save)
            due = due_after(trainer.step, settings)
            if attempt.untimed and (stop or save or due.checkpoint) and pace.can_tell(urgent=stop):
                _settle_steps(pace, attempt, trainer, outputs, meter, may_wait=not stop)
                settings = attempt.settings
                due = due_after(trainer.step, settings)
            if not (stop or save or any(due)):
                continue
            metrics = trainer.take_metrics(reset=due.fresh_means)
            check_metrics(metrics, settings.train.max_loss)
            outputs.observe(images, conditions)
            line = {"step": trainer.step} | metrics | meter.read(stream, runtime) if due.line else None
            if (stop or save or due.checkpoint) and not attempt.untimed:  # a checkpoint needs a known length
                outputs.checkpoint(Position(trainer.step, stream.position, meter.seconds, line))
            if stop and due.score:
                return False  # there may be no time for it; the next attempt catches up
            with meter.paused():
                outputs.publish(due, line)
            stop = stop or (due.score and bool(agreed_stop(requests, runtime)))
    return trainer.step == settings.train.steps


def _settle_steps(
    pace: Pace, attempt: Attempt, trainer: Trainer, outputs: Outputs, meter: Meter, may_wait: bool
) -> None:
    step_seconds = pace.seconds_of_a_step()
    with meter.paused():
        costs = outputs.costs(step_seconds, may_wait)
    attempt.settle(attempt.runtime.on_main(lambda: pace.settle(trainer.step, costs)))
    trainer.settings = attempt.settings
    outputs.tell_disk_need()


def _restore_trainer(attempt: Attempt, settings: Settings, steered: bool = False) -> Trainer:
    dataset, start = attempt.dataset, attempt.start
    prior = dataset.condition_prior(settings.data.balanced)
    trainer = Trainer(settings, dataset.spec, prior, attempt.runtime, start.choices, steered)
    stored: dict[str, Tensor] = {}
    if checkpoint := start.checkpoint:
        stored = attempt.runtime.together(lambda: read_tensors(checkpoint))
        trainer.load_state(stored, start.position.step)
        if attempt.runtime.is_main and not start.finished:
            notify(f"Resuming {attempt.folder.root} at step {trainer.step}.")
    if isinstance(sketch := trainer.objective.terms.get("sketch"), Sketch) and not part_of(stored, "terms.sketch"):
        fit_sketch(sketch, dataset, attempt.runtime)
    return trainer
