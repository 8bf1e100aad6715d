"""The training set: shards, as the settings ask for them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from distgan.conditions import kind_of
from distgan.config.data import Condition, DataSettings, DataSpec
from distgan.core.errors import UserError, notify
from distgan.data.images import survey
from distgan.data.labels.columns import LabelChoice
from distgan.data.loading.prior import MAX_ROWS, ConditionPrior
from distgan.data.loading.reader import Reader, is_compressed
from distgan.data.remote.cache import Cache
from distgan.data.remote.locations import shown
from distgan.data.shards.manifest import given, latents_to_train_on
from distgan.data.shards.opening import check_sizes, open_shards, peek_at_shards, refuse_damage
from distgan.data.shards.shardset import ShardSet
from distgan.data.sources.items import digest


class Preview(NamedTuple):
    images: int
    spec: DataSpec
    class_counts: Sequence[int] = ()


@dataclass(frozen=True)
class Dataset:
    shards: ShardSet
    spec: DataSpec

    def __len__(self) -> int:
        return self.shards.manifest.count

    @property
    def preview(self) -> Preview:
        return Preview(len(self), self.spec, self.shards.manifest.class_counts)

    @property
    def streamed(self) -> ShardSet:
        """The latents, or else the images."""
        return (self.spec.latents and self.shards.latents) or self.shards

    @property
    def fingerprint(self) -> str:
        """Of all that decides what the stream yields, and not of where the shards lie."""
        return digest([self.streamed.fingerprint, self.streamed.run])

    def condition_prior(self, balanced: bool = False) -> ConditionPrior:
        kind = kind_of(self.spec.condition)
        if kind.has_classes:
            weights = torch.zeros(len(kind.names), dtype=torch.float64)
            counts = torch.tensor(self.shards.manifest.class_counts)
            weights[: len(counts)] = counts > 0 if balanced else counts
            return ConditionPrior(class_weights=(weights / weights.sum()).float())
        if kind.has_rows:
            rows = Reader(self.shards).records(self.shards.random_numbers(MAX_ROWS))["condition"]
            return ConditionPrior(rows=torch.from_numpy(rows.astype(np.float32)))
        return ConditionPrior()


def open_dataset(settings: DataSettings, quiet: bool = False) -> Dataset:
    return _checked(open_shards(given(settings.path), LabelChoice.of(settings), Cache.of(settings)), settings, quiet)


def preview_dataset(settings: DataSettings) -> Preview | None:
    """With nothing written and no shard downloaded. None if that cannot tell."""
    shards = peek_at_shards(given(settings.path), LabelChoice.of(settings), Cache.of(settings))
    return _checked(shards, settings, quiet=False).preview if shards else None


def _checked(shards: ShardSet, settings: DataSettings, quiet: bool) -> Dataset:
    def tell(message: str) -> None:
        if not quiet and os.environ.get("RANK", "0") == "0":
            notify(message)

    check_sizes(shards)
    if not shards.packed and shards.manifest.left_out:
        if not settings.skip_damaged:
            refuse_damage(shards.manifest.left_out, "data.skip_damaged=true")
        tell("Left out: " + " ".join(shards.manifest.left_out[:20]))
    for sentence in shards.passed_over:
        tell(f"Left out: {sentence}")
    if shards.manifest.obstacle:
        raise UserError(f"{shards.manifest.obstacle} That is an option of `distgan pack`: pack these shards first.")
    if any(map(is_compressed, shards.urls)) and shards.stored_bytes > shards.cache.limit:
        raise UserError(
            "Compressed shards are unpacked into the cache, and these do not fit. Raise data.cache_gb, or pack them."
        )
    stored = shards.manifest.spec
    size, channels = settings.size or stored.size, settings.channels or stored.channels
    sizes, latents = list(shards.manifest.sizes), latents_to_train_on(stored, settings)
    if sizes != [f"{size}x{size}"] or channels != stored.channels:
        tell(
            f"{shown(str(settings.path))} holds images of {sizes[0] if len(sizes) == 1 else 'mixed sizes'} with "
            f"{stored.channels} channel(s). They are fitted to {size}x{size} with {channels} as they are read "
            f"(data.size, data.channels). {survey.cropping(shards.manifest.sizes) or ''}".rstrip()
        )
    changes = {"size": size, "channels": channels, "condition": _condition(stored.condition, settings)}
    return Dataset(shards, stored.model_copy(update=changes | {"latents": latents}))


def _condition(stored: Condition, settings: DataSettings) -> Condition:
    condition = Condition() if settings.condition == "none" else stored
    if not kind_of(condition).has_classes:
        if settings.balanced or (settings.classes or 1) > 1:
            remedy = "data.balanced=false" if settings.balanced else "data.classes=null"
            raise UserError(f"The data has no classes: its condition is `{condition.kind}`. Set {remedy}.")
        return condition
    count = len(condition.names)
    if settings.classes is not None and settings.classes < count:
        raise UserError(f"data.classes={settings.classes}, but the data has {count} classes. Set data.classes=null.")
    taken = set(condition.names)
    spare = (str(n) if str(n) not in taken else f"unused_{n}" for n in range(count, settings.classes or count))
    return condition.model_copy(update={"names": (*condition.names, *spare)})
