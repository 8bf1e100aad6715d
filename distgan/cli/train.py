"""`distgan train`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated

import typer

from distgan.core.errors import UserError, no_requeue_on

if TYPE_CHECKING:
    from distgan.config.loading import Origin
    from distgan.config.settings import Settings

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a preset's name, such as tiny.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.path=shards run.dir=runs/a.")
]


def train(
    config: Config,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the settings, parameters, batch split and time; write nothing.")
    ] = False,
) -> None:
    """Train a GAN. The same command again resumes."""
    from distgan.runs import resuming
    from distgan.runs.claim import ending_with_launcher

    began = time.monotonic()
    with ending_with_launcher():
        with no_requeue_on(UserError, "refused"):  # the plainest mistakes come before torch, which loads for seconds
            settings = resuming.load_for_run(config, overrides or ())
            origin = resuming.find_origin(config, overrides or ())
            if dry_run:
                _describe(settings, origin)
                return
            if not resuming.run_folder_of(settings).config.exists():
                resuming.with_absolute_paths(settings)

        from distgan.api import run_training

        run_training(settings, origin, began)


def _describe(settings: Settings, origin: Origin) -> None:
    from distgan.conditions import kind_of
    from distgan.config.data import assumed_spec
    from distgan.config.loading import to_yaml
    from distgan.config.plugin_code import plugin_names
    from distgan.data.loading.dataset import preview_dataset
    from distgan.runs.resuming import earlier_start, run_folder_of, settings_for_folder
    from distgan.runtime.launch_flags import with_launch_flags
    from distgan.runtime.ranks import start_runtime
    from distgan.training.networks import describe
    from distgan.training.planning.duration import describe_duration
    from distgan.training.planning.review import review_settings

    earlier = earlier_start(run_folder_of(settings)) if settings.run.dir else {}
    if settings.run.dir and (settings.data.path or earlier or run_folder_of(settings).last_attempt()):
        settings = settings_for_folder(settings, origin)
    settings = with_launch_flags(settings)
    data, runtime = settings.data, start_runtime(training=True)
    if found := data.path and preview_dataset(data):
        spec, source = found[1], f"The data has {found[0]:,} images"
    else:
        spec = assumed_spec(data, classes=10)
        why = "`distgan inspect` has not read these shards yet" if data.path else "No data.path is set"
        source = f"{why}, so this assumes images"
    runtime.on_main(lambda: review_settings(settings, spec, origin, earlier))
    summary = f"{source} of {spec.size}×{spec.size} with {spec.channels} channels and {kind_of(spec.condition)}.\n"
    if latents := spec.latents:
        summary += f"latents: {latents.size}×{latents.size} with {latents.channels} channels\n"
    summary += describe(settings, spec, runtime.world_size)
    if found or not plugin_names(settings):  # a user's networks may not fit the assumed data
        summary += "\n" + describe_duration(settings, spec, runtime, origin.goes_by_time(settings))
    if runtime.is_main:  # comments, so that the output is itself a config
        print(to_yaml(settings) + "".join(f"\n# {line}" for line in summary.splitlines()))
