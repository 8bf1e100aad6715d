"""Starting from another model's weights, on data that may have other classes."""

from torch import Tensor, nn

from distgan.config.data import Condition
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.core.files import sha256_of
from distgan.models.discriminator import Discriminator
from distgan.models.generator import Generator
from distgan.models.layers import Embedding
from distgan.models.spectral import converge_spectral_vectors
from distgan.runs.folder import RunFolder
from distgan.snapshots.snapshot import Snapshot, find_snapshot, is_model, load_snapshot
from distgan.training.outputs.checkpoint import find_damage, read_tensors

Weights = dict[str, Tensor]
NAMES_SHOWN = 8


def take_over_weights(generator: Generator, discriminator: Discriminator, settings: Settings) -> None:
    """Copy what fits from `train.init_from`, and say what does not."""
    model = str(settings.train.init_from)
    source, spec = load_snapshot(model), generator.spec
    if source.spec.size != spec.size and spec.condition.kind != "image":
        raise UserError(f"'{model}' makes images of {source.spec.size} pixels. Set data.size={source.spec.size}.")
    g_weights, d_weights = _stored_weights(model, source)
    rows = _common_rows(source.spec.condition, spec.condition)
    anew = [f"G's {name}" for name in _copy(generator, g_weights, rows, model)]
    if d_weights is not None:
        anew += [f"D's {name}" for name in _copy(discriminator, d_weights, rows, model)]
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


def _stored_weights(model: str, source: Snapshot) -> tuple[Weights, Weights | None]:
    """D goes with the raw generator that it was trained against. A run has both in its checkpoints."""
    for folder in reversed(RunFolder(model).checkpoint_folders().values()):
        if not find_damage(folder):
            state = read_tensors(folder)
            g, d = (
                {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
                for prefix in ("generator.", "discriminator.")
            )
            return g, d
    return source.weights("raw_generator") or source.generator.state_dict(), source.weights("discriminator")


def _common_rows(old: Condition, new: Condition) -> dict[int, int] | None:
    """Where each class that both know was before; None if the condition is the same."""
    if (old.kind, old.names) == (new.kind, new.names):
        return None
    before = {name: row for row, name in enumerate(old.names)} if old.kind == new.kind else {}
    return {row: before[name] for row, name in enumerate(new.names) if name in before}


def _copy(network: nn.Module, stored: Weights, rows: dict[int, int] | None, model: str) -> list[str]:
    """Gives the layers that stay as they were initialised."""
    anew: dict[str, str] = {}
    unfit = 0
    for name, live in network.state_dict().items():
        path = name.rpartition(".")[0]
        layer, old = network.get_submodule(path), stored.get(name)
        if rows is not None and isinstance(layer, Embedding):
            if name.endswith(".weight"):
                kept = rows if old is not None and old.shape[1:] == live.shape[1:] else {}
                if kept and old is not None:
                    live[list(kept)] = old[list(kept.values())]
                if len(kept) < len(live):
                    anew[path] = f"{path} ({len(live) - len(kept)} of {len(live)} rows)"
                converge_spectral_vectors(layer)
        elif rows is not None and path == "head.classifier":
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
