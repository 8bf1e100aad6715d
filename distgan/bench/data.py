"""The stream beside a stock webdataset pipeline, and `pack` beside a plain Pillow loop.

`python -m distgan.bench.data FOLDER` measures a set of ImageNet's count instead. It needs 4 GB in FOLDER.
"""

import io
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image, ImageOps

from distgan.bench.stages import DISTGAN, Timing, seconds_of
from distgan.config.data import DataSettings
from distgan.config.settings import Settings
from distgan.data.loading.dataset import open_dataset
from distgan.data.loading.stream import Stream
from distgan.data.loading.workers import usable_cores
from distgan.data.packing.pack import pack
from distgan.data.packing.staging import Encoding
from distgan.runtime.ranks import Runtime

_BATCH = 64
_PHOTO = (500, 375)
_DISTINCT = 32
_CPU = Runtime(torch.device("cpu"))


def measure_pack(settings: Settings, scratch: Path, large: bool) -> Iterator[Timing]:
    photos = make_photos(scratch / "photos", 4000 if large else 400)
    for size in _sizes(settings, large):
        yield time_pack(photos, scratch, size)


def measure_stream(settings: Settings, scratch: Path, large: bool) -> Iterator[Timing]:
    photos = make_photos(scratch / "few-photos", 1280 if large else 320)
    encodings: tuple[Encoding, ...] = ("raw", "png", "jpg") if large else ("raw",)
    shards = scratch / "streamed"
    for size, encoding in itertools.product(_sizes(settings, large), encodings):
        count = _pack_quietly(photos, shards, size, encoding)
        trials = [(_stream_rate(shards), _webdataset_rate(shards)) for _ in range(3 if large else 1)]
        ours, stock = np.median(trials, axis=0).tolist()
        stored = sum(path.stat().st_size for path in shards.glob("*.tar"))
        shutil.rmtree(shards)
        details = {"times webdataset": ours / stock, "kB an image": stored / count / 1000}
        yield Timing("stream", f"{size} pixels, {encoding}", ours, "images/CPU-s", details)


def time_pack(photos: Path, scratch: Path, size: int) -> Timing:
    shards, plain = scratch / "packed", scratch / "plain.tar"
    began = time.perf_counter()
    count = _pack_quietly(photos, shards, size, "raw")
    seconds = time.perf_counter() - began
    details: dict[str, float] = {"cores": usable_cores()}
    for kind in ("PNG", "JPEG"):
        details[f"times Pillow to {kind}"] = seconds_of(partial(_pillow_pack, photos, plain, size, kind)) / seconds
    shutil.rmtree(shards)
    plain.unlink()
    return Timing("pack", f"{size} pixels", count / seconds, "images/s", details)


def _sizes(settings: Settings, large: bool) -> tuple[int, ...]:
    return (32, 128, 256) if large else (settings.data.size or 32,)


def _pack_quietly(photos: Path, shards: Path, size: int, encoding: Encoding) -> int:
    with redirect_stderr(io.StringIO()):
        return pack(photos, shards, size, encoding=encoding).count


def make_photos(folder: Path, count: int) -> Path:
    """JPEG files of ImageNet's usual size. Noise with a 1/f spectrum compresses about as photographs do."""
    random = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(_PHOTO[1])[:, None], np.fft.rfftfreq(_PHOTO[0])).clip(0.004)
    files = []
    for _ in range(_DISTINCT):
        waves = np.fft.irfft2(np.fft.rfft2(random.normal(size=(4, *_PHOTO[::-1]))) / frequency**1.2)
        pixels = (128 + (45 * waves[:1] + 12 * waves[1:]) / waves.std()).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(buffer := io.BytesIO(), "JPEG", quality=93)
        files.append(buffer.getvalue())
    for number in range(count):
        (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        (folder / str(number % 10) / f"{number}.jpg").write_bytes(files[number % _DISTINCT])
    return folder


def _pillow_pack(photos: Path, out: Path, size: int, kind: str) -> None:
    """With the filter of `pack`, on every core, and with neither shuffle nor checksums."""
    with multiprocessing.get_context("fork").Pool(usable_cores()) as pool, tarfile.open(out, "w") as tar:
        files = pool.imap(partial(_pillow_file, size=size, kind=kind), sorted(photos.glob("*/*")), 32)
        for number, data in enumerate(files):
            for name, content in ((f"{number}.{kind.lower()}", data), (f"{number}.cls", b"0")):
                info = tarfile.TarInfo(name)
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))


