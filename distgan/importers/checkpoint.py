"""Another tool's checkpoint in our words, before its blocks are sorted into stages."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from distgan.core.errors import UserError
from distgan.snapshots.snapshot import Network

CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
# The tools of the BigGAN family name these alike.
_COMMON_RULES = [(r"^shared\.", "embedding."), (r"\.bn\.", "."), (r"\.bn(\d)\.", r".norm\1.")]


@dataclass
class PeerCheckpoint:
    files: dict[Network, Path]
    weights: dict[Network, dict[str, Tensor]]
    """Under our names, but that the k-th block of a network is `blocks.k`."""
    generator: dict[str, Any]
    """The settings that the tensors do not show."""
    discriminator: dict[str, Any]
    step: int = 0
    size: int | None = None
    classes: int | None = None
    is_cifar10: bool = False
    needs_standing_statistics: bool = False
    truncations: dict[str, Tensor] = field(default_factory=dict)
    """The generator's BN statistics, with a row for each truncation from 0 to 1."""
    notes: list[str] = field(default_factory=list)


def unsupported(tool: str, variant: str, of_discriminator: bool = False) -> UserError:
    remedy = "Add --generator-only to import the generator alone." if of_discriminator else "Nothing was imported."
    return UserError(f"distgan cannot reproduce {tool}'s {variant}. {remedy}")


@contextmanager
def reading_shapes(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise UserError(
            f"'{path}' is a variant that distgan cannot reproduce: {cause}. Check that any config belongs to these "
            "weights, and that they come from the tool's own models."
        ) from None


def by_role(files: Mapping[str, Path], generator_only: bool) -> dict[Network, Path]:
    """From the peers' G_ema, G and D."""
    if "G_ema" not in files and "G" not in files:
        raise UserError(f"There is no generator beside '{next(iter(files.values()))}'. Copy G's or G_ema's file too.")
    roles: dict[Network, Path] = {"generator": files.get("G_ema") or files["G"]}
    if not generator_only and "G" in files:
        roles["raw_generator"] = files["G"]
    if not generator_only and "D" in files:
        roles["discriminator"] = files["D"]
    return roles


def renamed(state: Mapping[str, Any], unused: str, rules: Sequence[tuple[str, str]], path: Path) -> dict[str, Tensor]:
    """Drop the keys that end in `unused`, apply each (pattern, replacement) to the others, and number the blocks."""
    weights = {}
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise UserError(f"'{path}' is no state dict that distgan knows: '{key}' is not a tensor.")
        if not re.search(f"({unused})$", key := str(key)):
            for old, new in ((r"^(module\.|_orig_mod\.)+", ""), *_COMMON_RULES, *rules):
                key = re.sub(old, new, key)
            weights[key] = tensor.float()

    place = re.compile(r"^blocks\.(\d+)\.(\d+)")
    order = sorted({(int(found[1]), int(found[2])) for found in map(place.match, weights) if found})
    return {
        place.sub(lambda found: f"blocks.{order.index((int(found[1]), int(found[2])))}", key): tensor
        for key, tensor in weights.items()
    }
