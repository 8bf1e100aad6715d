"""The training step, timed through `distgan train` with its data loading, averaging and logging."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from distgan.bench.inputs import assumed_spec, write_random_set, write_random_vae
from distgan.bench.stages import DISTGAN, Timing
from distgan.config.loading import to_yaml, with_values
from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.stream import Stream
from distgan.data.packing.latents import pack_latents
from distgan.data.packing.pack import pack
from distgan.models.families import model_spec
from distgan.runs.folder import RunFolder, read_records
from distgan.runtime.ranks import start_runtime
from distgan.runtime.speed import matrix_rate
from distgan.runtime.tuning import wait_for_device
from distgan.training.inputs import needs_pixels
from distgan.training.planning.arithmetic import step_flops
from distgan.training.trainer import Trainer

WARM_UP_STEPS = 4
SECONDS_PER_LINE = 0.5  # a line of the log waits for the device


def measure(settings: Settings, scratch: Path, large: bool) -> Iterator[Timing]:
    settings = _with_data(settings, scratch)
    spec = model_spec(settings, open_dataset(settings.data).spec)
    config, run = scratch / "step.yaml", RunFolder(scratch / "step")
    config.write_text(to_yaml(with_values(settings, {"eval.every": 0, "train.max_loss": 1e30})))
    images = settings.train.batch_size * settings.train.d_steps

    first = _first_lines(WARM_UP_STEPS, config, run, every=1)
    every = max(1, round(SECONDS_PER_LINE * first[-1]["images_per_second"] / images))
    again = _first_lines(2 + (30 if large else 3), config, run, every)
    rate = statistics.median(line["images_per_second"] for line in again[2:])
    seconds, choices = images / rate, run.last_attempt()["choices"]
    work = step_flops(settings, spec)
    yield Timing(
        "step",
        f"{spec.in_pixels().size} px{' in latents' * bool(spec.latents)}, "
        f"{settings.train.d_steps} × {settings.train.batch_size}, "
        f"{choices['precision']}, {choices['execution']}, passes of {choices['micro_batch']}",
        rate,
        "images/s",
        {
            "seconds": seconds,
            "TFLOP": work / 1e12,
            "share of the limit": work / seconds / matrix_rate(start_runtime().device, choices["precision"], tries=32),
            "data wait": statistics.median(line["data_wait"] for line in again[2:]),
            "seconds to first step": first[0]["waited"],
            "on a resume": again[0]["waited"] - (again[0]["step"] - run.last_attempt()["step"] - 1) * seconds,
        }
        | ({"device GB": again[-1]["peak_memory_gb"]} if choices["device"] == "cuda" else {}),
    )


def _first_lines(count: int, config: Path, run: RunFolder, every: int) -> list[dict[str, float]]:
    """Start `distgan train` for so many new lines of its log. Each came after `waited` seconds."""
    command = [*DISTGAN, "train", str(config), f"log.every={every}", f"run.dir={run.root}"]
    earlier, output = len(list(read_records(run.metrics))), run.root.with_suffix(".log")
    lines: list[dict[str, float]] = []
    started = time.perf_counter()
    with output.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while len(lines) < count:
                time.sleep(0.1)
                ended, new = process.poll() is not None, list(read_records(run.metrics))[earlier + len(lines) :]
                if ended and not new:
                    raise UserError(f"Training ended before it could be timed:\n{output.read_text()[-2000:]}")
                lines += [line | {"waited": time.perf_counter() - started} for line in new]
        finally:
            process.terminate()
    return lines[:count]


def write_trace(settings: Settings, scratch: Path, path: Path) -> None:
    """A Chrome trace of two steps after warm-up."""
    settings, runtime = _with_data(settings, scratch), start_runtime()
    dataset, train = open_dataset(settings.data), settings.train
    trainer = Trainer(settings, dataset.spec, dataset.condition_prior(settings.data.balanced), runtime)
    batches = {"batch_size": train.batch_size, "batches_per_item": train.real_batches}
    with Stream(dataset, settings.data, runtime, seed=0, start=0, pixels=needs_pixels(settings), **batches) as stream:
        for _ in range(WARM_UP_STEPS):
            trainer.advance(*next(stream))
        with torch.profiler.profile(record_shapes=True) as profile:
            for _ in range(2):
                trainer.advance(*next(stream))
            wait_for_device(runtime.device)
    profile.export_chrome_trace(str(path))


def _with_data(settings: Settings, scratch: Path) -> Settings:
    if settings.data.path:
        return settings
    spec = assumed_spec(settings, classes=10)
    write_random_set(scratch / "random.npz", spec.size, spec.channels, len(spec.condition.names))
    if spec.latents:
        write_random_vae(scratch / "vae")
        pack_latents(str(scratch / "random.npz"), scratch / "random", spec.size, str(scratch / "vae"))
    else:
        pack(str(scratch / "random.npz"), scratch / "random", spec.size)
    return with_values(settings, {"data.path": str(scratch / "random")})
