"""The example's DCGAN through `distgan.train`, beside a hand-written Accelerate loop: python -m benchmarks.own_loop"""

import json
import statistics
import tempfile
import time
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import distgan
from examples.dcgan import Discriminator, Generator

BATCH, WINDOWS, ROUNDS = 64, 5, 3
STEPS = 200 if torch.cuda.is_available() else 10  # in a window
IMAGES = np.random.default_rng(0).integers(256, size=(4096, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(len(IMAGES)) % 10


class Enough(Exception):
    pass


def by_hand(fresh_fakes: bool) -> list[float]:
    """The times at which its windows end. Without `fresh_fakes`, G's update reuses those of D's."""
    accelerator, g, d, ends = Accelerator(), Generator(), Discriminator(), []
    loader = DataLoader(TensorDataset(*map(torch.from_numpy, (IMAGES, LABELS))), BATCH, shuffle=True, drop_last=True)
    optimisers = (torch.optim.Adam(network.parameters(), 2e-4, (0.5, 0.999)) for network in (g, d))
    g, d, g_optimiser, d_optimiser, loader = accelerator.prepare(g, d, *optimisers, loader)
    batches = (batch for _ in range(WINDOWS * STEPS) for batch in loader)
    for step, (pixels, labels) in zip(range(1, WINDOWS * STEPS + 1), batches, strict=False):
        real = pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        with torch.set_grad_enabled(not fresh_fakes):
            fake = g(torch.randn(BATCH, 100, device=accelerator.device), labels)
        d_optimiser.zero_grad()
        accelerator.backward(F.softplus(-d(real, labels)).mean() + F.softplus(d(fake.detach(), labels)).mean())
        d_optimiser.step()
        if fresh_fakes:
            fake = g(torch.randn(BATCH, 100, device=accelerator.device), labels)
        g_optimiser.zero_grad()
        accelerator.backward(loss := F.softplus(-d(fake, labels)).mean())
        g_optimiser.step()
        if step % STEPS == 0:
            loss.item()
            ends.append(time.perf_counter())
    return ends


def through_distgan(**run: str) -> list[float]:
    """The start of a long run."""
    ends = []

    def note(*_: object) -> None:
        ends.append(time.perf_counter())
        if len(ends) == WINDOWS:
            raise Enough

    settings = {
        "run": run,
        "train": {"steps": 100_000, "batch_size": BATCH},
        "optim": {"g_lr": 2e-4, "d_lr": 2e-4, "betas": (0.5, 0.999)},
        "loss.adversarial": "softplus",
        "log.every": STEPS,
        "snapshot.every": 0,
    }
    with tempfile.TemporaryDirectory() as folder, suppress(Enough):
        networks = {"generator": Generator(), "discriminator": Discriminator()}
        distgan.train("tiny", (IMAGES, LABELS), folder, settings, **networks, callbacks=[note])
    return ends


def main() -> None:
    ways = {
        "by hand": lambda: by_hand(fresh_fakes=True),
        "by hand, one pass of G": lambda: by_hand(fresh_fakes=False),
        "distgan, eager in float32": lambda: through_distgan(execution="eager", precision="fp32"),
        "distgan": through_distgan,
    }
    rates = {name: [] for name in ways}
    for _ in range(ROUNDS):  # in turns, so that a machine's drift meets all alike
        for name, way in ways.items():
            rates[name] += list(STEPS * BATCH / np.diff(way()))
    print(json.dumps({name: round(statistics.median(each), 1) for name, each in rates.items()}))


if __name__ == "__main__":
    main()
