"""What the process that commands are forked from has imported."""

import gc
import importlib

for name in (
    *("accelerate.commands.launch", "torch._dynamo", "torch.distributed.run", "torch.utils.tensorboard"),
    *("distgan.api", "distgan.cli.app", "distgan.evaluation.monitor"),
):
    importlib.import_module(name)
gc.freeze()  # or each fork's first collection would copy all pages
