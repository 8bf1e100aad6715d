"""Samples that are treated together, as by batch normalisation, on one rank or across neighbouring ranks."""

import atexit
import functools
import gc
import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distgan.core.errors import ended_in_error
from distgan.core.waits import repeating

LEAVING_SECONDS = 60


@dataclass(frozen=True)
class BatchGroup:
    """Each run of `share` samples on this rank forms a group, together with the same run on `ranks` - 1 others."""

    share: int
    ranks: int = 1

    def mean(self, values: Tensor) -> Tensor:
        """For each sample, the mean of `values` over its group."""
        grouped = values.unflatten(0, (-1, self.share))
        means = grouped.mean(1, keepdim=True)
        if self.ranks > 1:
            means = _sum_over_ranks(means, self.ranks) / self.ranks
        return means.expand_as(grouped).flatten(0, 1)

    def members(self, values: Tensor) -> Tensor:
        """The values of whole groups: (groups, share × ranks, …)."""
        grouped = values.unflatten(0, (-1, self.share))
        if self.ranks == 1:
            return grouped
        place = dist.get_rank() % self.ranks
        slots = [grouped if slot == place else torch.zeros_like(grouped) for slot in range(self.ranks)]
        return _sum_over_ranks(torch.cat(slots, 1), self.ranks)


@functools.cache
def neighbours(ranks: int) -> Any:
    """The process group of this rank's run of `ranks` ranks. The first call is collective."""
    return dist.new_subgroups(ranks)[0]


@functools.cache
def free_groups_at_exit() -> None:
    """Call before the ranks meet.

    A group's threads end only when nothing refers to it, and one that frees a tensor during Python's shutdown aborts
    the process.
    """
    import torch.distributed.nn  # noqa: F401  (imported later, it would keep the world group as a default argument)

    atexit.register(_free_groups)


def _free_groups() -> None:
    def leave() -> None:
        sys.stdout.flush()
        os._exit(1)

    # After an error the other ranks may wait for this one, and NCCL for them. The launcher ends them once it has left.
    failed = dist.is_initialized() and ended_in_error()
    if failed and dist.get_backend() == "nccl":
        leave()
    with repeating(LEAVING_SECONDS, leave) if failed else nullcontext():
        neighbours.cache_clear()
        gc.collect()  # NCCL waits for each CUDA graph that uses it to be freed
        if dist.is_initialized():
            dist.destroy_process_group()


# As an operator, the collective is differentiable, runs on any backend and stays inside a compiled graph.
@torch.library.custom_op("distgan::sum_over_ranks", mutates_args=())
def _sum_over_ranks(values: Tensor, ranks: int) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=neighbours(ranks))
    return total


_sum_over_ranks.register_fake(lambda values, ranks: values.new_empty(values.shape))
_sum_over_ranks.register_autograd(
    lambda context, gradient: (_sum_over_ranks(gradient, context.ranks), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "ranks", inputs[1]),
)
