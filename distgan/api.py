"""The Python interface. Each argument of `train` becomes a setting, so from there on a script is like a command."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from distgan.auto.start import budget_of, with_recipe
from distgan.config.data import DataSpec
from distgan.config.loading import AUTO, Origin, Overrides, dotted, load_settings, parse_overrides, with_values
from distgan.config.plugin_code import PLUGIN_KEYS, plugin_names
from distgan.config.python_objects import provide, provided
from distgan.config.settings import Settings
from distgan.config.training import MAX_WIDTH, MIN_WIDTH
from distgan.core.errors import UserError, no_requeue_on, notify
from distgan.data.packing.objects import as_shards
from distgan.models.decoded import EncodingDiscriminator
from distgan.models.normalisation import BatchNorm
from distgan.models.plain import bare
from distgan.runs.claim import ending_with_launcher
from distgan.runs.folder import RunFolder, read_records
from distgan.runs.resuming import find_origin, load_for_run, run_folder_of
from distgan.runs.scores import best_snapshot
from distgan.runtime.randomness import random_state_kept
from distgan.runtime.ranks import Runtime, start_runtime
from distgan.snapshots.snapshot import check_new_folder, load_snapshot, open_snapshot
from distgan.snapshots.truncation import check_picked
from distgan.training import loop
from distgan.training.averaging.choosing import WIDTHS_TO_TRY, keep_best
from distgan.training.averaging.stored import StoredAverages
from distgan.training.outputs.scores import Evaluator
from distgan.training.outputs.writer import Callback
from distgan.training.stored_networks import stored_discriminator
from distgan.training.supervision.watchdog import meet_ranks

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    dir: Path
    state: str
    """`finished`, or `preempted` after a signal such as Ctrl-C."""

    def __fspath__(self) -> str:
        return str(self.dir)

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The lines of the log."""
        return list(read_records(RunFolder(self.dir).metrics))


