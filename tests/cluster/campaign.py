"""Kill training at random moments, and check that every run ends with the bits of one left alone.

python -m tests.cluster.campaign --kills 70
"""

import argparse
import itertools
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from distgan.core.files import PARTIAL_PREFIX
from tests.cluster.runs import arguments, assert_same_outcome, attempts, lines, make_shards, status, steps_in
from tests.cluster.warm import PATIENCE, Command, succeed

FAULTS = ("worker", "rank", "launcher", "mid-save", "all", "start-up", "SIGTERM")
SETTINGS = ("data.workers=1", "checkpoint.every=3", "snapshot.every=10", "log.every=2", "train.bn_group=4")
COLD_EVERY = 20  # these starts are a plain `accelerate launch`; the others skip the imports


def campaign(kills, seed, folder, shards, steps=100, report=lambda _: None):
    """Returns how many faults of each kind struck."""
    chance = random.Random(seed)
    settings = (*SETTINGS, f"train.steps={steps}")
    succeed("train", *arguments(shards, folder / "alone", *settings), ranks=2)
    struck, starts = Counter(), itertools.count(1)
    for number in itertools.count(1):
        run = folder / f"run-{number}"
        saved = 0
        while status(run).get("state") != "finished":
            fault = FAULTS[struck.total() % len(FAULTS)] if struck.total() < kills else None
            begun = len(attempts(run))
            command = Command("train", *arguments(shards, run, *settings), ranks=2, cold=next(starts) % COLD_EVERY == 0)
            family = _strike(fault, command, run, begun, chance) if fault else []
            code = command.wait()
            assert family or code == 0, command.output
            _await_end(family)
            assert "damaged" not in command.output and "in use" not in command.output, command.output
            newest = max(steps_in(run / "checkpoints"), default=0)
            assert newest >= saved, f"{run} lost the checkpoint of step {saved}"
            saved = newest
            if family and (fault != "mid-save" or _is_saving(run)):
                struck[fault] += 1
        assert_same_outcome(run, folder / "alone")
        report(f"run {number}: the same bits after {len(attempts(run))} attempts; {struck.total()} kills so far")
        if struck.total() >= kills:
            return struck


def _strike(fault, command, run, begun, chance):
    """The job's processes at the moment of the fault; none if it ended first."""
    if fault == "start-up":
        _watch(command, lambda: len(command.family()) > 1)
        time.sleep(chance.uniform(0, 0.6))
    else:
        _watch(command, lambda: len(attempts(run)) > begun)
        step = attempts(run)[-1]["step"] + chance.randint(1, 8)
        _watch(command, lambda: any(line["step"] >= step for line in lines(run)))
        time.sleep(chance.uniform(0, 0.1))
    with suppress(psutil.NoSuchProcess, IndexError, ValueError):
        launcher, *rest = family = command.family()
        ranks = sorted(launcher.children(), key=lambda process: process.pid)
        victims = {
            "worker": lambda: [chance.choice([process for process in rest if process not in ranks])],
            "rank": lambda: [chance.choice(ranks)],
            "mid-save": lambda: [ranks[0]],
            "all": lambda: family,
            "start-up": lambda: [chance.choice(family)],
        }.get(fault, lambda: [launcher])()
        if fault == "mid-save":
            _watch(command, lambda: _is_saving(run), pause=0.001)
        if command.running and status(run).get("state") != "finished":
            for victim in victims:
                with suppress(psutil.NoSuchProcess):
                    victim.send_signal(signal.SIGTERM if fault == "SIGTERM" else signal.SIGKILL)
            return family
    return []


def _watch(command, condition, pause=0.03):
    command.until(lambda: condition() or not command.running, pause)


def _is_saving(run):
    return any((run / "checkpoints").glob(f"{PARTIAL_PREFIX}*"))


def _await_end(family):
    deadline = time.monotonic() + PATIENCE
    for process in family:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} outlived its job"
                time.sleep(0.05)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=70)
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="distgan-campaign-"))
    print(f"Working in {scratch}", flush=True)
    counts = campaign(asked.kills, asked.seed, scratch, make_shards(scratch), report=lambda s: print(s, flush=True))
    print(f"{counts.total()} kills, no lost run and no differing bit: {dict(counts)}")
