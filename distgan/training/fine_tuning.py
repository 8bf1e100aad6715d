"""Starting from another model's weights, on data that may have other classes."""

from torch import nn

from distgan.conditions import kind_of
from distgan.config.data import Condition
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.core.files import sha256_of
from distgan.models.generator import Generator
from distgan.models.layers import Embedding
from distgan.models.plain import bare
from distgan.models.spectral import converge_spectral_vectors
from distgan.snapshots.snapshot import find_snapshot, is_model, open_snapshot
from distgan.training.stored_networks import Weights, stored_weights

NAMES_SHOWN = 8


def take_over_weights(generator: Generator, discriminator: nn.Module, settings: Settings) -> None:
    """Copy what fits from `train.init_from`, and say what does not."""
    model = str(settings.train.init_from)
    source, spec = open_snapshot(model), generator.spec
    before = source.config.data
    if before.size != spec.size and not kind_of(spec.condition).spatial:
        raise UserError(f"'{model}' makes images of {before.size} pixels. Set data.size={before.size}.")
    g_weights, d_weights = stored_weights(model, source)
    rows = _common_rows(before.condition, spec.condition)
    classes = max(len(spec.condition.names), 1)
    anew = [f"G's {name}" for name in _copy(bare(generator), g_weights, rows, classes, model)]
    if d_weights is not None:
        anew += [f"D's {name}" for name in _copy(discriminator, d_weights, rows, classes, model)]
    elif settings.train.freeze_d_stages:
        raise UserError(f"'{model}' holds no discriminator to freeze. Name its run, or set train.freeze_d_stages=0.")
    else:
        anew.insert(0, "the whole discriminator, which it does not hold")
    more = f" and {len(anew) - NAMES_SHOWN} more" if len(anew) > NAMES_SHOWN else ""
    notify(f"Fine-tuning '{model}'. Initialised anew: {', '.join(anew[:NAMES_SHOWN]) or 'nothing'}{more}.")


def source_fingerprint(settings: Settings) -> str | None:
    """Of the local model that `train.init_from` names now."""
    model = settings.train.init_from
    return sha256_of(find_snapshot(model) / "generator.safetensors") if model and is_model(model) else None


def _common_rows(old: Condition, new: Condition) -> dict[int, int] | None:
    """Where each class that both know was before; None if the condition is the same."""
    if (old.kind, old.names) == (new.kind, new.names):
        return None
    before = {name: row for row, name in enumerate(old.names)} if old.kind == new.kind else {}
    return {row: before[name] for row, name in enumerate(new.names) if name in before}


def _copy(network: nn.Module, stored: Weights, rows: dict[int, int] | None, classes: int, model: str) -> list[str]:
    """Gives the layers that stay as they were initialised."""
    anew: dict[str, str] = {}
    unfit = 0
    for name, live in network.state_dict().items():
        path = name.rpartition(".")[0]
        layer, old = network.get_submodule(path), stored.get(name)
        if rows is not None and isinstance(layer, Embedding | nn.Embedding) and len(layer.weight) == classes:
            if name.endswith("weight"):
                kept = rows if old is not None and old.shape[1:] == live.shape[1:] else {}
                if kept and old is not None:
                    live[list(kept)] = old[list(kept.values())]
                if len(kept) < len(live):
                    anew[path] = f"{path} ({len(live) - len(kept)} of {len(live)} rows)"
                converge_spectral_vectors(layer)
        elif rows is not None and path.endswith("head.classifier"):
            anew[path] = path
        elif old is None or old.shape != live.shape:
            anew[path] = path
            unfit += live.numel()
        else:
            live.copy_(old)
    if 2 * unfit > sum(value.numel() for value in network.parameters()):
        raise UserError(
            f"Most weights of '{model}' do not fit these networks, such as {', '.join(list(anew)[:3])}. Leave out your "
            "generator.* and discriminator.* settings, or copy them from the snapshot's config.json."
        )
    return list(anew.values())