def _pillow_file(path: Path, size: int, kind: str) -> bytes:
    image = ImageOps.fit(Image.open(path).convert("RGB"), (size, size), Image.Resampling.BICUBIC)
    image.save(buffer := io.BytesIO(), kind, quality=95)
    return buffer.getvalue()


@contextmanager
def _streaming(shards: Path, batch_size: int, start: int = 0) -> Iterator[tuple[Stream, psutil.Process]]:
    """A stream that has given its first batch, and its one worker."""
    settings, others = DataSettings(path=str(shards), workers=1, resident=False), set(psutil.Process().children())
    with Stream(open_dataset(settings), settings, _CPU, seed=0, batch_size=batch_size, start=start) as stream:
        (worker,) = set(psutil.Process().children()) - others
        next(stream)
        yield stream, worker


def _stream_rate(shards: Path) -> float:
    """Counts the worker's time and the trainer's."""
    with _streaming(shards, _BATCH) as (stream, worker):
        return _rate(stream, lambda: time.process_time() + sum(worker.cpu_times()[:2]))


def _webdataset_rate(shards: Path) -> float:
    """At its best: in this process, with no transform and no loader to send the batches through."""
    import webdataset

    stock = webdataset.WebDataset(sorted(map(str, shards.glob("*.tar"))), shardshuffle=100).repeat()
    pipeline = iter(stock.shuffle(100).decode("rgb8").to_tuple("png;jpg", "cls").batched(_BATCH))
    next(pipeline)
    return _rate(pipeline, time.process_time)


def _rate(batches: Iterator, clock: Callable[[], float]) -> float:
    """Runs until neither the clock's ticks nor the batches that were read ahead matter."""
    start, taken = clock(), 0
    while taken < 32 or clock() - start < 0.5:
        taken += sum(1 for _ in itertools.islice(batches, 4))
    return taken * _BATCH / (clock() - start)


def measure_scale(scratch: Path, counts: tuple[int, ...] = (128_000, 1_280_000)) -> Iterator[Timing]:
    for count in counts:
        photos, shards = scratch / f"photos-{count}", scratch / f"shards-{count}"
        for label in range(1000):
            (folder := photos / f"n{label:08d}").mkdir(parents=True)
            Image.new("RGB", (8, 8), (label % 256, label // 256, 0)).save(first := f"{folder}/0.png")
            for number in range(1, count // 1000):
                os.link(first, f"{folder}/n{label:08d}_{number}.png")
        seconds, peak = _watch([*DISTGAN, "pack", str(photos), str(shards), "--size", "8"])
        yield Timing("pack", f"{count:,} images", count / seconds, "images/s", {"MB in all processes": peak / 1e6})
        for case, start in (("start", 0), ("resume", 70 * count + count * 9 // 10)):
            began = time.perf_counter()
            with _streaming(shards, 256, start) as (stream, worker):
                seconds = time.perf_counter() - began
                for _ in range(min(200, count // 256)):
                    next(stream)
                memory = worker.memory_info().rss
            yield Timing("first batch", f"{count:,} images, {case}", seconds, "s", {"reader MB": memory / 1e6})


def _watch(command: list[str]) -> tuple[float, int]:
    """Seconds, and the peak memory of a process with its children."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children())))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - began, peak


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        for timing in measure_scale(Path(folder)):
            print(timing, flush=True)
