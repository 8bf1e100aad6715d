"""Modules that compute their own gradient, run eagerly or compiled.

Such a module is called with (weights, *inputs). It gives its outputs, and a function from their gradients to those of
the weights. It may use all of autograd, which the compiler cannot follow. So both halves are recorded as plain
operations, and each is compiled as code without gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from distgan.runtime.precision import full_precision

Tensors = Sequence[Tensor | None]
Pullback = Callable[[Tensors], Tensors]


class PulledBack:
    """The module as a differentiable function. Its weights are its parameters and buffers that want a gradient."""

    compiler: Callable[[Callable], Callable] | None = None
    """If it is set, the module is recorded once for each kind of input, with all Python values as they are then."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._halves: dict[object, tuple[Callable, Callable, int]] = {}

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        state = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        weights = [value for value in state.values() if value.requires_grad]

        def start() -> tuple[Tensors, Pullback]:
            if self.compiler:
                return self._compiled(self.compiler, state, inputs)
            with torch.enable_grad():
                return self.module(weights, *inputs)

        return _Joined.apply(start, *weights)

    def _compiled(
        self, compiler: Callable, state: dict[str, Tensor], inputs: Sequence[Any]
    ) -> tuple[Tensors, Pullback]:
        tensors = [*state.values(), *filter(torch.is_tensor, inputs)]
        key = tuple((each.shape, each.stride(), each.dtype) if torch.is_tensor(each) else each for each in inputs)
        if key not in self._halves:
            weights = sum(value.requires_grad for value in state.values())
            forward, backward, count = _split(self._recorded(state, inputs, tensors), weights)
            self._halves[key] = compiler(forward), compiler(backward), count
        first, second, count = self._halves[key]
        with full_precision(tensors[0]):  # the casts are recorded
            results = first(*(each.detach() for each in tensors))
        return results[:count], lambda cotangents: second(*results[count:], *filter(torch.is_tensor, cotangents))

    def _recorded(self, state: dict[str, Tensor], inputs: Sequence[Any], tensors: list[Tensor]) -> fx.GraphModule:
        from torch.fx.experimental.proxy_tensor import make_fx

        def both_halves(*values: Tensor) -> list[Tensor | None]:
            held, given = dict(zip(state, values, strict=False)), iter(values[len(state) :])
            weights = [value for value in held.values() if value.requires_grad]
            arguments = (weights, *(next(given) if torch.is_tensor(each) else each for each in inputs))
            outputs, pullback = torch.func.functional_call(self.module, held, arguments)
            cotangents = [None if each is None else torch.empty_like(each) for each in outputs]
            with full_precision(values[0]):
                return [*outputs, *cotangents, *pullback(cotangents)]

        with torch.enable_grad():
            return make_fx(both_halves, tracing_mode="fake")(*tensors)


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, start: Callable[[], tuple[Tensors, Pullback]], *weights: Tensor) -> Tensors:
        outputs, context.pullback = start()
        return tuple(None if each is None else each.detach() for each in outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> Tensors:
        pullback, context.pullback = context.pullback, None
        if torch.is_grad_enabled() or pullback is None:
            raise RuntimeError("This pass has no double backward, and can be differentiated only once.")
        return None, *pullback(cotangents)


def _split(recorded: fx.GraphModule, weights: int) -> tuple[fx.GraphModule, fx.GraphModule, int]:
    """At the first cotangent. The first half also gives what the second reads of it."""
    recorded.graph.eliminate_dead_code()
    *nodes, end = recorded.graph.nodes
    results: Any = end.args[0]
    count = (len(results) - weights) // 2
    outputs, cotangents, gradients = results[:count], list(filter(None, results[count:-weights])), results[-weights:]
    cut = nodes.index(cotangents[0])
    early, late = nodes[:cut], [node for node in nodes[cut:] if node not in cotangents]
    needed = {*gradients, *(source for node in late for source in node.all_input_nodes)}
    saved = [node for node in early if node in needed]
    return _part(recorded, [], early, [*outputs, *saved]), _part(recorded, saved + cotangents, late, gradients), count


def _part(whole: fx.GraphModule, inputs: list[fx.Node], nodes: list[fx.Node], outputs: Sequence[Any]) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([node and copies[node] for node in outputs])
    return fx.GraphModule(whole, graph)
