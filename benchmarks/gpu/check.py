"""Every GPU test and timing, the most valuable first. Each result is written as it comes."""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.bundles import KEPT
from benchmarks.gpu.results import Results
from distgan.bench.inputs import write_random_set
from distgan.bench.stages import DISTGAN
from distgan.config.loading import load_settings
from distgan.runs.folder import RunFolder, read_records
from tests import reference

STAGES = ("tests", "steps", "fid", "rest")
WORK, COMPILED = KEPT / "gpu-check/work", KEPT / "gpu-check/compiled"
SIDE_BY_SIDE_SHARE = 0.6  # of the time, so that a test that hangs leaves some for the timings
FID_SECONDS = 8 * 60
IMAGES_BETWEEN_SCORES = 320_000

# What `auto` chooses on a free H100. Here other checks hold some of the memory, and runs are too short to compile.
GRAPH = ("run.execution=graph", "train.recompute=false")
RECIPES = {
    "cifar10-fast": ("train.micro_batch=32",),
    "biggan-cifar10": ("data.classes=10", "train.micro_batch=50"),
    "biggan-imagenet128": ("data.classes=1000", "train.batch_size=256", "train.micro_batch=256"),
    "r3gan-cifar10": ("data.classes=10", "train.micro_batch=128"),
    "r3gan2-cifar10": ("data.classes=10", "train.micro_batch=128"),
}
BIGGANS = ("biggan-cifar10", "biggan-imagenet128")


