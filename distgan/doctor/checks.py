"""What `distgan doctor` tries. It downloads nothing, and changes only the compiler's cache."""

import os
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from distgan.config.batches import plan_batches
from distgan.config.settings import Settings
from distgan.core.errors import UserError, first_line
from distgan.core.files import cache_root, nearest_existing, weights_cache
from distgan.core.waits import repeating
from distgan.doctor.layers import layer_errors, tolerance
from distgan.runtime.precision import choose_precision
from distgan.runtime.ranks import Runtime, start_runtime

PATIENCE_SECONDS = 120
LOW_DISK_GB = 2


class Finding(NamedTuple):
    level: Literal["ok", "note", "STOP"]
    """A note limits what works here; STOP would end a run."""
    text: str


def examine(names: Sequence[str], settings: Settings | None) -> bool:
    """Print a line for each check, and for each rank that finds something else. False if a run would stop."""
    with _giving_up():
        runtime = start_runtime()
        runtime.barrier()
    stops = 0
    for name in (*names, "settings") if settings else names:
        findings = runtime.gather(_attempt(CHECKS[name], settings or Settings(), runtime))
        stops += any(finding.level == "STOP" for finding in findings)
        for finding in dict.fromkeys(findings) if runtime.is_main else ():
            where = f"rank {findings.index(finding)}: " if len(set(findings)) > 1 else ""
            print(f"{finding.level:<5}{name:<10}{where}{finding.text}", flush=True)
    if runtime.is_main:
        print(f"{stops} of these would stop a run." if stops else "Nothing here would stop a run.")
    return not stops


def _attempt(check: Callable[[Settings, Runtime], Finding], settings: Settings, runtime: Runtime) -> Finding:
    try:
        return check(settings, runtime)
    except (UserError, OSError, RuntimeError) as error:
        return Finding("STOP", " ".join(str(error).split())[:500])


def versions(settings: Settings, runtime: Runtime) -> Finding:
    packages = (f"{name} {metadata.version(name)}" for name in ("distgan", "torch", "accelerate"))
    return Finding("ok", f"{', '.join(packages)}, Python {platform.python_version()}")


def devices(settings: Settings, runtime: Runtime) -> Finding:
    device = runtime.device
    torch.ones(1, device=device).add(1).item()  # fails where this torch has no kernels for the card
    if device.type == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        text = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name(device)}, {free:.0f} of {total:.0f} GiB free"
        return Finding("ok", text) if free > total / 2 else Finding("note", f"{text}. Another job is using it.")
    if device.type == "mps":
        return Finding("ok", "Apple MPS")
    text = f"CPU, {torch.get_num_threads()} of {os.cpu_count()} threads"
    if not torch.cuda.is_available() and shutil.which("nvidia-smi") and "GPU 0" in _run(["nvidia-smi", "-L"]).stdout:
        cause = f"check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}"
        remedy = cause if torch.version.cuda else "install a CUDA build of torch"
        return Finding("note", f"{text}. There is a GPU that torch cannot use: {remedy}.")
    return Finding("ok", f"{text}; no GPU is in use")


def precision(settings: Settings, runtime: Runtime) -> Finding:
    chosen = choose_precision(settings.run.precision, runtime.device)
    for layer, error in layer_errors(runtime.device, chosen).items():
        if error > tolerance(layer):
            remedy = "Try another run.precision or another release of torch"
            return Finding("STOP", f"In {chosen}, the {layer} or its gradient is off by {error:.0%}. {remedy}.")
    return Finding("ok", f"{chosen}; each kind of layer and its gradient agree with float64 on the CPU")


def compiler(settings: Settings, runtime: Runtime) -> Finding:
    from distgan.runtime.compiler import compiler_problem

    if problem := compiler_problem(runtime.device):
        remedy = "Install a C++ compiler and Python's headers"
        return Finding("note", f"Runs will be eager, which is slower. {remedy}. ({problem[:200]})")
    return Finding("ok", "torch.compile works")


def storage(settings: Settings, runtime: Runtime) -> Finding:
    places = {"DISTGAN_CACHE": cache_root(), "run.dir": Path(settings.run.dir or ".").expanduser().absolute()}
    free = {}
    for setting, place in places.items():
        existing = nearest_existing(place)
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            return Finding("STOP", f"Cannot write in {place} ({error.strerror}). Set {setting} to another folder.")
        free[place] = shutil.disk_usage(existing).free / 1e9
    text = "; ".join(f"{size:,.0f} GB free for {place}" for place, size in free.items())
    return Finding("ok", text) if min(free.values()) > LOW_DISK_GB else Finding("note", f"{text}. That is little.")


def weights(settings: Settings, runtime: Runtime) -> Finding:
    from distgan.evaluation import downloads as known

    cached = weights_cache() / known.INCEPTION_URL.rpartition("/")[2]
    if not (os.environ.get(known.INCEPTION_VARIABLE) or cached.exists()):
        without = f"With no network here: {known.GET_INCEPTION}"
        return Finding("note", f"Inception's weights are not here yet; the first score downloads them. {without}")
    found = known.find_inception()
    if found.sha256 != known.INCEPTION_SHA256:
        return Finding("note", f"{found.path} is not the official Inception file (sha256 {found.sha256[:8]}).")
    return Finding("ok", f"the official Inception weights, {found.path}")


