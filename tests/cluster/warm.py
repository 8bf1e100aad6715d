"""Real `distgan` processes that start at once, because they are forked from one that has done the imports.

Several ranks go through the real `accelerate launch`, which here forks its ranks where it would start Python anew.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import chdir, suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil

from tests.helpers import REPOSITORY, launcher

PATIENCE = 600
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["tests.cluster.preloaded"])
_IMPORTED_UNDER = os.environ | {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}


def serves(environment):
    """Whether a fork is as good as a new process. Libraries read some variables as they are imported."""
    names = {name for name, _ in environment.items() ^ _IMPORTED_UNDER.items()}
    return all(name.startswith(("DISTGAN_", "PYTEST_", "TORCHINDUCTOR_CACHE_DIR")) for name in names)


class Command:
    """`prelude` is Python that each rank runs first, to plant a fault. `cold` starts as from a shell.

    `output` has both streams, unless `errors` names a file for standard error.
    """

    def __init__(self, *words, ranks=1, prelude="", env=None, cold=False, cwd=REPOSITORY, errors=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environment = os.environ | {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
        environment |= {key: str(value) for key, value in (env or {}).items()}
        argv = [*launcher(ranks), "-m", "distgan", *map(str, words)]
        with mock.patch.dict(os.environ, _IMPORTED_UNDER, clear=True), chdir(REPOSITORY):
            forkserver.ensure_running()
        logs = self._log.name, errors or self._log.name
        self._process = _server.Process(target=_start, args=(argv, environment, prelude, logs, cold, cwd))
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def running(self):
        return self._process.is_alive()

    def wait(self):
        self._process.join(PATIENCE)
        if self.running:
            self.kill()
            raise AssertionError(f"The command did not end:\n{self.output}")
        return self._process.exitcode

    def until(self, condition, pause=0.02):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.running and time.monotonic() < deadline, self.output
            time.sleep(pause)
        return self

    def family(self):
        with suppress(psutil.NoSuchProcess):
            first = psutil.Process(self.pid)
            return [first, *first.children(recursive=True)]
        return []

    def kill(self):
        for process in self.family() if self.running else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()


def succeed(*words, **options):
    command = Command(*words, **options)
    assert command.wait() == 0, command.output
    return command.output


def fail(*words, **options):
    """The message of a command that must fail, in one process without a traceback."""
    command = Command(*words, **options)
    assert command.wait() != 0, command.output
    assert options.get("ranks", 1) > 1 or "Traceback" not in command.output, command.output
    return command.output


def _start(argv, environment, prelude, logs, cold, cwd):
    os.setsid()
    for stream, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.chdir(cwd)
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    multiprocessing.set_start_method("fork", force=True)
    if cold:
        os.execve(argv[0], argv, environment)
    if argv[2] == "distgan":
        _distgan(argv, environment, prelude)
        return
    from accelerate.commands import launch
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    SubprocessHandler._popen = lambda _, args, env: _Rank(args, env, prelude)
    os.environ.update(environment)
    sys.argv = argv[2:]
    launch.main()


def _distgan(argv, environment, prelude):
    from distgan.cli.app import main

    os.environ.clear()
    os.environ.update(environment)
    sys.argv = list(argv[argv.index("distgan") :])
    exec(prelude, {})
    main()


class _Rank:
    """As much of a Popen as the launcher uses."""

    returncode = None

    def __init__(self, argv, environment, prelude):
        self.pid = os.fork()
        if self.pid == 0:
            os._exit(self._run(argv, environment, prelude))

    def _run(self, argv, environment, prelude):
        import signal

        os.setsid()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        try:
            _distgan(argv, environment, prelude)
        except SystemExit as end:
            if isinstance(end.code, str):
                print(end.code, file=sys.stderr, flush=True)
            return int(bool(end.code))
        except BaseException:
            traceback.print_exc()
        return 1

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout=None):
        deadline = time.monotonic() + (timeout or PATIENCE)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("rank", timeout)
            time.sleep(0.02)
        return self.returncode
