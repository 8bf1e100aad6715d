"""A pass for the compiler on a CPU. Importing this loads the compiler."""

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import CheckpointPolicy


class RecomputeMasks(CustomGraphPass):
    """It would keep a leaky ReLU's signs as booleans, which takes ten times as long as to compare again."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if node.target in (torch.ops.aten.gt.Scalar, torch.ops.aten.le.Scalar):
                node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}

    def uuid(self) -> str:
        return "recompute masks 1"