def slurm(settings: Settings, runtime: Runtime) -> Finding:
    if job := os.environ.get("SLURM_JOB_ID"):
        if not shutil.which("scontrol"):
            return Finding("note", f"SLURM job {job}, with no scontrol in reach; the batch script has to requeue it.")
        return Finding("ok", f"inside SLURM job {job}")
    missing = [tool for tool in ("sbatch", "srun", "scontrol", "sinfo") if not shutil.which(tool)]
    if missing:
        return Finding("note", f"No SLURM here ({missing[0]} is missing). Only `distgan submit` needs it.")
    done = _run(["sinfo", "--noheader", "--format", "%P %a"], seconds=10)
    if done.returncode:
        return Finding("note", f"SLURM does not answer, so `distgan submit` would fail: {_cause(done)}")
    partitions = [line.split()[0] for line in done.stdout.splitlines() if line.endswith(" up")]
    if not partitions:
        return Finding("note", "No SLURM partition is up, so a submitted job would wait.")
    return Finding("ok", f"SLURM answers; partitions: {', '.join(dict.fromkeys(partitions))}")


def ranks(settings: Settings, runtime: Runtime) -> Finding:
    if runtime.world_size == 1:
        return _trial_launch()
    count = runtime.world_size
    with _giving_up():
        total = runtime.sum(torch.full((2**22,), runtime.rank + 1.0, device=runtime.device))
        correct = bool((total == count * (count + 1) / 2).all())
        start = time.perf_counter()
        runtime.sum(total)[0].item()
        rate = total.nbytes / 1e9 / max(runtime.gather(time.perf_counter() - start))
        places = runtime.gather((socket.gethostname(), str(runtime.device), os.environ.get("CUDA_VISIBLE_DEVICES")))
        releases = set(runtime.gather((torch.__version__, metadata.version("distgan"))))
    if not correct:
        return Finding("STOP", "A sum over the ranks is wrong. Try NCCL_P2P_DISABLE=1, and tell your administrators.")
    if len(releases) > 1:
        return Finding("STOP", f"The ranks run different releases of torch and distgan: {releases}. Install the same.")
    machines = len({host for host, *_ in places})
    return Finding("ok", f"{count} ranks on {machines} machine(s) sum correctly, at {rate:.2g} GB/s")


def _trial_launch() -> Finding:
    """A rank for each GPU, or two on the CPU, started on this machine as users start them."""
    gpus = torch.cuda.device_count()
    options = f"--multi_gpu --num_processes {max(gpus, 2)} --num_machines 1 --machine_rank 0 --main_process_port 0"
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_ip", "127.0.0.1", *options.split()]
    environment = {} if gpus > 1 else {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    done = _run([*launcher, "-m", "distgan", "doctor", "--only", "ranks"], 2 * PATIENCE_SECONDS, environment)
    lines = [line.partition(" ranks ")[2].strip() for line in done.stdout.splitlines() if line[5:11] == "ranks "]
    if not done.returncode and lines:
        return Finding("ok", f"in a trial launch, {lines[0]}")
    cause = lines[0] if lines else _cause(done)
    return Finding("STOP" if gpus > 1 else "note", f"One process works, but a launch of several failed: {cause}")


def run_settings(settings: Settings, runtime: Runtime) -> Finding:
    from distgan.data.shards.manifest import check_data_present

    plan = plan_batches(settings.train, runtime.world_size)
    if not settings.data.path:
        return Finding("STOP", "No data is set. Add data.path=SHARDS, a folder that `distgan pack` wrote.")
    check_data_present(settings.data.path)
    return Finding("ok", f"the data is there, and each rank gets {plan.local} images a batch")


CHECKS = {check.__name__: check for check in (versions, devices, precision, compiler, storage, weights, slurm, ranks)}
CHECKS["settings"] = run_settings


def _run(command: list[str], seconds: int = 30, more: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    pipe, environment = subprocess.PIPE, os.environ | (more or {})
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment, text=True, errors="replace") as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            process.terminate()  # not kill: a launcher passes this on to its ranks
            return subprocess.CompletedProcess(command, 1, "", f"no answer in {seconds} s")
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    """The first error if one is marked, since a launcher's summary follows it."""
    lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    return next((line for line in lines if "error:" in line.lower()), lines[-1]).strip()[:300]


@contextmanager
def _giving_up() -> Iterator[None]:
    """Ranks that cannot reach each other would wait for hours, inside a call that no signal interrupts."""

    def give_up(cause: str) -> None:
        print(
            f"STOP ranks     Rank {os.environ.get('RANK', 0)} cannot reach the others ({cause}). Check that every "
            "machine has started, the main process's address and port, and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.",
            flush=True,
        )
        os._exit(1)

    try:
        with repeating(PATIENCE_SECONDS, lambda: give_up(f"no answer in {PATIENCE_SECONDS} s")):
            yield
    except RuntimeError as error:
        give_up(first_line(error)[:200])
