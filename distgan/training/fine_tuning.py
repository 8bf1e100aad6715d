"""Starting from another model's weights, on data that may have other classes or another size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from distgan.conditions import kind_of
from distgan.config.data import Condition, DataSpec
from distgan.config.model import GeneratorSettings, NetworkSettings
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.core.files import sha256_of
from distgan.models.build import build_generator
from distgan.models.families import GENERATORS, TRUNKS, Trait
from distgan.models.families.resizing import ENTRY, EXIT, resampled, roles, start_as_identity
from distgan.models.generator import Generator
from distgan.models.layers import Embedding
from distgan.models.plain import bare
from distgan.models.spectral import converge_spectral_vectors
from distgan.snapshots.snapshot import find_snapshot, is_model, open_snapshot
from distgan.training.inputs import stream_seed
from distgan.training.refitting import fit_last_layers
from distgan.training.stored_networks import Weights, stored_weights

NAMES_SHOWN = 8
NEW_CLASS_SPREAD = 0.25  # around the mean of the old classes, as a share of theirs


def take_over_weights(generator: Generator, discriminator: nn.Module, settings: Settings, device: torch.device) -> None:
    """Copy what fits from `train.init_from`, and say what does not."""
    model = str(settings.train.init_from)
    source, spec = open_snapshot(model), generator.spec
    before = source.config.data.for_networks()
    if before.size != spec.size and not settings.generator.base_size and not kind_of(spec.condition).spatial:
        side = source.config.generator.base_size or before.size
        raise UserError(
            f"'{model}' was laid out for another size. Set generator.base_size={side} discriminator.base_size={side}."
        )
    g_weights, d_weights = stored_weights(model, source)
    transfer = _Transfer(model, before, spec, stream_seed(settings.run.seed, "fine-tuning"))
    networks = (GENERATORS, settings.generator.architecture), (TRUNKS, settings.discriminator.architecture)
    if transfer.changes_shape and (fixed := [name for table, name in networks if table.has(name, Trait.ONE_SHAPE)]):
        raise UserError(
            f"`{fixed[0]}` networks keep their shape. Set data.size={source.config.data.size} "
            f"data.channels={source.config.data.channels}, as '{model}' has."
        )
    anew = [f"G's {name}" for name in transfer.copy(bare(generator), g_weights, settings.generator)]
    if d_weights is not None:
        anew += [f"D's {name}" for name in transfer.copy(discriminator, d_weights, settings.discriminator)]
    elif settings.train.freeze_d_stages:
        raise UserError(f"'{model}' holds no discriminator to freeze. Name its run, or set train.freeze_d_stages=0.")
    else:
        anew.insert(0, "the whole discriminator, which it does not hold")
    more = f" and {len(anew) - NAMES_SHOWN} more" if len(anew) > NAMES_SHOWN else ""
    notify(f"Fine-tuning '{model}'. Initialised anew: {', '.join(anew[:NAMES_SHOWN]) or 'nothing'}{more}.")
    if settings.generator.architecture in GENERATORS and transfer.changes_shape and not kind_of(spec.condition).spatial:
        notify(f"Fitting G's last layer to its old images, which had {source.config.data.size} pixels.")
        transfer.imitate(generator.to(device), g_weights, settings.generator)


def g_warmup_factor(settings: Settings, step: int) -> float:
    """Adam takes full steps along whatever gradient it gets, and that of an untrained D is noise."""
    return min(1, (step + 1) / (settings.optim.g_warmup + 1)) ** 4


def source_fingerprint(settings: Settings) -> str | None:
    """Of the local model that `train.init_from` names now."""
    model = settings.train.init_from
    return sha256_of(find_snapshot(model) / "generator.safetensors") if model and is_model(model) else None


@dataclass(frozen=True)
class _Transfer:
    """Both specs are as the networks see them."""

    model: str
    before: DataSpec
    now: DataSpec
    seed: int

    @torch.no_grad()
    def copy(self, network: nn.Module, stored: Weights, settings: NetworkSettings) -> list[str]:
        """Gives the parts that get none of the old weights."""
        ours, resized = network.state_dict(), self.before.size != self.now.size
        their_roles, our_roles = (roles(list(each), settings.architecture) for each in (stored, ours))
        by_role = {their_roles[name]: value for name, value in stored.items()}
        rows, classes = _common_rows(self.before.condition, self.now.condition), len(self.now.condition.names) or 1
        anew: dict[str, str] = {}
        changed, unfit = set(), 0
        for name, live in ours.items():
            path, _, kind = name.rpartition(".")
            layer, old = network.get_submodule(path), by_role.get(our_roles[name])
            if rows is not None and isinstance(layer, Embedding | nn.Embedding) and len(layer.weight) == classes:
                if kind == "weight" and (new := self._fill_table(layer, old, rows)):
                    anew[path] = f" ({new} of {classes} rows)"
            elif rows is not None and path.endswith("head.classifier"):
                anew[path] = ""
            elif old is not None and old.shape == live.shape:
                live.copy_(old)
                continue
            elif old is not None and (old := self._reshaped(network, name, old, live, settings)).shape == live.shape:
                live.copy_(old)
            elif kind != "u":
                anew[path] = ""
                is_expected = our_roles[name].startswith((ENTRY, EXIT)) or (resized and old is None)
                unfit += 0 if is_expected else live.numel()
            changed.add(layer)
        if 2 * unfit > sum(value.numel() for value in network.parameters()):
            raise UserError(
                f"Most weights of '{self.model}' do not fit these networks, such as {', '.join(list(anew)[:3])}. Leave "
                "out your generator.* and discriminator.* settings, or copy them from the snapshot's config.json."
            )
        if resized:
            start_as_identity(network, {network.get_submodule(path) for path in anew})
        converge_spectral_vectors(nn.ModuleList(changed - {network}))
        return _summarised(anew, [name.rpartition(".")[0] for name in ours])

    @property
    def changes_shape(self) -> bool:
        return (self.before.size, self.before.channels) != (self.now.size, self.now.channels)

    def imitate(self, generator: Generator, stored: Weights, settings: GeneratorSettings) -> None:
        """The old generator gets the new condition too, so that the two differ only in their shape."""
        spec = self.before.model_copy(update={"condition": self.now.condition})
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            old = build_generator(settings, spec)
            replace(self, now=spec).copy(old, stored, settings)
            ours = roles(list(generator.state_dict()), settings.architecture)
            fit_last_layers(generator, old, [name for name, role in ours.items() if role.startswith(EXIT)])

    def _reshaped(self, network: nn.Module, name: str, old: Tensor, live: Tensor, settings: NetworkSettings) -> Tensor:
        """For another side of a map, and for a code that gains or loses its condition."""
        if self.changes_shape:
            first_width = getattr(network, "widths", [0])[0]
            old = resampled(
                name, old, live, self.now.channels * (self.now.channels == self.before.channels), first_width
            )
        gained = kind_of(self.now.condition).conditional - kind_of(self.before.condition).conditional
        if not (isinstance(settings, GeneratorSettings) and old.ndim == live.ndim == 2 and len(old) == len(live)):
            return old
        columns = live.shape[1] - old.shape[1]
        at = settings.z_dim if GENERATORS.has(settings.architecture, Trait.BOTTLENECKS) else 0
        if gained * columns <= 0 or name.startswith("output"):
            return old
        return torch.cat([old[:, :at], old.new_zeros(len(old), max(columns, 0)), old[:, at + max(-columns, 0) :]], 1)

    def _fill_table(self, layer: Embedding | nn.Embedding, old: Tensor | None, rows: dict[int, int]) -> int:
        """Gives the number of new rows. A new class starts near the mean of the old ones, alike in all tables."""
        live = layer.weight
        if old is None or old.shape[1:] != live.shape[1:]:
            return len(live)
        if not any(kind_of(spec.condition).has_rows for spec in (self.before, self.now)):
            drawn = torch.randperm(max(len(old), len(live)), generator=torch.Generator().manual_seed(self.seed))
            live.copy_(old.mean(0).lerp(old[drawn[: len(live)] % len(old)], NEW_CLASS_SPREAD * (len(live) > 1)))
            if not rows and getattr(layer, "u", None) is not None:  # its scale then only sets how fast it learns
                live.mul_(old.square().mean().sqrt() / live.square().mean().sqrt().clamp_min(1e-12))
        live[list(rows)] = old[list(rows.values())].to(live.dtype)
        return len(live) - len(rows)


def _common_rows(old: Condition, new: Condition) -> dict[int, int] | None:
    """Where each class that both know was before; None if the condition is the same."""
    if (old.kind, old.names) == (new.kind, new.names):
        return None
    if old.kind != new.kind or (_only_count(old.names) and _only_count(new.names)):
        return {}
    before = {name: row for row, name in enumerate(old.names)}
    return {row: before[name] for row, name in enumerate(new.names) if name in before}


def _only_count(names: Sequence[str]) -> bool:
    """Class 3 of ten has nothing to do with class 3 of a thousand. Picked numbers, such as 207 and 281, are names."""
    return any(set(names) == {str(first + index) for index in range(len(names))} for first in (0, 1))


def _summarised(anew: dict[str, str], layers: Sequence[str]) -> list[str]:
    """A block or a stage that is new as a whole is named once."""

    def largest(path: str) -> str:
        parents = (".".join(path.split(".")[:end]) for end in range(1, path.count(".") + 1))
        whole = (each for each in parents if all(name in anew for name in layers if f"{name}.".startswith(f"{each}.")))
        return next((each for each in whole if "stages." in each or each == "output"), path + anew[path])

    return list(dict.fromkeys(map(largest, anew)))
