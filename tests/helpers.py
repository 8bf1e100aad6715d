"""Running distgan as users do."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
SHARED = REPOSITORY.parent / "shared"
HUB_DEFAULTS = {"HF_HUB_OFFLINE": 0, "HF_HUB_ETAG_TIMEOUT": 10}  # for a mock Hub, whatever the machine sets


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(ranks):
    """The words that go before `-m distgan …` or a script."""
    if ranks == 1:
        return [sys.executable]
    options = ["--multi_gpu", "--num_processes", str(ranks), "--main_process_port", str(free_port())]
    return [sys.executable, "-m", "accelerate.commands.launch", *options]


def environment_with(env):
    return os.environ | {"ACCELERATE_USE_CPU": "true"} | {key: str(value) for key, value in (env or {}).items()}


def run(command, env=None, cwd=None, ok=True):
    words = list(map(str, command))
    done = subprocess.run(words, env=environment_with(env), cwd=cwd, capture_output=True, text=True, timeout=900)
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def distgan(*words, ranks=1, env=None, cwd=None, ok=True):
    """In a process of its own, which is forked where that only spares it the imports."""
    from tests.cluster import warm

    if not warm.serves(environment_with(env)):
        return run([*launcher(ranks), "-m", "distgan", *words], env, cwd, ok)
    with tempfile.NamedTemporaryFile("r") as errors:
        command = warm.Command(*words, ranks=ranks, env=env, cwd=cwd or os.getcwd(), errors=errors.name)
        done = subprocess.CompletedProcess(words, command.wait(), command.output, errors.read())
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def refusal(*words, **options):
    """The message of a command that must fail cleanly."""
    message = distgan(*words, ok=False, **options).stderr
    assert "Traceback" not in message, message
    return message
