"""Helper processes that import no torch, outlive no parent, and leave the stop signals to it.

SLURM and Ctrl-C signal every process of a job. The trainer still needs data until it has saved, so workers block those
signals from birth. Pools from `multiprocessing` cannot do that, and either fork a process that has threads or import
the user's script again.
"""

import os
import pickle
import queue
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from distgan.core.errors import PassingFault, UserError

_BLOCKED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_PACKAGE_ROOT = Path(__file__).parents[3]
_START = "import sys; sys.path.append(sys.argv[3]); from distgan.data.loading.workers import serve; serve()"
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # Else glibc hands each batch's memory back to the kernel, and the next one pays for it in page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_workers(job: Callable[[Any], Any], shards: Sequence[Any], most: int, title: str) -> list[Any]:
    with Workers(job, min(usable_cores(), len(shards), most)) as workers:
        return list(tqdm(workers.map(shards), title, len(shards), unit="shard", disable=None, leave=False))


class Workers(AbstractContextManager["Workers"]):
    """Calls `job(task)` in `count` processes, or with none in a thread of this one."""

    def __init__(self, job: Callable[[Any], Any], count: int) -> None:
        self.job, self.count = job, count
        self.tasks: queue.SimpleQueue[tuple[Future[Any], Any, Sequence[Any]] | None] = queue.SimpleQueue()
        self.closed = False
        self.processes = [_Process(job) for _ in range(count)]
        # Daemons, since Python would wait for an executor's threads before it runs any exit handler.
        calls = [process.call for process in self.processes] or [self._call_here]
        self.threads = [threading.Thread(target=self._relay, args=(call,), daemon=True) for call in calls]
        for thread in self.threads:
            thread.start()

    def submit(self, task: Any, into: Sequence[Any] = ()) -> Future[Any]:
        """With `into`, the job returns contiguous arrays like those, and they are received in place."""
        future: Future[Any] = Future()
        self.tasks.put((future, task, into))
        return future

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Results in order. Takes tasks only a little ahead of them."""
        if not self.count:
            yield from map(self.job, tasks)
            return
        pending: deque[Future[Any]] = deque()
        for task in tasks:
            pending.append(self.submit(task))
            if len(pending) > 2 * self.count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def __exit__(self, *error: object) -> None:
        self.closed = True
        for process in self.processes:
            process.stop()
        for _ in self.threads:
            self.tasks.put(None)
        for thread in self.threads:  # none may be freeing a tensor while Python shuts down
            thread.join()
        for process in self.processes:
            process.socket.close()

    def _relay(self, call: Callable[[Any, Sequence[Any]], Any]) -> None:
        for future, task, into in iter(self.tasks.get, None):
            try:
                if not self.closed:
                    future.set_result(call(task, into))
            except Exception as error:
                future.set_exception(error)

    def _call_here(self, task: Any, into: Sequence[Any]) -> Any:
        result = self.job(task)
        for target, array in zip(into, result, strict=False):
            target[...] = array
        return result


class _Process:
    def __init__(self, job: Callable[[Any], Any]) -> None:
        self.unsent_job: Callable[[Any], Any] | None = job
        self.socket, theirs = socket.socketpair()
        # -P: a file of the user's in the working directory must not stand in for a library.
        command = [sys.executable, "-P", "-c", _START, *map(str, (theirs.fileno(), os.getpid(), _PACKAGE_ROOT))]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        try:
            with theirs:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=os.environ | _ENVIRONMENT
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def call(self, task: Any, into: Sequence[Any]) -> Any:
        try:
            if self.unsent_job:
                _send(self.socket, self.unsent_job)
                self.unsent_job = None
            _send(self.socket, task)
            result = _receive(self.socket, into)
        except (EOFError, OSError):
            self.stop()
            code = self.process.returncode
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise PassingFault(
                f"A data worker (process {self.process.pid}) {cause}. If memory ran out, use fewer workers."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def serve() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=_leave_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    try:
        job = _receive(channel)
        while True:
            _send(channel, _outcome(job, _receive(channel)))
    except (EOFError, OSError):
        os._exit(0)


def _outcome(job: Callable[[Any], Any], task: Any) -> Any:
    try:
        return job(task)
    except (UserError, OSError) as error:
        return error
    except Exception:
        return RuntimeError(f"In a data worker:\n{traceback.format_exc()}")


def _leave_with_parent(parent: int) -> None:
    """A closed socket tells only a worker that is waiting on it."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _send(channel: socket.socket, value: Any) -> None:
    """Arrays follow the pickle as they lie in memory."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    sizes = [len(buffers), len(body), *(buffer.raw().nbytes for buffer in buffers)]
    channel.sendall(struct.pack(f"<{len(sizes)}Q", *sizes) + body)
    for buffer in buffers:
        channel.sendall(buffer.raw())


def _receive(channel: socket.socket, into: Sequence[Any] = ()) -> Any:
    def fill(target: Any) -> Any:
        view = memoryview(target).cast("B")
        while view:
            if not (received := channel.recv_into(view, 0, socket.MSG_WAITALL)):
                raise EOFError
            view = view[received:]
        return target

    count, length = struct.unpack("<QQ", fill(bytearray(16)))
    sizes = struct.unpack(f"<{count}Q", fill(bytearray(8 * count)))
    body = fill(bytearray(length))
    targets = into if into and count else map(bytearray, sizes)
    return pickle.loads(body, buffers=[fill(target) for target in targets])
