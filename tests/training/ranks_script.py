"""Takes a few steps in float64 for each recipe, and saves what this rank then holds."""

import json
import sys

import torch

from distgan.core.errors import UserError
from distgan.runtime.ranks import start_runtime
from tests.networks import advanced, batch_for, float64, make_trainer

runtime, results = start_runtime(), []
for recipe in json.loads(sys.argv[2]):
    with float64():
        trainer = advanced(make_trainer(*recipe, runtime=runtime), 3)
        z = trainer.make_inputs(0, *batch_for(trainer)).for_g.z
    trainer.synchronise()
    results.append({"state": {name: value.clone() for name, value in trainer.state().items()}, "z": z.clone()})
trainer.core.g.flat[0] += runtime.rank * 1e-9
try:
    trainer.synchronise()
except UserError as error:
    results.append(str(error))
torch.save(results, f"{sys.argv[1]}/{runtime.rank}.pt")
