"""What `accelerate launch` was asked for, by a flag or a config file."""

import os
import re
from pathlib import Path
from typing import Any

import psutil

from distgan.config.batches import plan_batches
from distgan.config.loading import flatten, with_values
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.runtime.accelerators import scripts_precision

_LAUNCHER = r"accelerate(-launch|\.commands\.\w+)?|distgan\.runtime\.launcher"
_UNSERVED = {
    r"use_(fsdp|deepspeed|megatron_lm|parallelism_config)|(fsdp|deepspeed|megatron_lm|parallelism_config|offload)_\w+"
    r"|zero(_stage|3_\w+)": "distgan keeps whole networks on each device",
    r"fp8_\w+": "run.precision has no fp8",
    r"dynamo_(mode|use_\w+)": "run.execution decides how the step is compiled",
}
_DEFAULTS = ("", "no", "false", "none", "default")  # the launcher passes these on too
_IDLE = (("gradient_accumulation_steps", "1"), ("use_cpu", "0"))
_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
_SETTINGS = {
    "mixed_precision": "run.precision",
    "dynamo_backend": "run.execution",
    "gradient_accumulation_steps": "train.micro_batch",
    "gradient_clipping": "optim.clip",
}


def launch_flags() -> dict[str, str]:
    """Those that ask for something. The launcher passes on only some, and a `no` whether or not it was given."""
    variables = {name.lower(): value for name, value in os.environ.items() if name.startswith("ACCELERATE_")}
    passed_on = {name.removeprefix("accelerate_"): value for name, value in variables.items()}
    given = _launcher_arguments()
    flags = {flag: str(value).lower() for flag, value in (passed_on | given).items()}
    flags = {flag: value for flag, value in flags.items() if value not in _DEFAULTS and (flag, value) not in _IDLE}
    # Our batch script, which sets the variable, gives `no` only to overrule the config file in the user's home.
    if given.get("mixed_precision") == "no" and "DISTGAN_STOP_FILE" not in os.environ:
        flags["mixed_precision"] = "no"
    return flags


def refuse_unserved(flags: dict[str, str]) -> None:
    """A flag that nothing would follow, or processes that would each work alone."""
    for flag in flags:
        for pattern, reason in _UNSERVED.items():
            if re.fullmatch(pattern, flag):
                raise UserError(f"Accelerate's --{flag} cannot apply: {reason}. Take it off the command or its config.")
    if "WORLD_SIZE" in os.environ:
        return
    remedy = "Use `accelerate launch --multi_gpu --num_processes N -m distgan …`, which serves CPUs too"
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise UserError(f"srun started several tasks that know nothing of each other. {remedy}, or `distgan submit`.")
    if (asked := flags.get("num_processes", "1")) != "1":
        raise UserError(f"Accelerate was asked for {asked} processes and started one. {remedy}.")


def training_flags(flags: dict[str, str]) -> list[str]:
    """Those that only training follows."""
    return [f"--{flag}" for flag in _SETTINGS if flags.get(flag, "no") != "no"]


def with_launch_flags(settings: Settings) -> Settings:
    """A flag decides a setting that is open, and must agree with any other. A script's Accelerator only decides."""
    flags = launch_flags()
    for flag in filter(flags.__contains__, _SETTINGS):
        key = _SETTINGS[flag]
        try:
            served, current = _values_for(flag, flags[flag], settings), flatten(settings).get(key)
            if current in ("auto", None, 0):
                settings = with_values(settings, {key: served[0]})
            elif current not in served and flags[flag] != "no":  # which most config files say, unasked
                raise UserError(f"It contradicts {key}={current}. Drop one of the two.")
        except (UserError, ValueError) as error:
            raise UserError(f"Accelerate's --{flag} {flags[flag]} cannot apply. {error}") from None
    if settings.run.precision == "auto" and (own := scripts_precision()) != "no":
        if own not in _PRECISIONS:
            raise UserError(
                f"This script's Accelerator has mixed_precision={own}, which distgan lacks. Set run.precision."
            )
        settings = with_values(settings, {"run.precision": _PRECISIONS[own]})
        if os.environ.get("RANK", "0") == "0":
            notify(f"Training in {_PRECISIONS[own]}, like this script's Accelerator. run.precision overrules that.")
    return settings


def _values_for(flag: str, asked: str, settings: Settings) -> list[Any]:
    """Of the flag's setting, those that do as it asks."""
    if flag == "gradient_clipping":
        return [float(asked)]
    if flag == "gradient_accumulation_steps":
        whole = settings.train.model_copy(update={"micro_batch": None})
        plan = plan_batches(whole, int(os.environ.get("WORLD_SIZE", 1)))
        micro_for = {plan.local // micro: micro for micro in plan.micro_choices()}
        if int(asked) not in micro_for:
            raise UserError(
                f"The {plan.local} samples of a process, in whole BN groups of {plan.bn_group}, make one of "
                f"{list(micro_for)} passes. Use one of those, or lower train.bn_group, which changes the recipe."
            )
        return [micro_for[int(asked)]]
    if flag == "mixed_precision" and asked in _PRECISIONS:
        return [_PRECISIONS[asked]]
    if asked == "inductor":
        return ["compiled", "graph"]
    raise UserError(f"Use {'inductor' if flag == 'dynamo_backend' else 'bf16, fp16 or no'}.")


def _launcher_arguments() -> dict[str, Any]:
    """From the command line and the config file of the launcher that started this process, read as it reads them."""
    parent = psutil.Process().parent()
    words = parent.cmdline() if parent else []
    start = next((place for place, word in enumerate(words[:4]) if re.fullmatch(_LAUNCHER, Path(word).name)), None)
    if start is None:
        return {}
    from accelerate.commands.config import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    words = words[start + 1 :]
    parsed = launch_command_parser().parse_args(words[words[0] == "launch" :])
    given = {flag: getattr(parsed, flag) for flag in parsed.nondefault}
    if parsed.config_file or (os.path.isfile(default_config_file) and not parsed.cpu):
        config = load_config_from_file(os.path.join(parent.cwd(), parsed.config_file or default_config_file))
        return {key: getattr(config, key) for key in ("mixed_precision", "num_processes", "use_cpu")} | given
    return given
