"""This process among the others."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from distgan.core.errors import UserError, notify
from distgan.core.waits import waiting_for
from distgan.runtime.accelerators import autocast_of, new_accelerator
from distgan.runtime.groups import free_groups_at_exit
from distgan.runtime.launch_flags import launch_flags, refuse_unserved, training_flags
from distgan.runtime.precision import autocast

if TYPE_CHECKING:
    from accelerate import Accelerator

T = TypeVar("T")


@dataclass(frozen=True)
class Runtime:
    """`Runtime(device)` is a process on its own, whatever the launcher started."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    precision: str = "fp32"
    accelerator: Accelerator | None = field(default=None, compare=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def with_precision(self, precision: str) -> Runtime:
        """The same process, with bf16, fp16 or fp32 under `autocast`."""
        return replace(self, precision=precision, accelerator=self.accelerator and new_accelerator(precision))

    def autocast(self) -> AbstractContextManager[object]:
        return autocast_of(self.accelerator) if self.accelerator else autocast(self.device, self.precision)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor on `device` over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a contiguous tensor with the main rank's."""
        if self.world_size > 1:
            with waiting_for("ranks"):
                dist.broadcast(tensor, 0)

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """Like `sum`, in the background; call the result to wait."""
        if self.world_size == 1:
            return lambda: None
        return dist.all_reduce(tensor, async_op=True).wait

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with waiting_for("ranks"):
                dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def on_main(self, work: Callable[[], T]) -> T:
        """Do work on the main rank alone. All ranks get its result, or its error."""
        return self.on_each(lambda: work() if self.is_main else None)[0]  # type: ignore[return-value]

    def together(self, work: Callable[[], T]) -> T:
        """Like `on_each`, but each rank keeps its result to itself."""
        own: list[T] = []
        self.on_each(lambda: own.append(work()))
        return own[0]

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Do work without collectives on each rank and gather the results. One rank's user error is raised on all."""
        outcome: Any
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
        results = self.gather(outcome)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


def start_runtime(training: bool = False) -> Runtime:
    """Pick the device and join the other ranks, if a launcher started any."""
    flags, launched = launch_flags(), int(os.environ.get("WORLD_SIZE", 1))
    refuse_unserved(flags)
    if launched > 1:
        free_groups_at_exit()
    # Without the second part, several ranks on a machine with no GPU would each train alone.
    accelerator = new_accelerator(cpu="use_cpu" in flags or (launched > 1 and not torch.cuda.is_available()))
    if (joined := accelerator.num_processes) != launched:
        raise UserError(f"{launched} processes were launched, but {joined} joined. See `distgan doctor`.")
    if accelerator.is_main_process and not training and (idle := training_flags(flags)):
        notify(f"warning: only training follows Accelerate's {' and '.join(idle)}. Here the command's own options do.")
    device = torch.device("cpu") if accelerator.device.type == "cpu" else accelerator.device
    return Runtime(device, accelerator.process_index, joined, accelerator=accelerator)
