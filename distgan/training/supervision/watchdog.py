"""Ends a job in which a rank hangs, and says where."""

import faulthandler
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from distgan.core.errors import is_interactive
from distgan.core.waits import Wait, current_wait, repeating
from distgan.runs.claim import ending_with_launcher
from distgan.runs.folder import RunFolder
from distgan.runs.history import note_failure
from distgan.runtime.ranks import Runtime, start_runtime
from distgan.runtime.tuning import tuning_undone

IDLE_SHARE = 0.02  # of one core; a process that only waits stays below it
MEETING_MINUTES = 10  # at least; on a cold network file system, some ranks import for minutes longer than others

Heartbeat = dict[str, Any]


class Heartbeats:
    """Signs of life, kept in the store at which the ranks met, so that they need neither a collective nor a file.

    The store's host may be what hangs, so no call waits beyond `patience`.
    """

    def __init__(self, runtime: Runtime, patience: float) -> None:
        self._runtime, self._patience = runtime, patience
        self._known: dict[int, Heartbeat] = {}
        self._store: dist.Store | None = None
        self._request: threading.Thread | None = None

    def swap(self, own: Heartbeat, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        """Post `own` and ask about `ranks`. Gives the last that is known of each rank: {} if it has posted nothing."""
        self._known[self._runtime.rank] = own
        if self._runtime.world_size > 1 and not (self._request and self._request.is_alive()):
            self._request = threading.Thread(target=self._exchange, args=(own, ranks), daemon=True)
            self._request.start()
            self._request.join(self._patience)
        return dict(self._known)

    def _exchange(self, own: Heartbeat, ranks: Iterable[int]) -> None:
        try:
            store = self._store = self._store or _connect()
            store.set(str(self._runtime.rank), json.dumps(own))
            for rank in ranks:
                self._known[rank] = json.loads(store.get(str(rank))) if store.check([str(rank)]) else {}
        except dist.DistError:
            self._store = None


def _connect() -> dist.Store:
    """A connection of its own, since torch's is taken while a rank waits on it."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=30))
    return dist.PrefixStore(f"distgan/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class Watchdog:
    """Three signs of a hang: a step that is late, a neighbour that falls silent, and a job in which nobody computes.

    Starting, compiling, scoring and saving have no deadline, so only the last two apply to them. Time is counted in
    this thread's ticks, so a suspended job or a sleeping laptop is not taken for a hung one.
    """

    def __init__(self, runtime: Runtime, minutes: float) -> None:
        self.folder: RunFolder | None = None
        """Where the cause is noted, once the run may write there."""
        self._runtime = runtime
        self._limit = minutes * 60
        self._tick = min(10.0, self._limit / 8)
        self._ticks = 0
        self._phase = ("starting", 0, 0, True)
        self._longest = self._last_step = 0
        self._wait: Wait | None = None  # as of the last tick
        self._heartbeats = Heartbeats(runtime, patience=max(self._tick, 2))
        self._neighbour = (runtime.rank + 1) % runtime.world_size
        self._heard: Heartbeat | None = None
        self._heard_at = self._busy_at = 0
        self._used = 0.0

    def watching(self) -> AbstractContextManager[None]:
        if not self._limit or (is_interactive() and self._runtime.world_size == 1):  # there the user is watching
            return nullcontext()
        self._heard = self._swap([self._neighbour]).get(self._neighbour)
        return repeating(self._tick, self._look)

    def enter(self, doing: str, step: int, unhurried: bool = False) -> None:
        was_doing, _, since, was_unhurried = self._phase
        if was_doing == "training":
            self._last_step = self._ticks - since
        if not was_unhurried:
            self._longest = max(self._longest, self._ticks - since)
        self._phase = (doing, step, self._ticks, unhurried)

    def _look(self) -> None:
        self._ticks += 1
        everyone, neighbour = range(self._runtime.world_size), self._neighbour
        _, step, since, unhurried = self._phase
        used, self._used = self._used, _cpu_seconds()
        waited, self._wait = self._wait, current_wait()
        computes = abs(self._used - used) > IDLE_SHARE * self._tick and self._wait != "ranks"  # NCCL spins as it waits
        if computes or self._wait != waited:  # the end of a long wait is progress too
            self._busy_at = self._ticks
        idle = unhurried and self._overdue(max(self._busy_at, since))
        news = self._swap(everyone if idle else [neighbour], idle)
        if news.get(neighbour) != self._heard:
            self._heard, self._heard_at = news.get(neighbour), self._ticks
        if self._heard is not None and self._overdue(self._heard_at + 2):
            self._end(f"{_name(neighbour, self._heard)} has stopped responding; it was {_activity(self._heard)}")
        if idle and _is_stalled([news.get(rank, {}) for rank in everyone]):
            self._end(f"no rank has computed anything for {self._limit:.0f} s")
        if not unhurried and self._overdue(since + 3 * max(self._longest, self._last_step) + 4):
            self._end(f"step {step} is more than {self._limit:.0f} s late")

    def _overdue(self, tick: int) -> bool:
        return (self._ticks - tick) * self._tick > self._limit

    def _swap(self, ranks: Iterable[int], idle: bool = False) -> dict[int, Heartbeat]:
        doing, step, *_ = self._phase
        own = {"host": socket.gethostname(), "tick": self._ticks, "doing": doing, "step": step}
        return self._heartbeats.swap(own | {"idle": idle, "wait": self._wait}, ranks)

    def _end(self, sign: str) -> None:
        threading.Timer(30, os._exit, [1]).start()  # the file system may be what hangs
        activities: dict[str, list[str]] = {}
        for rank, news in sorted(self._swap(range(self._runtime.world_size), idle=True).items()):
            activities.setdefault(_activity(news), []).append(_name(rank, news))
        whereabouts = "; ".join(
            f"{names[0] if len(names) == 1 else f'{len(names)} ranks'}: {activity}"
            for activity, names in activities.items()
        )
        cause = f"The job hangs: {sign} ({whereabouts})."
        _say(f"{cause} If that is normal here, raise run.hang_minutes; 0 is off.")
        faulthandler.dump_traceback(2)
        if self.folder:
            note_failure(self.folder, self._runtime.rank, cause)
        os._exit(1)


def meet_ranks(minutes: float) -> Runtime:
    patience = max(minutes, MEETING_MINUTES)

    def give_up() -> None:
        _say(
            f"rank {os.environ.get('RANK', 0)} on {socket.gethostname()} has not reached the other ranks in "
            f"{patience:g} minutes. Check the network with `distgan doctor` under the same launcher; "
            "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME may have to name its interface."
        )
        os._exit(1)

    with repeating(patience * 60, give_up):  # ranks that cannot reach each other would wait for good
        runtime = start_runtime(training=True)
        runtime.barrier()
    return runtime


@contextmanager
def supervised(minutes: float) -> Iterator[tuple[Runtime, Watchdog]]:
    """Meet the other ranks and watch for hangs. Afterwards the process is as it was, but for its process group."""
    with ending_with_launcher(), tuning_undone():
        runtime = meet_ranks(minutes)
        watchdog = Watchdog(runtime, minutes)
        with watchdog.watching():
            yield runtime, watchdog


def _say(error: str) -> None:
    with suppress(OSError):
        print(f"error: {error}", file=sys.stderr, flush=True)


def _is_stalled(everyone: list[Heartbeat]) -> bool:
    """A wait for something outside the job excuses that rank and those that wait for the ranks, but no other."""
    waits = {news.get("wait") for news in everyone}
    return all(news.get("idle") for news in everyone) and (None in waits or "outside" not in waits)


def _name(rank: int, news: Heartbeat) -> str:
    return f"rank {rank} on {news['host']}" if news else f"rank {rank}"


def _activity(news: Heartbeat) -> str:
    if news.get("wait") == "ranks":
        return "waiting for the other ranks"
    return f"{news['doing']} at step {news['step']}" if news.get("step") else news.get("doing", "starting")


def _cpu_seconds() -> float:
    """Of this process, less the calling thread, and of its children, such as the compiler's."""
    seconds = time.process_time() - time.thread_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds
