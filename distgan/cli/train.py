"""`distgan train`."""

from __future__ import annotations

import time
from dataclasses import replace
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
    from distgan.auto.start import budget_of, with_recipe
    from distgan.conditions import kind_of
    from distgan.config.data import assumed_spec
    from distgan.config.loading import AUTO, to_yaml
    from distgan.config.plugin_code import plugin_names
    from distgan.data.loading.dataset import Preview, preview_dataset
    from distgan.data.packing.objects import preview_unpacked
    from distgan.runs.resuming import earlier_start, run_folder_of, settings_for_folder
    from distgan.runtime.launch_flags import with_launch_flags
    from distgan.runtime.ranks import start_runtime
    from distgan.training.networks import describe
    from distgan.training.planning.duration import describe_duration
    from distgan.training.planning.review import review_settings

    earlier, runtime = earlier_start(run_folder_of(settings)) if settings.run.dir else {}, start_runtime(training=True)
    budget, unpacked = budget_of(settings, origin, runtime), None
    if budget and settings.data.path:
        unpacked = preview_unpacked(settings.data.path, settings.data, budget.largest_size)
    elif origin.preset == AUTO:  # a folder has been packed by now, and the run knows where
        origin = replace(origin, given=origin.given - {"data.path"})
    if settings.run.dir and (settings.data.path or earlier or run_folder_of(settings).last_attempt()):
        settings = settings_for_folder(settings, origin)
    settings = with_launch_flags(settings)
    data = settings.data
    if found := unpacked or (data.path and preview_dataset(data)):
        spec, source = found.spec, f"The data has {found.images:,} images"
    else:
        spec = assumed_spec(data, classes=10)
        why = "`distgan inspect` has not read these shards yet" if data.path else "No data.path is set"
        source = f"{why}, so this assumes images"
    if budget:
        settings = runtime.on_main(lambda: with_recipe(settings, origin, budget, found or Preview(5000, spec)))
    runtime.on_main(lambda: review_settings(settings, spec, origin, earlier))
    summary = f"{source} of {spec.size}×{spec.size} with {spec.channels} channels and {kind_of(spec.condition)}.\n"
    if latents := spec.latents:
        summary += f"latents: {latents.size}×{latents.size} with {latents.channels} channels\n"
    summary += describe(settings, spec, runtime.world_size)
    if found or not plugin_names(settings):  # a user's networks may not fit the assumed data
        summary += "\n" + describe_duration(settings, spec, runtime, origin.goes_by_time(settings))
    if runtime.is_main:  # comments, so that the output is itself a config
        print(to_yaml(settings) + "".join(f"\n# {line}" for line in summary.splitlines()))
