"""How fast a generator's images become pixels, an .npz and a folder of PNG files."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp

from distgan.bench.inputs import assumed_spec, write_random_vae
from distgan.bench.stages import Timing, seconds_of
from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.config.settings import Settings
from distgan.data.loading.prior import ConditionPrior
from distgan.data.shards.manifest import check_data_present
from distgan.models.build import build_generator
from distgan.models.decoded import with_decoder
from distgan.models.families import own_condition
from distgan.runtime.ranks import Runtime, start_runtime
from distgan.sampling.generation import Renderer, sampling_precision
from distgan.sampling.plans import make_plan
from distgan.sampling.writers import save_folder, save_npz
from distgan.vae.files import find_vae


def measure(settings: Settings, scratch: Path, large: bool) -> Iterator[Timing]:
    if own_condition(settings.generator.architecture):  # it enlarges images, and samples none
        return
    runtime, spec = Runtime(start_runtime().device), _spec(settings, scratch)
    generator = with_decoder(build_generator(settings.generator, spec).to(runtime.device).freeze())
    subsets = kind_of(spec.condition).subsets(ConditionPrior.uniform(len(spec.condition.names)))
    precision = sampling_precision(settings.run.precision, runtime.device)
    render = Renderer(generator, spec.size, precision)

    def make(count: int) -> object:
        return make_plan(subsets, count).images(render)

    make(render.pass_size)
    passes = max(1, round((5 if large else 0.5) / seconds_of(lambda: make(render.pass_size), 3)))
    plan, batch_size = make_plan(subsets, passes * render.pass_size), 8 * render.pass_size
    cases = {
        "to memory": lambda: make(len(plan)),
        "to an .npz": lambda: save_npz(render, plan, (), scratch / "samples.npz", runtime, batch_size),
        "to PNG files": lambda: save_folder(render, plan, Path(mkdtemp(dir=scratch)), runtime, batch_size),
    }
    for case, work in cases.items():
        seconds = seconds_of(work, repeats=1 if large else 3)
        yield Timing("sample", case, len(plan) / seconds, "images/s", {"images": len(plan), "precision": precision})


def _spec(settings: Settings, scratch: Path) -> DataSpec:
    """Latents are decoded by the data's VAE, or else by one like Stable Diffusion's."""
    data, spec = settings.data, assumed_spec(settings, classes=10)
    stored = data.path and data.latents is not False and check_data_present(data.path)
    if stored and stored.spec.latents:
        return stored.spec.model_copy(update={"condition": spec.condition})
    if not spec.latents:
        return spec
    write_random_vae(scratch / "vae", width=None)
    files = find_vae(str(scratch / "vae"))
    latents = spec.latents.model_copy(update={"vae": files.name, "checksum": files.checksum})
    return spec.model_copy(update={"latents": latents})
