"""Generators with BN statistics for each truncation t from 0 to 1, as DeepMind's have.

Those of t were taken on noise that is t times a normal cut off at ±2, so for these `--truncation` sets both.
"""

import torch
from torch import Tensor, nn

from distgan.core.errors import UserError

THRESHOLD = 2.0
_PICKED = "_picked_truncation"


@torch.no_grad()
def pick_statistics(generator: nn.Module, tables: dict[str, Tensor], truncation: float) -> None:
    """Take the nearest row of each table, which is named after the buffer that it fills."""
    if not 0 <= truncation <= 1:
        raise UserError(f"This model has statistics for truncations from 0 to 1, not {truncation:g}. Try 0.4.")
    for name, table in tables.items():
        generator.get_buffer(name).copy_(table[round(truncation * (len(table) - 1))])
    setattr(generator, _PICKED, truncation)


def picked_truncation(generator: object) -> float | None:
    """None for a generator with one set of statistics, or none."""
    return getattr(generator, _PICKED, None)


def check_picked(generator: object, asked: float | None) -> None:
    """For the callers that draw no z."""
    if asked is not None and picked_truncation(generator) is None:
        raise UserError(
            "Here a truncation picks BN statistics, and only an import of DeepMind's BigGAN-deep has several. Leave it "
            "out; `distgan sample --truncation` truncates z for any model."
        )
