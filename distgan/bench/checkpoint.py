"""How long a checkpoint holds training up."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from distgan.bench.inputs import pair_trainer
from distgan.bench.stages import Timing, seconds_of
from distgan.config.settings import Settings
from distgan.core.files import remove
from distgan.runs.retention import size_of
from distgan.runtime.ranks import Runtime, start_runtime
from distgan.training.outputs.checkpoint import Position, write_checkpoint
from distgan.training.outputs.saving import BackgroundSaver
from distgan.training.supervision.health import check_tensors


def measure(settings: Settings, scratch: Path, large: bool) -> Iterator[Timing]:
    state, folder = pair_trainer(settings, Runtime(start_runtime().device)).state(), scratch / "checkpoint"
    for tensor in state.values():
        tensor.detach().fill_(1)

    def write(tensors: dict[str, Tensor]) -> None:
        on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        check_tensors(on_host)
        write_checkpoint(folder, on_host, Position(), {})

    saver = BackgroundSaver(state)
    trials = []
    for _ in range(7 if large else 3):
        blocking = seconds_of(lambda: write(state))
        remove(folder)
        trials.append((blocking, seconds_of(lambda: saver.save(state, write)), _longest_stall(saver)))
        saver.wait()
        remove(folder)
    saver.close()
    whole, pause, stall = map(statistics.median, zip(*trials, strict=True))
    details = {"blocking save (s)": whole, "share of blocking": pause / whole, "longest later stall (s)": stall}
    yield Timing("checkpoint", f"{size_of(state) / 1e9:.3g} GB", pause, "s of pause", details)


def _longest_stall(saver: BackgroundSaver) -> float:
    """How long the writing thread keeps the interpreter from this one, at most."""
    longest, last = 0.0, time.perf_counter()
    while saver.busy:
        time.sleep(0.002)
        longest, last = max(longest, time.perf_counter() - last - 0.002), time.perf_counter()
    return longest
