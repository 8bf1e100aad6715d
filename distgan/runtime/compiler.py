"""torch.compile, with its cache and its options."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from distgan.core.errors import first_line, notify
from distgan.core.files import cache_root


def compiler_problem(device: torch.device) -> str | None:
    """Why nothing can be compiled here, if so."""
    _keep_the_cache()
    try:
        torch.compile(_trial)(torch.ones(8, device=device))
    except Exception as error:  # a missing C++ compiler, header or Triton each raise their own
        return first_line(error)
    return None


def compiled(
    function: Callable, device: torch.device, deterministic: bool = False, fullgraph: bool = False
) -> Callable:
    """For fixed shapes. On CUDA, kernels that do not depend on each other share a launch."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._functorch import config

    from distgan.runtime.graph_passes import Corrections, PythonRandom

    _keep_the_cache()
    # By default the gradient is traced under autocast, which would round that of the float32 layers to 16 bits.
    config.backward_pass_autocast = "off"
    compile_with = functools.partial(torch.compile, function, dynamic=False, fullgraph=fullgraph)
    options: dict[str, Any] = {
        "deterministic": deterministic,
        "joint_custom_post_pass": Corrections(device.type == "cpu"),
    }
    plain = compile_with(options=options)
    if device.type != "cuda":
        return plain
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # the linear layers are in float32 on purpose
    config.force_non_lazy_backward_lowering = True  # so that it fails below, and not halfway through an update
    current = compile_with(options=options | {"combo_kernels": True})

    def call(*arguments: Any) -> Any:
        nonlocal current
        try:
            return current(*arguments)
        except BackendCompilerFailed as error:  # torch calls combined kernels experimental
            if current is plain or isinstance(error.inner_exception, PythonRandom):
                raise
            notify(f"The compiler cannot combine some kernels, so they are launched one by one: {first_line(error)}")
            current = plain
            return plain(*arguments)

    return call


def _keep_the_cache() -> None:
    """Where it outlasts a job, unless the user chose a place. Triton's lies inside it, with the same exception."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing the compiler sets the variable to its default.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_root() / "inductor")


def _trial(x: torch.Tensor) -> torch.Tensor:
    return x * x + 1
