"""Compiling the step's passes, and replaying the whole step as a CUDA graph."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from distgan.errors import notify
from distgan.files import cache_root
from distgan.runtime.ranks import Runtime
from distgan.training.inputs import StepInputs
from distgan.training.step import Step

STEPS_BEFORE_CAPTURE = 2  # the compiler, cuDNN's search and NCCL all set themselves up on first use


def compiler_problem(device: torch.device) -> str | None:
    """Why nothing can be compiled here, if so."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_root() / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(cache_root() / "triton")
    try:
        torch.compile(_trial)(torch.ones(8, device=device))
    except Exception as error:  # a missing C++ compiler, header or Triton each raise their own
        return str(error).strip().splitlines()[0]
    return None


def _trial(x: torch.Tensor) -> torch.Tensor:
    return x * x + 1


def compile_step(step: Step, device: torch.device, deterministic: bool) -> None:
    options: dict[str, Any] = {"deterministic": deterministic}
    compiler = functools.partial(torch.compile, dynamic=False, options=options)
    step.game.compile(compiler)
    if device.type == "cuda":  # there each small kernel costs a launch; on a CPU they cost only compile time
        for learner in (step.g, step.d):
            learner.prepare_all = compiler(learner.prepare_all)


class GraphedStep:
    """Runs the step as it is a few times, then captures it and replays it on fixed input buffers."""

    def __init__(self, step: Step, runtime: Runtime) -> None:
        self.step, self.runtime = step, runtime
        self.stream = torch.cuda.Stream(runtime.device)
        self.buffers: StepInputs | None = None
        self.calls = {False: 0, True: 0}
        self.replays: dict[bool, Callable[[], None]] = {}

    def __call__(self, inputs: StepInputs, penalise: bool) -> None:
        if self.buffers is None:
            self.buffers = tree_map_only(torch.Tensor, torch.clone, inputs)
        for buffer, value in zip(tree_leaves(self.buffers), tree_leaves(inputs), strict=True):
            if value is not None:
                buffer.copy_(value)
        run = functools.partial(self.step, self.buffers, penalise)
        self.calls[penalise] += 1
        if self.calls[penalise] <= STEPS_BEFORE_CAPTURE:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                run()
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if penalise not in self.replays:
            self.replays[penalise] = self._capture(run)
        self.replays[penalise]()

    def _capture(self, run: Callable[[], None]) -> Callable[[], None]:
        graph, problem, stream = torch.cuda.CUDAGraph(), None, torch.cuda.current_stream()
        try:
            # Other threads load data and write checkpoints meanwhile.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                run()
        except RuntimeError as error:  # capturing computes nothing, so the training state is as it was
            problem = str(error).strip().splitlines()[0]
            torch.cuda.set_stream(stream)
        problems = [problem for problem in self.runtime.gather(problem) if problem]
        if not problems:
            return graph.replay
        if self.runtime.is_main and not self.replays:
            notify(f"The step cannot be captured as a CUDA graph, so it goes on without one: {problems[0]}")
        return run
