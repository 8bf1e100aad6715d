"""Capturing a CUDA graph, in a way that leaves the device usable if it fails."""

from collections.abc import Callable
from contextlib import suppress

import torch

from distgan.core.errors import first_line


def capture(work: Callable[[], None], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, str | None]:
    """The graph, and why it must not be replayed, if so."""
    graph, pool, index = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), stream.device.index
    outer, generator = torch.cuda.current_stream(), torch.cuda.default_generators[index]
    random_state = generator.clone_state()
    try:
        # Other threads load data and write checkpoints meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
    except RuntimeError as error:
        # A spoilt capture leaves the stream, and in torch 2.11 the random numbers and the allocator, in its hands.
        torch.cuda.set_stream(outer)
        generator.graphsafe_set_state(random_state)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(index, pool)
            torch._C._cuda_releasePool(index, pool)
        return graph, first_line(_first(error))
    return graph, None


def _first(error: BaseException) -> BaseException:
    """Each later error only says that the capture is spoilt."""
    return _first(error.__context__) if error.__context__ else error
