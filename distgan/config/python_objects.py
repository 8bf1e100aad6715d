"""Objects that a caller of `distgan.train` passes. Each gets a name in the settings, as a plug-in in a file has."""

import functools
import hashlib
import re
import sys
import sysconfig
import weakref
from collections.abc import Iterator, Mapping
from numbers import Number
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

PYTHON = "<python>:"
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Provided(NamedTuple):
    value: Any
    digest: str


provided: dict[str, Provided] = {}
_first_seen: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def provide(value: Any, taken: set[str], label: str | None = None) -> Any:
    """`value` with names in place of its objects, which this process then knows by them. Text stays as it is."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: provide(item, taken, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [provide(item, taken) for item in value]
    name = first = PYTHON + str(label or getattr(value, "__name__", type(value).__name__))
    while name in taken:
        name = f"{first}_{sum(other.startswith(first) for other in taken) + 1}"
    taken.add(name)
    provided[name] = Provided(value, object_digest(value))
    return name


def object_digest(value: Any) -> str:
    """Of the user's code behind an object, its layers, and the numbers that it holds or refers to. Not of weights."""
    described = "\n".join(_describe(value, set()))
    return hashlib.blake2b(re.sub(r" at 0x\w+", "", described).encode(), digest_size=8).hexdigest()


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, Number):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: list[Any] = []
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, type | FunctionType) and not _is_users(value):
        yield value.__qualname__
    elif isinstance(value, type):
        parts = [*value.__bases__, *(part for part in vars(value).values() if isinstance(part, FunctionType))]
    elif isinstance(value, FunctionType):
        names: list[str] = []
        yield from _instructions(value.__code__, names)
        used = [*map(_content, value.__closure__ or ()), *map(value.__globals__.get, names)]
        # Other objects that a function mentions, such as a list that it fills, are no part of its formula.
        formula = (part for part in used if isinstance(part, Number | FunctionType | type))
        parts = [*formula, value.__defaults__ or ()]
    elif hasattr(value, "__dict__"):
        layers = list(value.modules()) if hasattr(value, "named_modules") else [value]
        yield from _as_first_seen(value, layers)
        parts = [type(layer) for layer in layers]
    for part in parts:
        yield from _describe(part, seen)


def _as_first_seen(value: Any, layers: list[Any]) -> list[str]:
    """Training may change an object's numbers, such as a counter. It is the same object for that."""
    holders = [*map(vars, layers), *getattr(value, "param_groups", ())]
    items = (item for held in holders for item in held.items() if item[0] != "training")
    numbers = [f"{key}={item}" for key, item in items if _is_numeric(item)]
    try:
        return _first_seen.setdefault(value, numbers)
    except TypeError:  # such as a dataclass, which has no hash
        return numbers


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else isinstance(value, Number)


def _instructions(code: CodeType, names: list[str]) -> Iterator[str]:
    names += code.co_names
    yield f"{code.co_code.hex()} {code.co_names}"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant, names)
        else:
            yield repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_users(definition: type | FunctionType) -> bool:
    package = str(definition.__module__).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in {*sys.stdlib_module_names, "distgan"} and (
        package == "__main__" or not file.startswith(_LIBRARIES)
    )
