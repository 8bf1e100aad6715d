"""The choices that change a run's speed and memory, but not its mathematics."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from distgan.config.batches import BatchPlan
from distgan.config.training import TrainSettings
from distgan.core.errors import UserError, notify
from distgan.models.plain import plain_modules
from distgan.models.stages import set_recompute
from distgan.objectives.objective import Objective
from distgan.runtime.compiler import compiler_problem
from distgan.runtime.precision import choose_precision
from distgan.runtime.ranks import Runtime
from distgan.runtime.tuning import usable_memory
from distgan.training.planning.footprint import measure_footprint
from distgan.training.planning.trials import mixing_part

# A graph holds its memory for good, beside that of snapshots, scores and the steps with a penalty.
GRAPH_SHARE = 0.5
AUTO_GRAPH_SHARE = 0.3  # steps that need more are not bound by launches anyway

# Rough eager speeds. They only tell runs of minutes from runs of hours.
BYTES_PER_SECOND = {"cpu": 1e9, "cuda": 4e11}
SECONDS_PER_UPDATE = 0.012
WORTH_COMPILING_SECONDS = {"cpu": 900, "cuda": 240}


def choose(
    objective: Objective, plan: BatchPlan, runtime: Runtime, recorded: Mapping[str, Any], graphs: bool = True
) -> dict[str, Any]:
    """What the user set wins, then what an earlier start recorded if it still fits, then what suits the device."""
    run, train, device = objective.settings.run, objective.settings.train, runtime.device
    recorded = recorded if recorded.get("device") == device.type else {}
    precision = choose_precision(run.precision, device)
    if run.precision == "auto" and not (precision == "fp16" and recorded.get("precision") == "bf16"):  # an older GPU
        precision = recorded.get("precision", precision)
    micros, recomputes = plan.micro_choices(), [False, True]
    if recorded.get("world_size") == runtime.world_size and recorded["micro_batch"] in micros:
        micros, recomputes = micros[micros.index(recorded["micro_batch"]) :], recomputes[recorded["recompute"] :]
    plans = [plan] if train.micro_batch else [replace(plan, micro=micro) for micro in micros]
    plans = _whole_where_samples_mix(objective, plans, runtime)
    recomputes = recomputes if train.recompute is None else [train.recompute]

    memory, execution = min(runtime.gather(usable_memory(device))), None
    for recompute in recomputes:
        set_recompute(objective.generator, recompute)
        set_recompute(objective.discriminator, recompute)
        try:
            footprint = measure_footprint(objective, plan, runtime.with_precision(precision))
        except torch.OutOfMemoryError:
            if recompute == recomputes[-1]:
                raise
            continue
        if execution is None:
            asked = recorded.get("execution", "auto") if run.execution == "auto" else run.execution
            worth = best_execution(train, plan.local * footprint.traffic, device)
            execution = _available(worth if asked == "auto" else asked, runtime)
        room = memory * (GRAPH_SHARE if run.execution == execution == "graph" else 1)
        fitting = (each for each in plans if footprint.indexes(each) and footprint.peak(each, execution) <= room)
        chosen = next(fitting, plans[-1])
        peak = footprint.peak(chosen, execution)
        if peak <= memory:
            break
    else:
        _say(
            runtime,
            f"A pass of {chosen.micro} samples may need {peak / 1e9:.0f} GB of the {memory / 1e9:.0f} GB "
            "here. If memory runs out, use more processes, or lower train.micro_batch or train.bn_group.",
        )
    if run.execution == "auto" and execution == "graph" and (peak > AUTO_GRAPH_SHARE * memory or not graphs):
        execution = "compiled"
    return {
        "device": device.type,
        "world_size": runtime.world_size,
        "precision": precision,
        "execution": execution,
        "micro_batch": chosen.micro,
        "recompute": recompute,
        "estimated_gb": round(peak / 1e9, 3),
    }


def best_execution(train: TrainSettings, traffic: int, device: torch.device) -> str:
    """For a step that writes `traffic` bytes on each rank."""
    if device.type not in WORTH_COMPILING_SECONDS:
        return "eager"
    seconds = max(traffic / BYTES_PER_SECOND[device.type], (train.d_steps + 1) * SECONDS_PER_UPDATE)
    if (60 * train.minutes if train.minutes else seconds * train.steps) < WORTH_COMPILING_SECONDS[device.type]:
        return "eager"
    return "graph" if device.type == "cuda" else "compiled"


def _whole_where_samples_mix(objective: Objective, plans: list[BatchPlan], runtime: Runtime) -> list[BatchPlan]:
    """If a plug-in takes statistics over a pass, the size of that must be no matter of memory."""
    name, plan = mixing_part(objective, runtime.device), plans[0]
    if not name:
        return plans
    remedy = "Only distgan.models.normalisation, in a generator that passes it `group`, keeps to train.bn_group."
    if plain_modules(objective.generator, objective.discriminator):  # as in a loop of the user's own
        if plan.passes > 1 or plan.world_size > 1:
            _say(
                runtime,
                f"As in torch, {name} takes its statistics over one pass on one process: "
                f"{plan.micro} of the batch's {objective.settings.train.batch_size} samples.",
            )
    elif objective.settings.train.micro_batch and plan.passes > 1:
        raise UserError(
            f"With {name}, train.micro_batch={plan.micro} would change the mathematics. Leave it out. {remedy}"
        )
    elif plan.bn_group != plan.local or plan.world_size > 1:
        _say(runtime, f"warning: {name} takes its statistics over all that one process holds. {remedy}")
    return [plan]  # the whole share, or the passes that the run has recorded


def _available(execution: str, runtime: Runtime) -> str:
    if execution == "graph" and runtime.device.type != "cuda":
        _say(runtime, "Graph capture needs CUDA, so the step is only compiled.")
        execution = "compiled"
    if execution != "eager" and (problem := next(filter(None, runtime.gather(compiler_problem(runtime.device))), None)):
        _say(runtime, f"The compiler does not work here, so the step runs without it, and slower: {problem}")
        return "eager"
    return execution


def _say(runtime: Runtime, message: str) -> None:
    if runtime.is_main:
        notify(message)
