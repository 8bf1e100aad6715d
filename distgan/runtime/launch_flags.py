"""What `accelerate launch` was asked for, by a flag or a config file."""

import os
import re
from pathlib import Path

import psutil
import yaml

from distgan.config.loading import with_values
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify

_UNSERVED = {
    r"use_(fsdp|deepspeed|megatron_lm|parallelism_config)|(fsdp|deepspeed|megatron_lm|parallelism_config|offload)_\w+"
    r"|zero(_stage|3_\w+)": "distgan keeps whole networks on each device",
    "gradient_accumulation_steps": "train.batch_size is the whole batch, and train.micro_batch the size of a pass",
    "gradient_clipping": "distgan clips no gradients",
    r"fp8_\w+": "run.precision has no fp8",
    r"dynamo_(mode|use_\w+)": "run.execution decides how the step is compiled",
}
_DEFAULTS = ("", "no", "false", "none", "default")  # the launcher passes these on too
# For each flag, the setting that it stands for, and the values of that which serve each of its own.
_SERVED: dict[str, tuple[str, dict[str, tuple[str, ...]]]] = {
    "mixed_precision": ("run.precision", {"bf16": ("bf16",), "fp16": ("fp16",)}),
    "dynamo_backend": ("run.execution", {"inductor": ("compiled", "graph")}),
}


def launcher_arguments() -> dict[str, str]:
    """The flags on the launcher's command line, if a launcher started this process."""
    parent = psutil.Process().parent()
    words = parent.cmdline() if parent else []
    if not any("accelerate" in word or "distgan.runtime.launcher" in word for word in words[:3]):
        return {}
    arguments = {}
    for word, following in zip(words, [*words[1:], "-"], strict=True):
        if word.startswith("--"):
            flag, _, value = word[2:].partition("=")
            arguments[flag.replace("-", "_")] = value or ("true" if following.startswith("-") else following)
    if "config_file" in arguments:
        config = yaml.safe_load(Path(arguments["config_file"]).read_bytes())
        arguments.setdefault("num_processes", str(config.get("num_processes", 1)))
    return arguments


def refuse_unserved_flags() -> None:
    # Without DeepSpeed or FSDP, the launcher drops their flags and passes nothing on.
    for flag, value in (_passed_on() | launcher_arguments()).items():
        idle = value.lower() in _DEFAULTS or (flag, value) == ("gradient_accumulation_steps", "1")
        for pattern, reason in _UNSERVED.items():
            if re.fullmatch(pattern, flag) and not idle:
                raise UserError(f"Accelerate's --{flag} cannot apply: {reason}. Take it off the command or its config.")


def training_flags() -> list[str]:
    """Those that were given and that only training follows."""
    return [f"--{flag}" for flag in _SERVED if flag in _passed_on()]


def with_launch_flags(settings: Settings) -> Settings:
    """A flag decides a setting that is `auto`, and must agree with any other."""
    # Scripts, ours too, give `no` only to overrule a config file, so it cannot stand for fp32.
    typed = launcher_arguments() if os.environ.get("RANK", "0") == "0" and "SLURM_JOB_ID" not in os.environ else {}
    if typed.get("mixed_precision") == "no" and settings.run.precision != "fp32":
        notify("Accelerate's --mixed_precision no leaves the choice to run.precision. For float32, set that to fp32.")
    for flag, (key, served) in _SERVED.items():
        if not (asked := _passed_on().get(flag)):
            continue
        current = getattr(settings.run, key.removeprefix("run."))
        if asked not in served:
            raise UserError(f"Accelerate's --{flag} {asked} is not supported. Use {' or '.join(served)}, or set {key}.")
        if current == "auto":
            settings = with_values(settings, {key: served[asked][0]})
        elif current not in served[asked]:
            raise UserError(
                f"Accelerate's --{flag} {asked} contradicts {key}={current}. Set {key}=auto, or drop the flag."
            )
    return settings


def _passed_on() -> dict[str, str]:
    """From flags and config files alike."""
    variables = {name.lower(): value.lower() for name, value in os.environ.items() if name.startswith("ACCELERATE_")}
    return {name.removeprefix("accelerate_"): value for name, value in variables.items() if value not in _DEFAULTS}
