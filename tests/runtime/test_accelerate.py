"""Accelerate's flags, and Accelerators beside a user's own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import Accelerator
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.state import AcceleratorState, GradientState, is_initialized
from accelerate.utils.launch import prepare_simple_launcher_cmd_env

from distgan.config.loading import flatten, load_settings
from distgan.core.errors import UserError
from distgan.runtime.launch_flags import with_launch_flags
from distgan.runtime.ranks import Runtime, start_runtime

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@pytest.fixture(autouse=True)
def no_accelerator_yet(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(AcceleratorState, "_shared_state", {})
    monkeypatch.setattr(GradientState, "_shared_state", {})


@pytest.fixture
def launched(monkeypatch):
    """The settings under the environment that Accelerate's own code makes of some words."""

    def settings(words, *overrides):
        words = words.split() + ([] if ".py" in words else ["-m", "distgan"])
        arguments, *_ = _validate_launch_command(launch_command_parser().parse_args(words))
        for name, value in prepare_simple_launcher_cmd_env(arguments)[1].items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(
            "psutil.Process.cmdline", lambda _: ["/accelerate/python", "bin/accelerate", "launch", *words]
        )
        start_runtime(training=True)
        return flatten(
            with_launch_flags(load_settings("tiny", ["train.batch_size=32", "train.bn_group=8", *overrides]))
        )

    return settings


def product_dtype(context):
    with context:
        return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype


@pytest.mark.parametrize(
    "words, changes",
    [
        ("--dynamo_backend no --gradient_accumulation_steps 1", {}),
        ("--mixed_precision no", {"run.precision": "fp32"}),
        ("--cpu --mixed-precision=fp16", {"run.precision": "fp16"}),
        ("--dynamo_backend inductor", {"run.execution": "compiled"}),
        ("--gradient_accumulation_steps 2", {"train.micro_batch": 16}),
        ("--gradient_clipping 0.5", {"optim.clip": 0.5}),
        ("mine.py --mixed_precision no --use_fsdp --num_processes 3 --config_file absent", {}),
    ],
)
def test_flags_act(words, changes, launched):
    plain = flatten(load_settings("tiny", ["train.batch_size=32", "train.bn_group=8"]))
    assert launched(words) == plain | changes


@pytest.mark.parametrize(
    "words",
    [
        "--mixed_precision fp16",
        "--dynamo_backend eager",
        "--dynamo_mode max-autotune",
        "--gradient_accumulation_steps 8",
        "--gradient_accumulation_steps 2",
        "--gradient-clipping=-1",
        "--use_fsdp",
        "--zero_stage 2",
    ],
)
def test_flags_that_cannot_act_are_refused_by_name(words, launched):
    with pytest.raises(UserError, match="--" + words[2:].replace("=", " ").split()[0].replace("-", "_")):
        launched(words, "run.precision=bf16", "train.micro_batch=8")


def test_a_config_file_acts_unless_a_flag_overrules_it(launched, tmp_path):
    (config := tmp_path / "one.yaml").write_text("distributed_type: 'NO'\nmixed_precision: 'no'")
    assert launched(f"--config_file {config}")["run.precision"] == "fp32"
    assert launched(f"--config_file {config}", "run.precision=bf16")["run.precision"] == "bf16"
    assert launched(f"--config_file {config} --mixed_precision fp16")["run.precision"] == "fp16"
    config.write_text("distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2")
    with pytest.raises(UserError, match="asked for 2 processes"):
        launched(f"--config_file={config}")


def test_the_batch_script_leaves_the_precision_open(launched, monkeypatch):
    monkeypatch.setenv("DISTGAN_STOP_FILE", "absent")
    assert launched("--mixed_precision no")["run.precision"] == "auto"


@pytest.mark.parametrize("start", [start_runtime, lambda: Runtime(torch.device("cpu"))])
def test_several_precisions_in_one_process(start):
    runtimes = [start().with_precision(precision) for precision in DTYPES] * 50
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda each: product_dtype(each.autocast()), runtimes)) == [*DTYPES.values()] * 50
    with runtimes[0].autocast():
        assert not torch.is_autocast_cache_enabled()
    assert not is_initialized()


def test_a_script_s_plain_accelerator_leaves_the_precision_open():
    Accelerator()
    assert with_launch_flags(load_settings("tiny")).run.precision == "auto"


def test_a_script_s_accelerator_is_followed_and_left_as_it_is():
    own = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=3)
    assert with_launch_flags(load_settings("tiny")).run.precision == "bf16"
    assert with_launch_flags(load_settings("tiny", ["run.precision=fp16"])).run.precision == "fp16"
    assert product_dtype(start_runtime().with_precision("fp16").autocast()) == torch.float16
    assert product_dtype(own.autocast()) == torch.bfloat16
    assert (own.mixed_precision, own.gradient_accumulation_steps) == ("bf16", 3)
