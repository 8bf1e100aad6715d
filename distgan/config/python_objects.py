"""Objects that a caller of `distgan.train` passes. Each gets a name in the settings, as a plug-in in a file has."""

import dis
import functools
import hashlib
import itertools
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

PYTHON = "<python>:"
LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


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
    first = PYTHON + str(label or getattr(value, "__name__", type(value).__name__))
    numbered = (f"{first}_{number}" for number in itertools.count(2))
    name = next(name for name in itertools.chain([first], numbered) if name not in taken)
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
    elif isinstance(value, type | FunctionType) and not _is_users(value.__module__):
        yield value.__qualname__
    elif isinstance(value, type):
        parts = [*value.__bases__, *(part for part in vars(value).values() if isinstance(part, FunctionType))]
    elif isinstance(value, FunctionType):
        codes = list(_nested(value.__code__))
        yield from map(_instructions, codes)
        parts = [*_referred_to(value, codes), value.__defaults__ or ()]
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


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def _instructions(code: CodeType) -> str:
    constants = (each for each in code.co_consts if not isinstance(each, CodeType))
    ordered = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
    return f"{code.co_code.hex()} {code.co_names} {ordered}"


def _referred_to(function: FunctionType, codes: list[CodeType]) -> Iterator[Any]:
    """The numbers, functions and classes that it reads, also as `args.weight` or `config["weight"]`.

    What it writes, such as a counter, is no part of its formula.
    """
    steps = [step for code in codes for step in dis.get_instructions(code)]
    stores = (step for step in steps if step.opname.startswith("STORE_") and "FAST" not in step.opname)
    written = {step.argval for step in stores}  # None for an item of a dict
    words = dict.fromkeys(step.argval for step in steps if isinstance(step.argval, str) and step.argval not in written)
    cells = zip(function.__code__.co_freevars, map(_content, function.__closure__ or ()), strict=True)
    scope = function.__globals__ | dict(cells)
    found = [scope[word] for word in words if word in scope]
    for holder in found:  # grows
        entries = holder if isinstance(holder, dict) and None not in written else getattr(holder, "__dict__", {})
        if isinstance(holder, Number | FunctionType | type):
            yield holder
        elif not isinstance(holder, ModuleType) or _is_users(holder.__name__):
            inner = (entries[word] for word in words if word in entries)
            found += [each for each in inner if all(each is not known for known in found)]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_users(module: str) -> bool:
    package = str(module).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    if package in {*sys.stdlib_module_names, "distgan", "torch"}:  # the last two also from a checkout
        return False
    return package == "__main__" or LIBRARY_FOLDERS.isdisjoint(Path(file).parts)
