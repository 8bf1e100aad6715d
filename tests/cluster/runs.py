"""A very small run, and what there is to compare between two of them."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from distgan.runs.folder import numbered, read_records
from tests.cluster.warm import succeed

CLASSES = ("ant", "bee", "cat")
NARROW = [
    "generator.width=4",
    "generator.multipliers=1,1",
    "generator.spectral_norm=true",
    "generator.z_dim=8",
    "generator.embedding=4",
    "discriminator.width=4",
    "discriminator.multipliers=1,1",
    "train.batch_size=8",
    "train.steps=12",
    "optim.betas=0.5,0.99",
    "augment.flip=true",
    "data.workers=0",
    "data.resident=false",
    "run.execution=eager",
    "run.precision=fp32",
    "checkpoint.every=4",
    "snapshot.every=6",
    "snapshot.standing_batches=1",
    "log.every=3",
    "log.trackers=[]",
]
TIMINGS = ("seconds", "images_per_second", "data_wait")


def make_shards(folder, seed=0, size=8):
    random = np.random.default_rng(seed)
    for name in CLASSES:
        (folder / "photos" / name).mkdir(parents=True)
        for index in range(15):
            pixels = random.integers(0, 256, (size, size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / "photos" / name / f"{index}.png")
    succeed("pack", folder / "photos", folder / "shards", "--size", size)
    return folder / "shards"


def arguments(shards, run, *overrides):
    return ["tiny", *NARROW, f"data.path={shards}", f"run.dir={run}", *overrides]


def at_step(step, action, rank=0):
    """A prelude that runs one line of Python on one rank, right after a step."""
    return f"""
import os, signal, time
from distgan.training.trainer import Trainer
advance = Trainer.advance
def advance_then_act(self, *batch):
    advance(self, *batch)
    if self.step == {step} and self.runtime.rank == {rank}:
        {action}
Trainer.advance = advance_then_act
"""


def signal_at(step, name, rank=0):
    return at_step(step, f"os.kill(os.getpid(), signal.{name})", rank)


def status(run):
    path = run / "status.json"
    return json.loads(path.read_text()) if path.exists() else {}


def lines(run):
    return list(read_records(run / "metrics.jsonl"))


def attempts(run):
    return list(read_records(run / "attempts.jsonl"))


def steps_in(folder):
    return list(numbered(folder))


def outcome(run):
    """All that must not depend on interruptions."""
    last = str(steps_in(run / "checkpoints")[-1])
    return {
        "status": (status(run)["state"], status(run)["step"]),
        "log": [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines(run)],
        "state": (run / "checkpoints" / last / "state.safetensors").read_bytes(),
        "snapshot": (run / "snapshots" / last / "generator.safetensors").read_bytes(),
        "grid": (run / "samples" / f"{last}.png").read_bytes(),
    }


def assert_same_outcome(run, reference):
    ours, theirs = outcome(run), outcome(reference)
    assert ours["log"] == theirs["log"]
    assert not [key for key in ours if ours[key] != theirs[key]]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