@dataclass
class Checks:
    results: Results
    peers: Sequence[str]
    deadline: float
    timed: Sequence[str]
    trained: str

    def side_by_side(self, stages: Sequence[str], deadline: float) -> None:
        """All that is not timed: the tests, and the compiling that the later stages then find in the cache."""
        lanes: list[Callable[[float], object]] = []
        if "tests" in stages:
            lanes += [partial(self.tests, "training", 6), partial(self.tests, "evaluation", 2)]
            lanes += [partial(self.tests, "vae", 1)]
        if "steps" in stages:
            lanes += [partial(self.compile_step, preset) for preset in self.timed]
            lanes += [
                partial(self.compile_peer, preset, index) for preset in self.timed for index in range(len(self.peers))
            ]
        if "tests" in stages or "fid" in stages:
            lanes += [self.commands]
        with ThreadPoolExecutor(len(lanes) or 1) as threads:
            for lane in [threads.submit(lane, deadline) for lane in lanes]:
                lane.result()
        for choice in COMPILED.glob("*/*.best_config"):  # block sizes that won on a busy GPU are to be timed again
            choice.unlink()

    def tests(self, part: str, most_workers: int, deadline: float) -> None:
        def outcomes(output: str) -> dict[str, Any]:
            found = re.findall(r"\] (PASSED|FAILED|ERROR|SKIPPED) \S+::(\S+)", output)
            return {"tests": {test: outcome.lower() for outcome, test in found}}

        workers = min(most_workers, len(os.sched_getaffinity(0)) // 2 or 1)
        pytest = [sys.executable, "-m", "pytest", f"tests/{part}/test_gpu.py", "-v", "-rPs", "--tb=short"]
        self.results.run(f"tests of {part}", [*pytest, "-n", workers, "--maxschedchunk=1"], deadline, outcomes)

    def compile_step(self, preset: str, deadline: float) -> None:
        settings, source, shards = load_settings(preset, RECIPES[preset]), WORK / f"{preset}.npz", WORK / preset
        size, classes = settings.data.size or 32, settings.data.classes or 10
        write_random_set(source, size, 3, classes)
        if self.results.run(f"pack for {preset}", [*DISTGAN, "pack", source, shards, "--size", size], deadline):
            self._few_steps(preset, self._timed(preset), deadline)

    def compile_peer(self, preset: str, index: int, deadline: float) -> None:
        """It may run out of its share of the memory; then the rest is compiled when it is timed."""
        name, share = f"compile peer {index} for {preset}", f"per_process_memory_fraction:{0.4 / len(self.peers)}"
        command = shlex.split(self._peer_commands(preset)[index])
        if not self.results.run(name, command, deadline, environment={"PYTORCH_CUDA_ALLOC_CONF": share}):
            self.results.note(name, state="skipped")

    def commands(self, deadline: float) -> None:
        """A user's way from images to a score, which also compiles the run of `fid`."""
        if not (cifar10 := self._needs_data("commands")):
            return
        run, samples = WORK / "run-CIFAR-10", WORK / "samples.npz"
        pack = [*DISTGAN, "pack", cifar10 / "train", WORK / "cifar10", "--size", 32]
        if self.results.run("pack", pack, deadline) and self._few_steps("CIFAR-10", self._trained(), deadline):
            self.results.run("sample", [*DISTGAN, "sample", run, "--count", 1000, "--out", samples], deadline)
            self.results.run("eval", [*DISTGAN, "eval", run, WORK / "cifar10", "--count", 1000], deadline)

    def steps(self) -> None:
        for preset in self.timed:
            beside = [word for command in self._peer_commands(preset) for word in ("--beside", command)]
            self._bench(f"step of {preset}", [*self._timed(preset), "--stages", "step", *beside])

    def fid(self) -> None:
        if not self._needs_data("FID against time"):
            return
        run = RunFolder(WORK / "fid")

        def curve(_: str) -> dict[str, Any]:
            lines = list(read_records(run.metrics))
            points = [{key: line[key] for key in ("step", "seconds", "fid")} for line in lines if "fid" in line]
            return {"curve": points, "steps": lines[-1]["step"] if lines else 0}

        train = load_settings(self.trained).train
        every = IMAGES_BETWEEN_SCORES // (train.batch_size * train.d_steps)
        scoring = (f"eval.every={every}", "eval.precision=fp16")  # 50,000 samples in a few seconds
        deadline = min(self.deadline, time.time() + 1.25 * FID_SECONDS)
        self.results.run(
            "FID against time", [*DISTGAN, "train", *self._trained(), *scoring, f"run.dir={run.root}"], deadline, curve
        )
        found = self.results.checks["FID against time"]
        if found["state"] == "out of time" and found.get("curve"):  # it is meant to be stopped
            self.results.note("FID against time", state="passed")

    def rest(self) -> None:
        scoring = ",score" * bool(reference.inception_weights())
        for preset, stages in zip(BIGGANS, (f"sample{scoring}", "sample,checkpoint"), strict=True):
            self._bench(f"{stages} of {preset}", [preset, *RECIPES[preset], "--stages", stages])
        self.results.run("encoding latents", [sys.executable, "-m", "benchmarks.encoding"], self.deadline)
        self.results.run("own modules", [sys.executable, "-m", "benchmarks.own_loop"], self.deadline)

    def _few_steps(self, label: str, words: Sequence[str], deadline: float) -> bool:
        """Into the replays of a graph. To train without one would hide that the capture failed."""
        name, run = f"train {label}", RunFolder(WORK / f"run-{label}")
        if not self.results.run(name, [*DISTGAN, "train", *words, "train.steps=5", f"run.dir={run.root}"], deadline):
            return False
        choices = run.last_attempt()["choices"]
        replays = choices["execution"] == "graph" and "cannot be captured" not in self.results.checks[name]["output"]
        self.results.note(name, choices=choices, state="passed" if replays else "failed")
        return True

    def _bench(self, name: str, words: Sequence[str]) -> None:
        rows = WORK / f"{name}.json"

        def timings(_: str) -> dict[str, Any]:
            return {"timings": json.loads(rows.read_text())} if rows.exists() else {}

        self.results.run(name, [*DISTGAN, "bench", *words, "--json", rows], self.deadline, timings)

    def _trained(self) -> list[str]:
        return [self.trained, f"data.path={WORK}/cifar10", *RECIPES[self.trained], *GRAPH]

    def _timed(self, preset: str) -> list[str]:
        return [preset, f"data.path={WORK / preset}", *RECIPES[preset], *GRAPH]

    def _peer_commands(self, preset: str) -> list[str]:
        return [command.replace("{preset}", preset) for command in self.peers]

    def _needs_data(self, name: str) -> Path | None:
        if reference.inception_weights() and (cifar10 := reference.cifar10()):
            return cifar10
        self.results.note(name, state="skipped", output="It needs CIFAR-10 and Inception from `make gpu-kit`.")
        return None


def main() -> None:
    parser = argparse.ArgumentParser("make gpu-check ARGS=…", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="the stages to run")
    parser.add_argument("--time", nargs="+", choices=RECIPES, default=BIGGANS, help="the presets of `steps`")
    cifar10 = [name for name in RECIPES if "cifar10" in name]
    parser.add_argument("--train", choices=cifar10, default=cifar10[0], help="the preset of `fid`")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all of it (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    beside = "times another trainer's step, as for `distgan bench`; {preset} stands for the recipe"
    parser.add_argument("--beside", action="append", default=[], metavar="COMMAND", help=beside)
    parser.add_argument("--started", type=float, default=time.time(), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("These checks need a CUDA device.")

    shutil.rmtree(WORK, ignore_errors=True)
    facts = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "python": sys.version.split()[0]}
    results = Results(options.out, WORK / "logs", facts)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: results.interrupted.set())
    if weights := reference.inception_weights():
        os.environ["DISTGAN_INCEPTION_WEIGHTS"] = str(weights)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(COMPILED)

    checks = Checks(results, options.beside, options.started + 60 * options.minutes, options.time, options.train)
    timed = [stage for stage in STAGES[1:] if stage in options.only]
    checks.side_by_side(options.only, options.started + 60 * options.minutes * (SIDE_BY_SIDE_SHARE if timed else 1))
    for stage in timed:
        getattr(checks, stage)()
    print(f"The results are in {options.out}, and the whole output in {results.logs}.")
    sys.exit(any(check["state"] == "failed" for check in results.checks.values()))


if __name__ == "__main__":
    main()
