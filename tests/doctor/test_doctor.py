import os
import sys

import pytest
import torch

from distgan.config.loading import load_settings
from distgan.doctor import checks
from distgan.models import layers
from distgan.runtime.ranks import Runtime
from tests.helpers import distgan, free_port, run


def finding(name, *overrides):
    return checks._attempt(checks.CHECKS[name], load_settings("tiny", overrides), Runtime(torch.device("cpu")))


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The only programs on the PATH are those that the test writes."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)

    def write(script, *names):
        for name in names:
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)

    return write


def test_a_machine_with_no_slurm_compiler_or_weights_can_still_train(tmp_path, tools):
    environment = {"DISTGAN_CACHE": tmp_path / "cache", "DISTGAN_INCEPTION_WEIGHTS": "", "CXX": tmp_path / "none"}
    *lines, verdict = distgan("doctor", env=environment, cwd=tmp_path).stdout.splitlines()
    levels = {line.split()[1]: line.split()[0] for line in lines}
    assert [name for name, level in levels.items() if level != "ok"] == ["compiler", "weights", "slurm"]
    assert len(levels) == 8 and "2 ranks" in lines[-1] and verdict == "Nothing here would stop a run."


def test_what_would_stop_a_run_fails_the_command(tmp_path):
    (tmp_path / "weights.pth").write_bytes(b"PK cut short")
    environment = {"DISTGAN_INCEPTION_WEIGHTS": tmp_path / "weights.pth"}
    words = ["doctor", "tiny", f"data.path={tmp_path}/missing", "--only", "weights"]
    weights, settings, verdict = distgan(*words, env=environment, ok=False).stdout.splitlines()
    assert weights.startswith("STOP") and "truncated" in weights
    assert settings.startswith("STOP") and "missing" in settings and verdict.startswith("2 of these")


@pytest.mark.parametrize(
    ("script", "level", "words"),
    [
        ("echo 'gpu* up'; echo 'old down'", "ok", "partitions: gpu*"),
        ("echo 'old down'", "note", "No SLURM partition is up"),
        ("echo 'sinfo: error: Unable to contact controller' >&2; exit 1", "note", "Unable to contact"),
    ],
)
def test_slurm(tools, script, level, words):
    tools(script, "sbatch", "srun", "scontrol", "sinfo")
    assert finding("slurm").level == level and words in finding("slurm").text


def test_a_gpu_that_torch_cannot_use(tools, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tools("echo 'GPU 0: NVIDIA H100'", "nvidia-smi")
    assert "torch cannot use" in finding("devices").text


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gradient_kernel_that_is_off_by_a_pixel_is_found(precision, monkeypatch):
    assert finding("precision", f"run.precision={precision}").level == "ok"
    right = layers._Box.backward

    def shifted(context, gradient):
        return right(context, gradient if gradient.dtype == torch.float64 else gradient.roll(1, 3))

    monkeypatch.setattr(layers._Box, "backward", staticmethod(shifted))
    found = finding("precision", f"run.precision={precision}")
    assert found.level == "STOP" and "3×3 convolution" in found.text


def test_a_run_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    found = finding("storage", f"run.dir={tmp_path}/file/run")
    assert found.level == "STOP" and "run.dir" in found.text and os.listdir(tmp_path) == ["file"]


def test_a_rank_whose_partner_never_comes_gives_up():
    script = "from distgan.doctor import checks; checks.PATIENCE_SECONDS = 2; checks.examine(['ranks'], None)"
    job = {"WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert "Rank 0 cannot reach the others" in run([sys.executable, "-c", script], job, ok=False).stdout
