"""What the compiler is told about each graph. Importing this loads the compiler."""

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import CheckpointPolicy


class PythonRandom(Exception):
    """With a number from `random`, torch 2.14 compiles code that reads stray memory."""


class Corrections(CustomGraphPass):
    def __init__(self, on_cpu: bool) -> None:
        self.on_cpu = on_cpu

    def __call__(self, graph: torch.fx.Graph) -> None:
        if InstructionTranslator.current_tx().output.random_calls:
            raise PythonRandom("it draws from Python's `random`")
        # It would keep a leaky ReLU's signs as booleans. On a CPU, to store those is far slower than to compare again.
        for node in graph.nodes if self.on_cpu else ():
            if node.target in (torch.ops.aten.gt.Scalar, torch.ops.aten.le.Scalar):
                node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}

    def uuid(self) -> str:
        """A part of the key of the compiler's cache."""
        return f"corrections 1 {self.on_cpu}"
