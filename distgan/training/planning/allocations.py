"""When each tensor's memory is taken and given back, and what is left of that once the compiler fuses operations."""

import re
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The compiler leaves these to libraries, so their inputs and outputs are really in memory.
_LIBRARY_CALL = re.compile(r"convolution|attention|mm$|^_foreach|^_fused|^_?(fft|linalg)_")

Key = tuple[str, int]
"""An operation's name, and a tensor's turn among all that such operations make."""


@dataclass(eq=False)
class Allocation:
    nbytes: int
    sources: list["Allocation"]
    fused: bool
    """The compiler would compute it from its sources wherever it is needed, and never store it."""
    start: int
    last_use: int
    end: int | None = None
    """All three count operations. None where it outlived the recording."""
    convolved: int = 0
    """Its elements, if a convolution reads or writes it."""


class Allocations(TorchDispatchMode):
    """Records the new tensors of all operations, those of backward passes too."""

    def __init__(self) -> None:
        super().__init__()
        self.recorded: dict[Key, Allocation] = {}
        self.clock = 0
        self._live: dict[int, Allocation] = {}
        self._turns: Counter[str] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and importing the compiler would cost an eager run a second

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **(options or {}))
        if not operator.is_view:
            self._record(operator.overloadpacket.__name__, _storages((arguments, options)), _storages(result))
        return result

    def lifetimes(self, compiled: bool) -> dict[Key, tuple[int, int]]:
        """The first and the last operation during which each stored tensor takes memory."""
        ends = {each: self.clock if each.end is None else each.end for each in self.recorded.values()}
        if compiled:  # it frees a tensor after its last use, where Python waits for the last reference to go
            ends |= {each: each.last_use for each in ends}
            for allocation in reversed(ends):
                for source in allocation.sources if allocation.fused else ():
                    ends[source] = max(ends[source], ends[allocation])
        return {key: (each.start, ends[each]) for key, each in self.recorded.items() if not (compiled and each.fused)}

    def _record(self, name: str, inputs: dict[int, Tensor], outputs: dict[int, Tensor]) -> None:
        self.clock += 1
        sources = [self._live[place] for place in inputs if place in self._live]
        fuses = not _LIBRARY_CALL.search(name)
        for source in sources:
            source.fused &= fuses
            source.last_use = self.clock
        for place, tensor in outputs.items():
            if place not in inputs and place not in self._live:
                storage = tensor.untyped_storage()
                reduces = any(source.nbytes > 2 * storage.nbytes() for source in sources)
                allocation = Allocation(storage.nbytes(), sources, fuses and not reduces, self.clock, self.clock)
                self._turns[name] += 1
                self._live[place] = self.recorded[name, self._turns[name]] = allocation
                weakref.finalize(storage, self._free, place)
        for place, tensor in (inputs | outputs).items() if name.startswith("convolution") else ():
            if place in self._live:
                self._live[place].convolved = tensor.numel()

    def _free(self, place: int) -> None:
        self._live.pop(place).end = self.clock


def _storages(values: Any) -> dict[int, Tensor]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    return {id(tensor.untyped_storage()): tensor for tensor in tensors}
