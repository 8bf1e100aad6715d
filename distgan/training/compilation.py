"""Compiling the step's passes, and replaying the whole step as a CUDA graph."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map_only

from distgan.config.plugin_code import plugin_names
from distgan.core.errors import first_line, notify
from distgan.objectives.objective import Objective
from distgan.objectives.terms import FunctionTerm
from distgan.runtime.compiler import compiled
from distgan.runtime.graphs import capture
from distgan.runtime.randomness import host_state
from distgan.runtime.ranks import Runtime
from distgan.training.inputs import StepInputs
from distgan.training.networks import own_buffers
from distgan.training.step import Step

STEPS_BEFORE_CAPTURE = 2  # the compiler, cuDNN's search and NCCL all set themselves up on first use


def compile_step(step: Step, runtime: Runtime, compiler: Callable | None = None) -> None:
    """Each term is compiled apart from the networks, so one that cannot be costs no more than its own time."""
    objective = step.objective
    deterministic = objective.settings.run.deterministic
    compiler = compiler or functools.partial(compiled, device=runtime.device, deterministic=deterministic)
    said: set[str] = set()

    def or_eagerly(what: str, fast: Callable, eager: Callable, give_up: Callable[[], object]) -> Callable:
        from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return fast(*arguments, **options)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                reason = _reason(error)
            give_up()
            result = eager(*arguments, **options)  # a plain mistake in the code shows here, as itself
            if runtime.is_main and what not in said:
                notify(f"{what} cannot be compiled, and runs eagerly: {reason}")
            said.add(what)
            return result

        return call

    for name in ("generate", "frozen_features", "d_loss", "g_loss", "verdicts", "differences"):
        eager = getattr(objective, name)
        fast = compiler(eager)
        if plugin_names(objective.settings):
            what = "The generator" if name == "generate" else "The discriminator"
            fast = or_eagerly(what, fast, eager, functools.partial(setattr, objective, name, eager))
        setattr(objective, name, fast)
    for each in objective.input_gradients:
        if each.module.built_in:  # a recording would not notice the Python values that a user's code reads
            each.compiler = compiler
    for name, term in objective.terms.items():
        if not term.differentiates:
            whole = compiler(term.function if isinstance(term, FunctionTerm) else term.forward, fullgraph=True)
            eager, give_up = (
                functools.partial(objective.eager_term, name),
                functools.partial(objective.compiled_terms.pop, name),
            )
            objective.compiled_terms[name] = or_eagerly(f"The term '{name}'", whole, eager, give_up)
    if runtime.device.type == "cuda":  # there each small kernel costs a launch; on a CPU they cost only compile time
        for replica in (step.g, step.d):
            replica.prepare_all = compiler(replica.prepare_all)  # type: ignore[method-assign]
            replica.constrain_all = compiler(replica.constrain_all)  # type: ignore[method-assign]


def buffers_saved_as_copies(objective: Objective) -> AbstractContextManager[None]:
    """A backward pass may need a buffer as it was, and compiled code updates it when a term calls the network again."""
    held = {buffer.data_ptr() for buffer in own_buffers(objective)} if objective.own_terms else ()

    def pack(tensor: Tensor) -> tuple[Tensor, int]:
        saved = tensor.detach().clone() if tensor.data_ptr() in held else tensor.detach()
        return saved, saved._version

    def unpack(packed: tuple[Tensor, int]) -> Tensor:
        if packed[0]._version != packed[1]:  # under hooks, autograd no longer checks that
            raise RuntimeError(f"A tensor of {packed[0].shape} that a gradient needs was modified in place.")
        return packed[0]

    return saved_tensors_hooks(pack, unpack) if held else nullcontext()


def _reason(error: Exception) -> str:
    if "it reads `step`" in str(error):
        return "it reads `step`."
    cause = first_line(getattr(error, "inner_exception", error))
    return "it depends on Python values that change." if "Recompile" in type(error).__name__ else cause


class GraphedStep:
    """Runs the step as it is a few times, then captures it and replays it on fixed input buffers.

    There is a graph for each set of terms that is due.
    """

    def __init__(self, step: Step, runtime: Runtime) -> None:
        self.step, self.runtime = step, runtime
        self.stream = torch.cuda.Stream(runtime.device)
        self.buffers: StepInputs | None = None
        self.calls: Counter[frozenset[str]] = Counter()
        self.replays: dict[frozenset[str], Callable[[], None] | None] = {}
        self.has_failed = False

    def __call__(self, inputs: StepInputs, number: int) -> None:
        if self.buffers is None:
            self.buffers = tree_map_only(torch.Tensor, torch.clone, inputs)
        for buffer, value in zip(tree_leaves(self.buffers), tree_leaves(inputs), strict=True):
            if value is not None:
                buffer.copy_(value)
        run, due = functools.partial(self.step, self.buffers, number), self.step.due_terms(number)
        self.calls[due] += 1
        if self.calls[due] > STEPS_BEFORE_CAPTURE and due not in self.replays:
            self.replays[due] = self._capture(run, due)
        replay = self.replays.get(due)
        replay() if replay else self._run_as_it_is(run)

    def _run_as_it_is(self, run: Callable[[], None]) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            run()
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self, run: Callable[[], None], due: frozenset[str]) -> Callable[[], None] | None:
        graph, problem = None, self._python_part(due)
        if not problem:
            chance, own_code = host_state(), plugin_names(self.step.objective.settings)
            # Compiled code that would be compiled again has met a Python value that changes, which a graph would keep.
            with torch.compiler.set_stance("fail_on_recompile") if own_code else nullcontext():
                graph, problem = capture(run, self.stream)
            problem = problem or ("it draws random numbers on the CPU" if host_state() != chance else None)
        problems = [problem for problem in self.runtime.gather(problem) if problem]
        if graph and not problems:
            return graph.replay
        for replica in (self.step.g, self.step.d):  # capturing computes nothing, so the rest is as it was
            replica.forget()
        if self.runtime.is_main and not self.has_failed:
            notify(
                f"The step cannot be captured as a CUDA graph, so it goes on without one ({problems[0]}). "
                "The usual cause is code of your own that reads a value back or copies one from the CPU."
            )
        self.has_failed = True
        return None

    def _python_part(self, due: frozenset[str]) -> str | None:
        """What a capture would not notice, and a replay would leave out."""
        objective = self.step.objective
        for name in due.intersection(objective.own_terms) - objective.compiled_terms.keys():
            if not objective.terms[name].differentiates:
                return f"the term '{name}' runs eagerly"
        if not (self.step.g.optimisers.capturable and self.step.d.optimisers.capturable):
            return "an optimiser has a scheduler, or lacks capturable=True and a tensor for its rate"
        return None
