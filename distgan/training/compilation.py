"""Compiling the step's passes, and replaying the whole step as a CUDA graph."""

import functools
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from distgan.core.errors import notify
from distgan.runtime.compiler import compiled
from distgan.runtime.graphs import capture
from distgan.runtime.ranks import Runtime
from distgan.training.inputs import StepInputs
from distgan.training.step import Step

STEPS_BEFORE_CAPTURE = 2  # the compiler, cuDNN's search and NCCL all set themselves up on first use


def compile_step(step: Step, device: torch.device, deterministic: bool) -> None:
    compiler = functools.partial(compiled, device=device, deterministic=deterministic)
    step.game.compile(compiler)
    if device.type == "cuda":  # there each small kernel costs a launch; on a CPU they cost only compile time
        for learner in (step.g, step.d):
            learner.prepare_all = compiler(learner.prepare_all)  # type: ignore[method-assign]


class GraphedStep:
    """Runs the step as it is a few times, then captures it and replays it on fixed input buffers."""

    def __init__(self, step: Step, runtime: Runtime) -> None:
        self.step, self.runtime = step, runtime
        self.stream = torch.cuda.Stream(runtime.device)
        self.buffers: StepInputs | None = None
        self.calls = {False: 0, True: 0}
        self.replays: dict[bool, Callable[[], None]] = {}
        self.has_failed = False

    def __call__(self, inputs: StepInputs, penalise: bool) -> None:
        if self.buffers is None:
            self.buffers = tree_map_only(torch.Tensor, torch.clone, inputs)
        for buffer, value in zip(tree_leaves(self.buffers), tree_leaves(inputs), strict=True):
            if value is not None:
                buffer.copy_(value)
        run = functools.partial(self.step, self.buffers, penalise)
        self.calls[penalise] += 1
        if self.calls[penalise] <= STEPS_BEFORE_CAPTURE:
            return self._run_as_it_is(run)
        if penalise not in self.replays:
            self.replays[penalise] = self._capture(run)
        self.replays[penalise]()

    def _run_as_it_is(self, run: Callable[[], None]) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            run()
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self, run: Callable[[], None]) -> Callable[[], None]:
        graph, problem = capture(run, self.stream)
        problems = [problem for problem in self.runtime.gather(problem) if problem]
        if not problems:
            return graph.replay
        for learner in (self.step.g, self.step.d):  # capturing computes nothing, so the rest is as it was
            learner.forget()
        if self.runtime.is_main and not self.has_failed:
            notify(
                f"The step cannot be captured as a CUDA graph, so it goes on without one ({problems[0]}). "
                "The usual cause is code of your own that reads a value back or copies one from the CPU."
            )
        self.has_failed = True
        return functools.partial(self._run_as_it_is, run)
