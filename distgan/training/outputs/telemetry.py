"""Speed and data wait, and all places that show how a run is doing."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch
from tqdm import tqdm

from distgan.config.settings import Settings
from distgan.config.training import TrainSettings
from distgan.core.errors import notify
from distgan.core.files import write_json
from distgan.data.loading.stream import Stream
from distgan.runs.folder import RunFolder, append_record
from distgan.runs.resuming import recorded_settings
from distgan.runtime.ranks import Runtime
from distgan.runtime.trackers import Trackers

HIGH_DATA_WAIT = 0.2
ADVICE_SECONDS = 20  # of training, before the data wait is judged
PRINT_SECONDS = 60  # between lines of progress where there is no terminal


class Meter:
    """Training time, which leaves out snapshots and scores, and the rates since the last line of the log."""

    def __init__(self, seconds: float, started: float, train: TrainSettings) -> None:
        self._shown_to_d = train.d_steps / train.real_batches
        self._origin = started - seconds
        self._mark = (seconds, 0, 0.0)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._origin += time.monotonic() - start

    def mark(self, stream: Stream) -> None:
        self._mark = (self.seconds, stream.position, stream.waited)

    def read(self, stream: Stream, runtime: Runtime) -> dict[str, float]:
        """Collective: the data wait is that of the rank that waits longest."""
        seconds, samples_then, waited_then = self._mark
        self.mark(stream)
        elapsed = self._mark[0] - seconds
        on_gpu = runtime.device.type == "cuda"
        memory = {"peak_memory_gb": round(torch.cuda.max_memory_reserved(runtime.device) / 1e9, 2)} if on_gpu else {}
        return memory | {
            "seconds": round(self._mark[0], 3),
            "images_per_second": round((stream.position - samples_then) * self._shown_to_d / elapsed, 3),
            "data_wait": round(min(1.0, max(runtime.gather((stream.waited - waited_then) / elapsed))), 4),
        }


class Telemetry:
    """metrics.jsonl, status.json, the trackers and the progress bar. For the main rank."""

    def __init__(self, settings: Settings, folder: RunFolder, step: int, steps: int | None) -> None:
        self._folder, self._steps = folder, steps
        self.notes: dict[str, Any] = {}
        """What status.json holds beside the state and the step."""
        self._set_status("running", step)
        self._trackers = Trackers(settings.log.trackers, folder, step + 1, recorded_settings(settings))
        self._aside = ThreadPoolExecutor(1)  # for writes that training need not wait for
        self._status_write: Future[None] | None = None
        terminal = sys.stderr if sys.stderr.isatty() else sys.stdout  # `accelerate launch` may pipe the first
        self.bar = tqdm(total=self._steps, initial=step, unit="step", dynamic_ncols=True, file=terminal, disable=None)
        self._printed = -float(PRINT_SECONDS)
        self._waits: list[tuple[float, float]] = []
        self.data_advice = ""
        """Said once, when the wait is high."""

    def expect(self, steps: int) -> None:
        self._steps = self.bar.total = steps

    def log(self, line: dict[str, float]) -> None:
        step = int(line["step"])
        append_record(self._folder.metrics, line)
        values = {name: value for name, value in line.items() if name not in ("step", "scoring")}
        self._aside.submit(self._trackers.log, values, step)
        if self._status_write is None or self._status_write.done():
            self._status_write = self._aside.submit(self._set_status, "running", step)
        self._show(line)
        self._advise(line)

    def end(self, state: str, step: int, reason: str | None) -> None:
        if reason:
            self.notes["reason"] = reason
        self._aside.submit(self._set_status, state, step).result()

    def close(self) -> None:
        self.bar.close()
        self._aside.shutdown()
        self._trackers.close()

    def _set_status(self, state: str, step: int) -> None:
        checkpoint = max(self._folder.checkpoint_folders(), default=None)
        status = {"state": state, "step": step, "steps": self._steps, "checkpoint": checkpoint}
        write_json(self._folder.status, status | self.notes)

    def _show(self, line: dict[str, float]) -> None:
        text = f"D {line['d_loss']:.3f}, G {line['g_loss']:.3f}, {line['images_per_second']:.0f} images/s"
        self.bar.set_postfix_str(text, refresh=False)
        if self.bar.disable and line["seconds"] - self._printed > PRINT_SECONDS:
            self._printed = line["seconds"]
            with suppress(OSError):
                print(f"step {line['step']}/{self._steps or '?'}: {text}", file=sys.stderr, flush=True)

    def _advise(self, line: dict[str, float]) -> None:
        """Once, when every line of a stretch shows a high wait."""
        if line["data_wait"] < HIGH_DATA_WAIT or not self.data_advice:
            self._waits.clear()
            return
        self._waits.append((line["seconds"], line["data_wait"]))
        if line["seconds"] - self._waits[0][0] >= ADVICE_SECONDS:
            share = sum(wait for _, wait in self._waits) / len(self._waits)
            notify(f"warning: training waits for data {share:.0%} of the time. {self.data_advice}")
            self.data_advice = ""
