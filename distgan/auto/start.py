"""Looking at the data and the devices, and filling in the settings that the user left open."""

from collections.abc import Callable
from typing import Any

from distgan.auto.recipe import Budget, Situation, choose_recipe
from distgan.conditions import kind_of
from distgan.config.loading import AUTO, Origin, setting_fields, with_values
from distgan.config.settings import Settings
from distgan.core.errors import UserError, notify
from distgan.core.pretrained import BACKBONE_MODEL, backbone_folder
from distgan.data.loading.dataset import Preview, open_dataset
from distgan.models.families import model_spec
from distgan.runs.folder import RunFolder
from distgan.runs.resuming import earlier_start, run_folder_of, with_absolute_paths
from distgan.runtime.ranks import Runtime
from distgan.runtime.speed import planning_rate


def budget_of(settings: Settings, origin: Origin, runtime: Runtime) -> Budget | None:
    """Collective. None unless there is a recipe to choose: a run that has begun keeps its own."""
    if origin.preset != AUTO or origin.given >= setting_fields().keys():
        return None
    if settings.run.dir and runtime.on_main(lambda: _has_recipe(run_folder_of(settings))):
        return None
    if settings.train.init_from or not settings.train.minutes:
        raise UserError("`auto` chooses new networks for train.minutes. To fine-tune, name a preset such as light.")
    rate = min(runtime.gather(planning_rate(runtime.device, settings.run.precision)))
    return Budget(60 * settings.train.minutes, rate, runtime.device.type, runtime.world_size)


def with_recipe(settings: Settings, origin: Origin, budget: Budget, data: Preview | None = None) -> Settings:
    """It says what it chooses, and why. `data` is by default that of `data.path`."""
    count, spec, class_counts = data or open_dataset(with_absolute_paths(settings).data, quiet=True).preview
    spec = spec.model_copy(update={"condition": model_spec(settings, spec).condition})
    kind = kind_of(spec.condition)
    own_d = bool({"discriminator.architecture", "discriminator.backbone"} & origin.given)
    has_backbone = (lambda: True) if own_d else _succeeds(lambda: backbone_folder(BACKBONE_MODEL))
    case = Situation(count, spec, class_counts if kind.has_classes else (), budget, has_backbone, _succeeds(_inception))
    length = f"{budget.seconds / 60:g} minutes"
    length = length if origin.goes_by_time(settings) else f"{settings.train.steps:,} steps of a recipe for {length}"
    notify(
        f"auto: {count:,} images of {spec.size}×{spec.size} with {kind}, for {length} on "
        f"{budget.ranks} × {budget.device} of {budget.rate / 1e9:,.0f} GFLOP/s. It chooses"
    )
    values: dict[str, Any] = {}
    for reason, chosen in choose_recipe(case):
        values |= chosen
        yours = ", ".join(sorted(chosen.keys() & origin.given))
        notify(f"  - {reason} (but you set {yours})" if yours else f"  - {reason}")
    if not origin.goes_by_time(settings):
        share = values.get("optim.decay_start", 0) / values["train.steps"]
        values |= {"train.minutes": None, "optim.decay_start": round(share * settings.train.steps)}
    return with_values(settings, {key: value for key, value in values.items() if key not in origin.given})


def _has_recipe(folder: RunFolder) -> bool:
    """One that diverged before it wrote anything does not pass its recipe on."""
    diverged = folder.read_status().get("state") == "diverged"
    return bool(earlier_start(folder) if diverged else folder.last_attempt())


def _inception() -> None:
    from distgan.evaluation.downloads import find_inception

    find_inception()


def _succeeds(fetch: Callable[[], object]) -> Callable[[], bool]:
    def attempt() -> bool:
        try:
            fetch()
        except UserError:
            return False
        return True

    return attempt