def train(
    config: Place,
    data: Any = None,
    run_dir: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    generator: nn.Module | None = None,
    discriminator: nn.Module | Sequence[nn.Module | str] | None = None,
    d_terms: Mapping[str, Callable] | None = None,
    g_terms: Mapping[str, Callable] | None = None,
    d_optimizer: Callable | None = None,
    g_optimizer: Callable | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train a GAN, from a preset's name or a YAML file. The same call again resumes.

    data: shards, a folder, a `datasets` or torch data set, a `WebDataset`, or `(images, labels)` in uint8 NHWC.
    run_dir: by default runs/NAME, after the config.
    settings: by dotted key, as on the command line.
    generator: has `z_dim`, and `generator(z, labels)` gives NCHW in [-1, 1]. Modules are trained in place.
    discriminator: `discriminator(images, labels)` gives (N,) or (N, K) logits. A list may start with "resnet".
    d_terms, g_terms: functions of one `Pass`, whose scalars are added to the loss and logged under their names.
    d_optimizer, g_optimizer: a function from the parameters to an optimiser, or to it and its scheduler.
    callbacks: the main rank calls each with the step and the metrics, at each line of the log.
    """
    began = time.monotonic()
    objects = {"generator.architecture": generator, "optim.d_optimizer": d_optimizer, "optim.g_optimizer": g_optimizer}
    given = dotted(settings or {}) | _set(objects | _discriminator_settings(discriminator) | {"run.dir": run_dir})
    taken: set[str] = set()
    config, values = os.fspath(config), _with_names(given, taken)
    asked = load_for_run(config, values)
    for side, terms in (("d", d_terms), ("g", g_terms)):
        if terms is not None:
            if not isinstance(terms, Mapping) or any("." in str(name) for name in terms):
                raise UserError(f"{side}_terms must give each term a name without dots, as in {{'drift': drift}}.")
            values[f"loss.{side}_terms"] = getattr(asked.loss, f"{side}_terms") | provide(terms, taken)
    if generator is not None and not _needs_bn_groups(generator, asked):
        values.setdefault("train.bn_group", asked.train.bn_group or 1)  # so that any micro-batch will do
    if not asked.run.dir:
        values["run.dir"] = f"runs/{Path(config).stem}"
    asked = load_for_run(config, values)
    callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
    with random_state_kept(start_runtime(training=True).device), _handed_back(asked):
        return Run(run_folder_of(asked).root, run_training(asked, find_origin(config, values), began, data, callbacks))


def run_training(
    settings: Settings, origin: Origin, began: float, data: Any = None, callbacks: Sequence[Callback] = ()
) -> str:
    """What `train` and `distgan train` share. `data` is packed if need be, and takes the place of `data.path`."""
    folder, is_auto = run_folder_of(settings), origin.preset == AUTO
    data = settings.data.path if data is None and is_auto else data
    if data is None and not is_auto:
        return loop.train(settings, origin, _monitor, callbacks, began)
    with ending_with_launcher(), no_requeue_on(UserError, "refused"):
        runtime = meet_ranks(settings.run.hang_minutes)
        budget = budget_of(settings, origin, runtime)
        if data is not None:
            largest = budget.largest_size if budget else None
            path = runtime.on_main(lambda: as_shards(data, settings.data, folder.data, largest))
            settings = with_values(settings, {"data.path": path})
            origin = replace(origin, given=origin.given | {"data.path"})
        if budget:
            settings = runtime.on_main(lambda: with_recipe(settings, origin, budget))
    state = loop.train(settings, origin, _monitor, callbacks, began)
    if is_auto and state == "finished":
        runtime.on_main(lambda: _show_results(folder))
    return state


def load_generator(path: Place, generator: nn.Module | None = None, truncation: float | None = None) -> nn.Module:
    """The averaged generator of a run's newest snapshot, a snapshot folder or a Hub name, in eval mode.

    It takes `(z, labels)` and gives NCHW in [-1, 1], which a family without a tanh can pass a little.
    The weights of a module of your own go into `generator`.
    A generator of latents comes with its VAE's decoder, as the parts `latent` and `decoder`.
    `truncation` picks the BN statistics of DeepMind's BigGAN-deep, whose z is that times a normal cut off at ±2.
    """
    loaded = load_snapshot(path, freeze=False, module=generator, truncation=truncation).generator
    module: Any = bare(loaded)
    check_picked(module, truncation)
    if isinstance(getattr(module, "spec", loaded.spec), DataSpec):  # an attribute of the user's own stays
        module.spec = loaded.spec  # tells `score` the classes and the size
    return module


def load_discriminator(path: Place, discriminator: nn.Module | Sequence[nn.Module | str] | None = None) -> nn.Module:
    """The discriminator of a run's newest checkpoint or of a trainable snapshot, in eval mode.

    It takes `(images, labels)`, and distgan's own also has `features(images)`. `discriminator` is as for `train`.
    One of latents comes with its VAE's encoder, as the parts `latent` and `encoder`.
    """
    network = stored_discriminator(path, _with_names(_set(_discriminator_settings(discriminator)), set()))
    latents = open_snapshot(path).config.data.latents
    return EncodingDiscriminator(network, latents) if latents else network


def average(
    run: Place,
    out: Place,
    widths: Sequence[float] | float | None = None,
    step: int | None = None,
    settings: Overrides = (),
    generator: nn.Module | None = None,
) -> dict[str, Any]:
    """Write a snapshot of a run's generator, averaged over the best of `widths`. Gives `width`, `step` and `scores`.

    Several widths are scored by the run's `eval.*` settings, which `settings` changes. `generator` is as for loading.
    """
    widths = list(dict.fromkeys([widths] if isinstance(widths, int | float) else widths or WIDTHS_TO_TRY))
    if not all(MIN_WIDTH <= width <= MAX_WIDTH for width in widths):
        raise UserError(f"A width is a share of the run from {MIN_WIDTH} to {MAX_WIDTH}, and {widths} has another.")
    for key in parse_overrides(settings):
        if len(widths) == 1 or not key.startswith(("eval.", "data.path")):
            raise UserError(f"{key} has no effect here. Only eval.* and data.path do, where several widths are scored.")
    folder, target, runtime = RunFolder(Path(run)), Path(out).expanduser().resolve(), start_runtime()
    runtime.on_main(lambda: check_new_folder(target))
    with random_state_kept(runtime.device):
        stored = runtime.together(lambda: StoredAverages(folder, step, runtime, generator))
        if generator is not None:
            provide(generator, set())  # so that scoring can load each snapshot
        score = _scorer(load_settings(folder.config, settings), runtime) if len(widths) > 1 else None
        return keep_best(stored, widths, score, target, runtime)


def _discriminator_settings(discriminator: Any) -> dict[str, Any]:
    several = isinstance(discriminator, list | tuple | nn.ModuleList)
    first, *others = discriminator if several and len(discriminator) else [discriminator]
    return {"discriminator.architecture": first, "discriminator.others": others or None}


def _set(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _with_names(values: dict[str, Any], taken: set[str]) -> dict[str, Any]:
    takes_objects = (*PLUGIN_KEYS, "eval.metrics")
    if (metrics := values.get("eval.metrics")) is not None and not isinstance(metrics, str | list | tuple):
        named = provide(metrics, taken)
        values = values | {"eval.metrics": list(named.values()) if isinstance(named, dict) else [named]}
    return {key: provide(value, taken) if key.startswith(takes_objects) else value for key, value in values.items()}


def _needs_bn_groups(generator: Any, settings: Settings) -> bool:
    layers = generator.modules() if isinstance(generator, nn.Module) else [generator]
    return settings.discriminator.head != "projection" or any(
        isinstance(layer, BatchNorm | type | str) for layer in layers
    )


@contextmanager
def _handed_back(settings: Settings) -> Iterator[None]:
    """The user's modules own their weights again, as plain tensors, and the compiler forgets this run."""
    try:
        yield
    finally:
        objects = [provided[name].value for name in plugin_names(settings).values() if name in provided]
        for value in nn.ModuleList(each for each in objects if isinstance(each, nn.Module)).parameters():
            if value.grad is not None:
                value.data, value.grad = value.data.clone(memory_format=torch.contiguous_format), None
        if "torch._inductor.compile_fx" in sys.modules:  # it keeps at most 8 versions of a function
            torch.compiler.reset()


def _show_results(folder: RunFolder) -> None:
    from distgan.report.page import write_report

    best, report = Path(best_snapshot(str(folder.root))), write_report([folder.root], None, False)
    notify(f"Look at {folder.grid(int(best.name))} and {report}. `distgan sample {folder.root} --best` makes more.")


def _monitor(settings: Settings, runtime: Runtime) -> Evaluator:
    from distgan.evaluation.monitor import Monitor

    return Monitor(settings, runtime)


def _scorer(settings: Settings, runtime: Runtime) -> Callable[[Path], dict[str, Any]]:
    from distgan.evaluation.monitor import run_scorer
    from distgan.evaluation.options import Options

    scorer = run_scorer(settings.eval.reference, settings.data, Options.of(settings.eval), runtime)
    return lambda snapshot: scorer(snapshot) | {"asked": list(scorer.options.asked)}
