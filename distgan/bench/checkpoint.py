"""How long a checkpoint holds training up."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from distgan.bench.scaling import assumed_spec
from distgan.bench.timing import Timing
from distgan.config.loading import with_values
from distgan.config.settings import Settings
from distgan.core.files import remove
from distgan.data.loading.prior import ConditionPrior
from distgan.runs.retention import size_of
from distgan.runtime.ranks import Runtime, start_runtime
from distgan.training.outputs.checkpoint import Position, write_checkpoint
from distgan.training.outputs.saving import BackgroundSaver
from distgan.training.supervision.health import check_tensors
from distgan.training.trainer import Trainer


def measure(settings: Settings, scratch: Path, large: bool) -> Iterator[Timing]:
    state = _state(settings)
    folder = scratch / "checkpoint"

    def write(tensors: dict[str, Tensor]) -> None:
        on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        check_tensors(on_host)
        write_checkpoint(folder, on_host, Position(), {})

    saver = BackgroundSaver(state)
    blocking, pauses, stalls = [], [], []
    for _ in range(7 if large else 3):
        start = time.perf_counter()
        write(state)
        blocking.append(time.perf_counter() - start)
        remove(folder)

        start = time.perf_counter()
        saver.save(state, write)
        pauses.append(time.perf_counter() - start)
        stalls.append(_longest_stall(saver))
        saver.wait()
        remove(folder)
    saver.close()

    gigabytes, pause, whole = size_of(state) / 1e9, statistics.median(pauses), statistics.median(blocking)
    details: dict[str, float | str] = {
        "blocking save (s)": whole,
        "share of blocking": pause / whole,
        "longest later stall (s)": statistics.median(stalls),
    }
    yield Timing("checkpoint", f"{gigabytes:.3g} GB", pause, "s of pause", details)


def _state(settings: Settings) -> dict[str, Tensor]:
    spec, runtime = assumed_spec(settings), Runtime(start_runtime().device)
    plain = with_values(settings, {"run.execution": "eager", "train.batch_size": 2, "train.micro_batch": None})
    # As on a resume, so that no time goes into the first weights.
    state = Trainer(plain, spec, ConditionPrior.uniform(len(spec.condition.names)), runtime, recorded={}).state()
    with torch.no_grad():
        for tensor in state.values():
            tensor.fill_(1)
    return state


def _longest_stall(saver: BackgroundSaver) -> float:
    """How long the writing thread keeps the interpreter from this one, at most."""
    longest, last = 0.0, time.perf_counter()
    while saver.busy:
        time.sleep(0.002)
        longest, last = max(longest, time.perf_counter() - last - 0.002), time.perf_counter()
    return longest
