"""The training loop."""

import time
from contextlib import ExitStack

from distgan.config.batches import plan_batches
from distgan.config.resuming import Origin
from distgan.config.settings import Settings
from distgan.errors import UserError, notify
from distgan.runtime.ranks import start_runtime
from distgan.training.attempt import Attempt, verdict_on
from distgan.training.checkpoint import Position, read_tensors
from distgan.training.health import Diverged, check_metrics
from distgan.training.outputs import Outputs
from distgan.training.preemption import Ballot, StopRequests
from distgan.training.schedule import due_after
from distgan.training.scores import Evaluator, MakeEvaluator
from distgan.training.telemetry import Meter
from distgan.training.trainer import Trainer
from distgan.training.watchdog import Watchdog


def train(settings: Settings, make_evaluator: MakeEvaluator | None = None, origin: Origin | None = None) -> str:
    """Start or resume the run in `run.dir`. Returns "finished" or "preempted", or raises `Diverged`."""
    started = time.monotonic()
    runtime = start_runtime()
    with verdict_on(UserError, "refused"):
        plan_batches(settings.train, runtime.world_size)
        attempt = Attempt(settings, origin, runtime)
        if attempt.start.finished:
            return attempt.conclude()
        settings = attempt.settings
        evaluator = make_evaluator(settings, runtime) if make_evaluator and settings.eval.every else None
        trainer = _restore_trainer(attempt)
    with verdict_on(Diverged, "diverged"), attempt.running(trainer.choices):
        _run(attempt, trainer, evaluator, Meter(attempt.start.position.seconds, started))
    return attempt.conclude()


def _restore_trainer(attempt: Attempt) -> Trainer:
    settings, dataset, start = attempt.settings, attempt.dataset, attempt.start
    prior = dataset.condition_prior(settings.data.balanced)
    trainer = Trainer(settings, dataset.spec, prior, attempt.runtime, recorded=start.choices)
    if checkpoint := start.checkpoint:
        tensors = {}
        attempt.runtime.on_each(lambda: tensors.update(read_tensors(checkpoint)))
        trainer.load_state(tensors, start.position.step)
        if attempt.runtime.is_main:
            notify(f"Resuming {attempt.folder.root} at step {trainer.step}.")
    return trainer


def _run(attempt: Attempt, trainer: Trainer, evaluator: Evaluator | None, meter: Meter) -> None:
    settings, runtime, resumed = attempt.settings, attempt.runtime, attempt.start.position
    ballot = Ballot(runtime)

    def publish(line: dict[str, float] | None) -> None:
        due = due_after(trainer.step, settings)
        with meter.paused():
            if due.snapshot:
                watchdog.enter("taking a snapshot", trainer.step, unhurried=True)
                outputs.snapshot()
            if line:
                watchdog.enter("scoring" if due.score else "logging", trainer.step, unhurried=due.score)
                outputs.log(line, due.score)

    with ExitStack() as stack:
        requests = stack.enter_context(StopRequests())
        watchdog = stack.enter_context(Watchdog(attempt.folder, runtime, settings.run.hang_minutes))
        outputs = stack.enter_context(Outputs(attempt, trainer, evaluator))
        stream = stack.enter_context(attempt.open_stream())
        if resumed.step:  # the last attempt may have ended between this step's checkpoint and its score
            publish(None if outputs.is_logged(resumed.step) else resumed.line)
        meter.mark(stream)
        stop = False
        while trainer.step < settings.train.steps and not stop:
            first = trainer.step == resumed.step
            watchdog.enter("waiting for data", trainer.step + 1, unhurried=first)
            images, conditions = next(stream)
            watchdog.enter("training", trainer.step + 1, unhurried=first or trainer.warming_up)
            trainer.advance(images, conditions)
            attempt.count_step()

            stop, save = ballot.vote(requests.pending(), outputs.asks_for_checkpoint())
            due = due_after(trainer.step, settings)
            if not (stop or save or any(due)):
                continue
            metrics = trainer.take_metrics(reset=due.fresh_means)
            check_metrics(metrics, settings.train.max_loss)
            outputs.observe(images, conditions)
            line = None
            if due.line:
                line = {"step": trainer.step} | metrics | meter.read(stream, runtime)
            if stop or save or due.checkpoint:
                watchdog.enter("saving", trainer.step, unhurried=True)
                outputs.checkpoint(Position(trainer.step, stream.position, meter.seconds, line))
            if stop and due.score:
                break
            publish(line)
        else:
            stop = trainer.step < settings.train.steps

        watchdog.enter("saving", trainer.step, unhurried=True)
        outputs.settle()
        if stop:
            attempt.stop(next(filter(None, runtime.gather(requests.reason))))
            outputs.snapshot()
        else:
            attempt.state = "finished"
