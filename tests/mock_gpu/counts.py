"""`tests/mock_gpu/run python -m tests.mock_gpu.counts PRESET [KEY=VALUE …]` compiles a step and counts what it does."""

import sys

from tests.mock_gpu.device import full_size, launches, peak_of

if __name__ == "__main__":
    trainer, step = full_size(sys.argv[1], "run.execution=compiled", "loss.penalty_every=1", *sys.argv[2:])
    step()
    peak = peak_of(step)
    print(f"{launches(step).total()} launches a step; peak {peak:.3f} GB; {trainer.choices}")
