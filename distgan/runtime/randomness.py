"""The global random numbers of torch, NumPy and Python, which dropout and a user's own code draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    """So that a script which draws its next settings after a run does not draw the same each time."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def host_state() -> tuple[object, ...]:
    """Differs once anything has been drawn on the CPU."""
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position, torch.get_rng_state().numpy().tobytes()
