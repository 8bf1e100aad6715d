import itertools

import numpy as np
import pytest
import yaml
from PIL import Image

from distgan.auto.recipe import Budget, Situation, choose_recipe
from distgan.config.batches import plan_batches
from distgan.config.loading import flatten, load_settings, with_values
from distgan.config.settings import Settings
from distgan.data.packing.objects import preview_unpacked
from distgan.effects import idle_settings, refuse_in_latents
from distgan.runs.folder import RunFolder
from tests.cluster.runs import assert_same_outcome, contents, signal_at
from tests.helpers import distgan, refusal
from tests.latents import spec_for
from tests.networks import spec_of
from tests.training.test_minutes import by_the_clock

LAPTOP, H100 = Budget(600, 1.7e11, "cpu", 1), Budget(1800, 7e14, "cuda", 1)
OFFLINE = {"HF_HUB_OFFLINE": 1}


def chosen(budget=LAPTOP, spec=None, counts=(1000, 1000, 1000), online=True):
    case = Situation(sum(counts), spec or spec_of(size=64), counts, budget, lambda: online, lambda: online)
    choices = choose_recipe(case)
    values = {key: value for choice in choices for key, value in choice.values.items()}
    return with_values(load_settings("auto"), values), " ".join(choice.reason for choice in choices)


def test_every_recipe_can_be_trained_and_has_nothing_idle():
    budgets = [LAPTOP, H100, Budget(6, 1e10, "cpu", 3), Budget(1e5, 7e14, "cuda", 64), Budget(3e4, 1e12, "mps", 1)]
    latents = spec_for(load_settings("small-latents"))
    specs = [spec_of(size=8), spec_of("none", 32, 1), spec_of("vector", 100), spec_of(size=1024), latents]
    specs.append(spec_of("image", 32))
    defaults = flatten(Settings())
    for budget, spec, count, online in itertools.product(budgets, specs, (3, 10**6), (False, True)):
        settings, _ = chosen(budget, spec, (count,), online)
        plan_batches(settings.train, budget.ranks)
        if spec.latents:
            refuse_in_latents(settings, spec.latents)
        idle = idle_settings(settings, spec).keys() - {"generator.embedding"}  # which only labels need
        assert [key for key in idle if flatten(settings)[key] != defaults[key]] == []
        assert not settings.augment.flip and (online or not (settings.discriminator.backbone or settings.eval.every))


def test_the_recipe_follows_the_budget_and_the_data():
    (small, _), (large, _) = chosen(), chosen(H100)
    assert large.generator.width > small.generator.width and large.train.batch_size > small.train.batch_size
    assert large.eval.every and not small.eval.every and "cutout" in large.augment.policy
    day = Budget(86400, 7e14, "cuda", 1)
    assert chosen(day, spec_of(size=32), (5000,) * 10)[0].generator.architecture == "r3gan2"
    assert chosen(day, spec_of(size=32), (500,) * 10)[0].generator.architecture == "light"
    assert chosen(day, spec_of("image", 32), (50000,))[0].generator.architecture == "light_superres"
    assert [chosen(counts=(5000, rare))[0].data.balanced for rare in (2, 50, 1000)] == [False, True, False]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("auto") / "photos", np.random.default_rng(0)
    for name, index in itertools.product(("ant", "bee"), range(6)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(12, 12 + index, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


def test_from_a_folder_to_a_report_with_a_stop_on_the_way(photos, tmp_path):
    run = RunFolder(tmp_path / "a")
    words = ["train", "auto", f"data.path={photos}", f"run.dir={run.root}", "train.minutes=0.3", "optim.g_lr=1e-4"]
    env = OFFLINE | {"HF_HOME": tmp_path / "hub", "DISTGAN_CACHE": tmp_path / "cache"}
    said = by_the_clock(*words, prelude=signal_at(3, "SIGTERM"), env=env)
    assert "12 images of 12×12" in said and "cannot be downloaded" in said and "you set optim.g_lr" in said
    first = load_settings(run.config)
    assert (first.optim.g_lr, first.train.steps, run.read_status()["step"]) == (1e-4, 6, 3)
    said = distgan(*words).stderr
    assert "It chooses" not in said and str(run.grid(6)) in said and run.report.exists()
    assert load_settings(run.config) == first
    distgan("train", run.config, f"run.dir={tmp_path / 'b'}")
    assert_same_outcome(tmp_path / "b", run.root)
    assert "time: about" in distgan(*words, "--dry-run").stdout


def test_it_enlarges_if_the_generator_does(photos, backbone, tmp_path):
    words = [f"data.path={photos}", f"run.dir={tmp_path / 'a'}", f"discriminator.backbone={backbone}", "data.size=32"]
    said = distgan("train", "auto", *words, "generator.architecture=light_superres", "train.steps=2").stderr
    assert "with a smaller image, for 2 steps" in said and "`light-superres`" in said
    distgan("enlarge", tmp_path / "a", photos / "ant/1.png", "--out", tmp_path / "large.png")
    assert Image.open(tmp_path / "large.png").size == (52, 48)


def test_the_size_is_that_of_most_images_and_not_of_the_first(tmp_path):
    for name, count, side in (("a", 210, 10), ("b", 300, 20)):
        (tmp_path / name).mkdir()
        for index in range(count):
            Image.new("RGB", (side, side)).save(tmp_path / name / f"{index}.png")
    assert preview_unpacked(str(tmp_path), Settings().data, 64).spec.size == 20


def test_a_dry_run_packs_nothing_and_tells_the_time(photos, backbone, tmp_path):
    words = ["train", "auto", f"data.path={photos}", f"run.dir={tmp_path / 'a'}", f"discriminator.backbone={backbone}"]
    output = distgan(*words, "train.steps=70", "--dry-run").stdout
    assert "The data has 12 images of 12×12" in output and "for 70 steps" in output and not contents(tmp_path)
    settings = yaml.safe_load(output)
    assert settings["generator"]["architecture"] == "light" and settings["optim"]["decay_start"] == 35
    assert "To fine-tune" in refusal(*words, "train.init_from=other")
