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
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from distgan.errors import UserError

_BLOCKED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_SIZE = struct.Struct("<Q")
_START = "import sys; sys.path.append(sys.argv[3]); from distgan.data.workers import serve; serve()"
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # Else glibc hands each batch's memory back to the kernel, and the next one pays for it in page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


class WorkerDied(UserError):
    pass


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Calls `job(task)` in `count` processes, or with none in a thread of this one."""

    def __init__(self, job: Callable[[Any], Any], count: int) -> None:
        self.job, self.count = job, count
        self.threads = ThreadPoolExecutor(max(count, 1))
        self.processes = [_Process(job) for _ in range(count)]
        self.idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        for process in self.processes:
            self.idle.put(process)

    def submit(self, task: Any, into: Sequence[Any] = ()) -> Future[Any]:
        """With `into`, the job returns contiguous arrays like those, and they are received in place."""
        return self.threads.submit(self._call, task, into)

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Results in order. Takes tasks only a little ahead of them."""
        pending: deque[Future[Any]] = deque()
        for task in tasks:
            pending.append(self.submit(task))
            if len(pending) > 2 * self.count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for process in self.processes:
            process.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, task: Any, into: Sequence[Any]) -> Any:
        if not self.count:
            result = self.job(task)
            for target, array in zip(into, result if into else (), strict=True):
                target[...] = array
            return result
        process = self.idle.get()
        try:
            return process.call(task, into)
        finally:
            self.idle.put(process)


class _Process:
    def __init__(self, job: Callable[[Any], Any]) -> None:
        self.unsent_job: Callable[[Any], Any] | None = job
        self.socket, theirs = socket.socketpair()
        # -P: a file of the user's in the working directory must not stand in for a library.
        command = [
            sys.executable,
            "-P",
            "-c",
            _START,
            str(theirs.fileno()),
            str(os.getpid()),
            str(Path(__file__).parents[2]),
        ]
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
            raise WorkerDied(
                f"A data worker (process {self.process.pid}) {cause}. If memory ran out, use fewer workers."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.close()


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
    channel.sendall(b"".join(map(_SIZE.pack, sizes)) + body)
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

    count, length = struct.unpack("<QQ", fill(bytearray(2 * _SIZE.size)))
    sizes = struct.unpack(f"<{count}Q", fill(bytearray(count * _SIZE.size)))
    body = fill(bytearray(length))
    targets = into if into and count else map(bytearray, sizes)
    return pickle.loads(body, buffers=[fill(target) for target in targets])
