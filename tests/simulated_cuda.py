"""`python -m tests.simulated_cuda ARGUMENTS` is `distgan ARGUMENTS` on a stand-in for a CUDA device.

The CPU computes, but the program sees `cuda:0`, takes its CUDA branches, and fails as it would there if it mixes
devices or hands NumPy or NCCL a tensor from the wrong one. Kernels, streams, graphs and the compiler are not simulated.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, MEMORY = torch.device("cuda", 0), 8 * 2**30
PLACE = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
}
CROSSING = {Tensor.copy_, Tensor.data.__set__, torch._has_compatible_shallow_copy_type}
INDEXING = {Tensor.__getitem__, Tensor.__setitem__}


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and torch._C._has_storage(leaf)]


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "on_device")


def placed(result, on_device):
    for tensor in tensors_in(result) if on_device else ():
        tensor.untyped_storage().on_device = True
    return result


def moved(tensor, on_device):
    return tensor if is_on_device(tensor) == on_device else placed(tensor.clone(), on_device)


def to(tensor, *arguments, copy=False, **options):
    device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **options)
    on_device = device.type == "cuda" if device else is_on_device(tensor)
    if arguments and isinstance(arguments[0], Tensor):
        on_device = is_on_device(arguments[0])
    device = None if on_device else device
    return placed(moved(tensor, on_device).to(device, dtype, copy=copy, memory_format=layout), on_device)


class Generator(torch.Generator):
    device = None

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = torch.device(device)


class SimulatedCuda(TorchFunctionMode):
    """A tensor is on the device if its storage is marked so."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        tensors = tensors_in((arguments, options))
        on_device = any(map(is_on_device, tensors))
        if function in PLACE and on_device:
            return PLACE[function]
        if function is Tensor.to:
            return to(*arguments, **options)
        if function in (Tensor.cpu, Tensor.cuda):
            return moved(arguments[0], function is Tensor.cuda)
        if function in CROSSING:
            return function(*arguments, **options)

        target = torch.device(options["device"]).type if options.get("device") else None
        if options.pop("pin_memory", False) or function is Tensor.pin_memory:
            assert not (target == "cuda" if target else on_device), "only CPU tensors can be pinned"
            if function is Tensor.pin_memory:
                return arguments[0].clone()
        if function in (Tensor.numpy, Tensor.__array__):
            assert not on_device, "NumPy cannot read a CUDA tensor"
        if function in (dist.all_reduce, dist.broadcast):
            assert on_device, "NCCL takes no CPU tensor"
        if options.get("generator"):
            fills_device = target == "cuda" if target else on_device
            assert (options["generator"].device.type == "cuda") == fills_device, "the generator is on another device"
        if on_device and not (function in INDEXING and is_on_device(arguments[0])):
            assert all(is_on_device(each) or not each.ndim for each in tensors), f"{function} mixes devices"
        if function is torch.cudnn_convolution_relu:
            return placed(F.conv2d(*arguments).relu(), True)
        if target == "cuda":
            options["device"] = "cpu"
        result = function(*arguments, **options)
        if target and function is torch.as_tensor:
            return moved(result, target == "cuda")
        return placed(result, target == "cuda" if target else on_device)


def simulate():
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "simulated",
        "get_device_properties": SimpleNamespace(total_memory=MEMORY),
        "mem_get_info": (MEMORY, MEMORY),
        "max_memory_reserved": MEMORY,
        "max_memory_allocated": MEMORY,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "device": nullcontext(),
    }
    for name in ("set_device", "synchronize", "empty_cache", "Event", "set_rng_state", *answers):
        setattr(torch.cuda, name, Mock(return_value=answers.get(name, Mock())))
    autocast, autocasting, join = torch.autocast.__init__, torch.is_autocast_enabled, dist.init_process_group
    torch.is_autocast_enabled = lambda *_: autocasting("cpu")
    torch.autocast.__init__ = lambda self, device_type, *more, **options: autocast(self, "cpu", *more, **options)
    dist.init_process_group = lambda backend, **options: join("gloo", **options)
    torch.Generator = Generator
    SimulatedCuda().__enter__()


if __name__ == "__main__":
    from distgan.cli.app import main

    simulate()
    main()
