"""`distgan train`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from distgan.errors import UserError

if TYPE_CHECKING:
    from distgan.config.settings import Settings

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a preset's name, such as tiny.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.path=shards run.dir=runs/a.")
]


def train(
    config: Config,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the settings, parameter counts and batch split; write nothing.")
    ] = False,
) -> None:
    """Train a GAN. The same command again resumes."""
    from distgan.config import resuming
    from distgan.run_claim import end_with_launcher
    from distgan.training.verdicts import verdict_on

    end_with_launcher()
    with verdict_on(UserError, "refused"):  # the plainest mistakes come before torch, which takes seconds to load
        settings = resuming.load_for_run(config, overrides or ())
        origin = resuming.find_origin(config, overrides or ())
        if dry_run:
            complete = settings.run.dir and settings.data.path
            _describe(resuming.settings_for_folder(settings, origin) if complete else settings)
            return
        resuming.run_folder_of(resuming.with_absolute_paths(settings))

    from distgan.training import loop

    if settings.eval.every:
        from distgan.evaluation.monitor import Monitor

        loop.train(settings, Monitor, origin)
    else:
        loop.train(settings, origin=origin)


def _describe(settings: Settings) -> None:
    from distgan.config.data import Condition, DataSpec
    from distgan.config.loading import to_yaml
    from distgan.data.dataset import open_dataset
    from distgan.runtime.ranks import start_runtime
    from distgan.training.trainer import describe

    data, runtime = settings.data, start_runtime()
    if data.path:
        dataset = open_dataset(data)
        spec, source = dataset.spec, f"The data has {len(dataset):,} images"
    else:
        classes = Condition(kind="class", names=tuple(map(str, range(data.classes or 10))))
        spec = DataSpec(size=data.size or 32, channels=data.channels or 3, condition=classes)
        source = "No data.path is set, so this assumes images"
    names = len(spec.condition.names)
    condition = f"{names} classes" if spec.condition.kind == "class" else f"the condition '{spec.condition.kind}'"
    summary = f"{source} of {spec.size}×{spec.size} with {spec.channels} channels and {condition}.\n"
    summary += describe(settings, spec, runtime.world_size)
    if runtime.is_main:  # comments, so that the output is itself a config
        print(to_yaml(settings) + "".join(f"\n# {line}" for line in summary.splitlines()))
