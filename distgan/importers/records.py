"""Plain pickles of modules, read as data. Nothing that a file names is imported or called."""

import io
import math
import pickletools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

MOST_OPERATIONS = 1_000_000  # about fifteen times those of the largest published model
MOST_MODULES = 10_000

_STORAGES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
}
_INERT = re.compile(
    r"torch\.(nn\.modules\.\w+\.[A-Z]\w+|b?float(16|32|64))|numpy\.(dtype|_?core\.multiarray\.scalar)"
    r"|(builtins|__builtin__)\.set"
)
_LITERAL = re.compile(r"(SHORT_)?BIN(INT|FLOAT|UNICODE|BYTES)\d?|LONG1")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class Foreign(Exception):
    """The pickle names a class or function that has no place in it."""


class Name(NamedTuple):
    text: str


@dataclass(eq=False, repr=False)
class Record:
    """Stands for an object: the name of its class, and its attributes."""

    kind: str
    state: Any = None


def read_records(stream: IO[bytes], classes: str = "") -> Any:
    """Dicts, lists, numbers, text and tensors, with a `Record` for each instance of torch's modules and of `classes`.

    Python's own unpickler would reserve whatever sizes a file claims, and hash keys of any depth.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(start: int) -> list[Any]:
        taken, stack[start:] = stack[start:], []
        return taken

    for count, (operation, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MOST_OPERATIONS:
            raise ValueError(f"it has more than {MOST_OPERATIONS:,} entries")
        match code := operation.name:
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])  # type: ignore[index]
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":
                pass
            case "MARK":
                marks.append(len(stack))
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(marks.pop() if code == "TUPLE" else -int(code[-1]))))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = take(-1 if code == "APPEND" else marks.pop())
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = take(-2 if code == "SETITEM" else marks.pop())
                dict.update(stack[-1], zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL" | "INST" | "STACK_GLOBAL":
                name = ".".join(str(argument).split() if argument else take(-2))
                if not (
                    name in _BUILDERS or name in _STORAGES or _INERT.fullmatch(name) or re.fullmatch(classes, name)
                ):
                    raise Foreign(name)
                stack.append(Name(name))
            case "REDUCE" | "NEWOBJ":
                (name,), arguments = take(-2)
                stack.append(_BUILDERS[name](*arguments) if name in _BUILDERS else Record(name))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Record):
                    stack[-1].state = state
            case _ if code in _CONSTANTS or _LITERAL.fullmatch(code):
                stack.append(_CONSTANTS.get(code, argument))
            case _:
                raise ValueError(f"it uses the instruction {code}")
    return stack.pop()


def state_dict(module: Record) -> dict[str, Tensor]:
    """As the module itself would give it."""
    tensors: dict[str, Tensor] = {}
    for count, (prefix, each) in enumerate(_modules(module, "")):
        if count > MOST_MODULES:
            raise ValueError(f"it has more than {MOST_MODULES:,} modules")
        own = each.state["_parameters"] | each.state["_buffers"]
        tensors |= {prefix + name: value for name, value in own.items() if isinstance(value, Tensor)}
    held = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors.values()}
    if sum(tensor.nbytes for tensor in tensors.values()) > 2 * sum(held.values()):
        raise ValueError("its tensors claim more numbers than it holds")
    return tensors


def _modules(module: Record, prefix: str) -> Iterator[tuple[str, Record]]:
    yield prefix, module
    for name, child in module.state["_modules"].items():
        yield from _modules(child, f"{prefix}{name}.")


def _key(key: object) -> object:
    if not isinstance(key, str | int):
        raise ValueError("a key is neither text nor a number")
    return key


def _storage(saved: bytes) -> Tensor:
    """torch's old format: five pickles, of which the fourth describes the numbers, then their count and the numbers."""
    stream = io.BytesIO(saved)
    _, (kind,), _, _, count, *_ = [read_records(stream) for _ in range(5)][3]
    with warnings.catch_warnings(action="ignore"):  # that bytes cannot be written to
        return torch.frombuffer(saved, dtype=_STORAGES[kind], count=count, offset=stream.tell() + 8)


def _tensor(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> Tensor:
    tensor = Tensor.as_strided(storage, shape, strides, offset)
    if math.prod(tensor.shape) > storage.numel():
        raise ValueError("a tensor claims more numbers than it holds")
    return tensor


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda: {},
    "dnnlib.util.EasyDict": lambda: {},
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # bytes, in protocol 2
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}
