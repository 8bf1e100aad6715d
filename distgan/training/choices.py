"""The choices that change a run's speed and memory, but not its mathematics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distgan.config.batches import BatchPlan
from distgan.config.settings import Settings
from distgan.errors import notify
from distgan.models.discriminator import Discriminator
from distgan.models.generator import Generator
from distgan.models.stages import set_recompute
from distgan.runtime.compiler import compiler_problem
from distgan.runtime.precision import choose_precision
from distgan.runtime.ranks import Runtime
from distgan.runtime.tuning import usable_memory
from distgan.training.footprint import Footprint, measure_footprint

GRAPH_SHARE = 0.3  # a graph holds its memory for good, and steps that need more are not bound by launches anyway

# Rough eager speeds. They only tell runs of minutes from runs of hours.
ACTIVATION_BYTES_PER_SECOND = {"cpu": 2.5e8, "cuda": 1e11}
SECONDS_PER_UPDATE = 0.012
WORTH_COMPILING_SECONDS = {"cpu": 900, "cuda": 240}


def choose(
    generator: Generator,
    discriminator: Discriminator,
    probe: Tensor,
    settings: Settings,
    plan: BatchPlan,
    runtime: Runtime,
    recorded: Mapping[str, Any],
) -> dict[str, Any]:
    """What the user set wins, then what an earlier start recorded if it still applies, then what suits the device."""
    run, train, device = settings.run, settings.train, runtime.device
    recorded = recorded if recorded.get("device") == device.type else {}
    precision = choose_precision(
        recorded.get("precision", "auto") if run.precision == "auto" else run.precision, device
    )
    micros, recomputes = plan.micro_choices(), [False, True]
    if recorded.get("world_size") == runtime.world_size and recorded["micro_batch"] in micros:
        micros, recomputes = [recorded["micro_batch"]], [recorded["recompute"]]
    micros = [plan.micro] if train.micro_batch else micros
    recomputes = recomputes if train.recompute is None else [train.recompute]

    memory = min(runtime.gather(usable_memory(device)))
    for recompute in recomputes:
        set_recompute(generator, recompute)
        set_recompute(discriminator, recompute)
        footprint = measure_footprint(generator, discriminator, probe, settings, precision)
        micro = next((micro for micro in micros if footprint.fits(micro, memory)), micros[-1])
        if footprint.peak(micro) <= memory:
            break
    else:
        _say(
            runtime,
            f"A pass of {micro} samples may need {footprint.peak(micro) / 1e9:.0f} GB of the {memory / 1e9:.0f} GB "
            "here. If memory runs out, use more processes, or lower train.micro_batch or train.bn_group.",
        )

    execution = recorded.get("execution", "auto") if run.execution == "auto" else run.execution
    if execution == "auto":
        execution = best_execution(footprint, plan.local, micro, device, memory)
    return {
        "device": device.type,
        "world_size": runtime.world_size,
        "precision": precision,
        "execution": _available(execution, runtime),
        "micro_batch": micro,
        "recompute": recompute,
    }


def best_execution(footprint: Footprint, local: int, micro: int, device: torch.device, memory: int) -> str:
    if device.type not in WORTH_COMPILING_SECONDS:
        return "eager"
    train, g, d = footprint.settings.train, footprint.g.saved, footprint.d.saved
    traffic = local * (train.d_steps * (2 * d + g / 3) + train.g_batch_multiple * (g + d))
    seconds = max(traffic / ACTIVATION_BYTES_PER_SECOND[device.type], (train.d_steps + 1) * SECONDS_PER_UPDATE)
    if seconds * train.steps < WORTH_COMPILING_SECONDS[device.type]:
        return "eager"
    return "graph" if device.type == "cuda" and footprint.peak(micro) < GRAPH_SHARE * memory else "compiled"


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
