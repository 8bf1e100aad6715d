"""Every setting and launcher flag acts, or is refused."""

import functools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from distgan.config.loading import flatten, load_settings, preset_names, setting_fields, with_values
from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.effects import idle_settings
from distgan.models.build import build_discriminator, build_generator
from distgan.models.families import model_spec
from distgan.runs.resuming import find_origin
from distgan.training.planning.review import review_settings
from tests.latents import spec_for
from tests.networks import advanced, make_trainer, spec_of

NETWORK_CHANGES = {
    "width": 24,
    "multipliers": [3, 3],
    "depth": 3,
    "patch": 4,
    "group_width": 2,
    "attention": [8],
    "attention_stages": [0],
    "spectral_eps": 1e-3,
    "options": {"a": 1},
    "z_dim": 40,
    "embedding": 7,
    "bn_eps": 0.1,
    "output_bn_eps": 0.1,
    "head_width": 5,
    "head_weight": 0.3,
    "margin": 0.5,
    "temperature": 0.1,
}
RECIPE_CHANGES = {
    "run.seed": 1,
    "train.batch_size": 4,
    "train.g_batch_multiple": 2,
    "train.d_steps": 2,
    "train.bn_group": 4,
    "train.fake_conditions": "drawn",
    "train.ema_decay": 0.1,
    "train.ema_start": 5,
    "train.ema_ramp": 0.01,
    "train.freeze_d_stages": 1,
    "generator.init": "normal",
    "discriminator.init": "glorot",
    "optim.g_lr": 0.1,
    "optim.d_lr": 0.1,
    "optim.betas": [0.5, 0.5],
    "optim.eps": 0.1,
    "optim.g_optimizer": "SGD",
    "optim.d_optimizer": "RMSprop",
    "optim.weight_decay": 0.1,
    "optim.clip": 1e-6,
    "optim.schedule": "cosine",
    "optim.decay_start": 5,
    "optim.warmup": 5,
    "loss.adversarial": "softplus",
    "loss.r1": 3,
    "loss.r2": 3,
    "loss.penalty_every": 1,
    "loss.penalty": "difference",
    "loss.penalty_sigma": 0.1,
    "loss.penalty_at": "original",
    "train.g_reals": "own",
    "loss.lecam": 3,
    "loss.lecam_decay": 0.5,
    "loss.lecam_start": 5,
    "loss.orthogonal": 0.1,
    "loss.consistency": 0.1,
    "loss.sketch": 1,
    "loss.reconstruction": 1,
    "train.reuse_fakes": True,
    "loss.alignment": 1,
    "loss.alignment_network": "other",
    "augment.flip": True,
    "augment.dequantise": True,
    "augment.policy": ["cutout"],
    "augment.target": 0.99,
    "augment.ramp_images": 7,
    "augment.probability": 0.01,
    "augment.part_probability": {"color": 0.01},
    "augment.paired": True,
}
# These choose other rows of this test, or have tests of their own, of speed, files or data.
ELSEWHERE = (
    *("generator.architecture", "discriminator.architecture", "discriminator.head", "augment.adaptive"),
    *("run.dir", "run.precision", "run.execution", "run.deterministic", "run.hang_minutes"),
    *("train.steps", "train.minutes", "train.micro_batch", "train.recompute", "train.max_loss", "train.init_from"),
    *("generator.base_size", "discriminator.base_size", "optim.g_warmup"),
    *("discriminator.backbone", "discriminator.backbone_size"),
    *("discriminator.others", "loss.d_terms", "loss.g_terms"),
    *(key for key in setting_fields() if key.startswith("burn_in.")),
    *("train.ema_half_life", "train.ema_widths"),
)
SUPERRES = "generator.architecture=superres discriminator.architecture=superres"


def network_changes(settings):
    for key, value in flatten(settings).items():
        section, name = key.split(".")
        if section in ("generator", "discriminator") and (isinstance(value, bool) or name in NETWORK_CHANGES):
            yield key, not value if isinstance(value, bool) else NETWORK_CHANGES[name]


def test_no_setting_is_left_out():
    covered = {*dict(network_changes(load_settings("tiny"))), *RECIPE_CHANGES, *ELSEWHERE}
    assert {key.partition(".")[0] for key in setting_fields().keys() - covered} == {
        "data",
        "checkpoint",
        "snapshot",
        "log",
        "eval",
    }


def blueprint(settings, spec, section):
    """All that a network's layers hold, short of their values."""
    build = build_generator if section == "generator" else build_discriminator
    with torch.device("meta"):
        network = build(getattr(settings, section), model_spec(settings, spec), initialise=False)
    parts = [(name, value.shape) for name, value in network.state_dict().items()]
    for name, module in network.named_modules():
        plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str)}
        if getattr(module, "u", 1) is None:
            plain.pop("eps")  # of a spectral norm that it does not have
        parts.append((name, plain))
    return parts


@pytest.mark.parametrize(
    "recipe, kind, size",
    [
        ("", "class", 32),
        ("", "none", 16),
        ("generator.spectral_norm=true generator.split_z=false generator.embedding=0", "class", 16),
        ("discriminator.head=reacgan discriminator.spectral_norm=false", "class", 16),
        ("discriminator.head=acgan", "multilabel", 16),
        ("discriminator.head=concat-input", "vector", 16),
        ("generator.architecture=deep discriminator.architecture=deep discriminator.head=adcgan", "class", 32),
        ("generator.architecture=r3gan discriminator.architecture=r3gan2", "class", 16),
        ("generator.architecture=r3gan2 discriminator.architecture=r3gan", "none", 16),
        ("generator.architecture=light discriminator.architecture=light", "class", 16),
        ("generator.architecture=light_superres discriminator.architecture=light", "class", 32),
        (f"{SUPERRES} discriminator.head=concat-hidden", "class", 32),
        ("generator.architecture=transformer discriminator.architecture=transformer", "class", 8),
    ],
)
def test_a_network_s_setting_is_idle_exactly_where_it_changes_nothing(recipe, kind, size):
    settings, spec = load_settings("tiny", recipe.split()), spec_of(kind, size)
    before = functools.cache(functools.partial(blueprint, settings, spec))
    for key, value in network_changes(settings):
        changed, section = with_values(settings, {key: value}), key.partition(".")[0]
        assert (blueprint(changed, spec, section) == before(section)) == (key in idle_settings(changed, spec)), key


@pytest.mark.parametrize(
    "recipe",
    [
        "train.ema_decay=0 loss.lecam_start=0",
        "loss.r1=1 loss.lecam=1 loss.lecam_start=0 optim.schedule=linear augment.policy=color augment.adaptive=true "
        "augment.target=0 run.seed=2",
    ],
)
def test_a_recipe_s_setting_is_idle_exactly_where_it_changes_no_step(recipe, monkeypatch):
    def trained(*more):
        trainer = make_trainer(*recipe.split(), *more, spec=spec_of(size=8))
        core = trainer.core
        trainer.objective.augment.probability.fill_(0.5)
        advanced(trainer, 2).objective.observe(torch.full((4,), 0.5))  # a D that overfits a little
        return trainer, torch.cat([core.g.flat, core.d.flat, core.average, trainer.objective.augment.probability[None]])

    first, before = trained()
    monkeypatch.setattr(
        "distgan.training.trainer.choose", lambda _, plan, *__, **___: first.choices | {"micro_batch": plan.micro}
    )
    wrong = []
    for key, value in RECIPE_CHANGES.items():
        trainer, after = trained(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
        wrong += [key] * (torch.equal(after, before) != (key in idle_settings(trainer.settings, trainer.spec)))
    assert not wrong


def review(config, *overrides, size=32, earlier=None):
    settings = load_settings(config, overrides)
    review_settings(settings, spec_of(size=size), find_origin(str(config), overrides), earlier or {})


@pytest.mark.parametrize(
    "override, need",
    [
        ("generator.depth=3", "generator.architecture=deep"),
        ("discriminator.options.scale=4", "of your own"),
        ("generator.attention_stages=9", "from 0 to 2"),
        ("discriminator.attention=64", r"of \[4, 8, 16\]"),
        ("eval.count=100", "eval.every"),
        ("burn_in.rate=0.5", "burn_in.images above 0"),
        ("train.ema_half_life=1000", "train.ema_decay=null"),
    ],
)
def test_an_idle_setting_is_refused_on_the_command_line(override, need):
    with pytest.raises(UserError, match=f"{override.partition('=')[0].removesuffix('.scale')} has no effect.*{need}"):
        review("tiny", override)


@pytest.mark.parametrize(
    "overrides",
    [
        "snapshot.real_conditions=true",
        "data.skip_damaged=true",
        "data.cache_gb=3",
        "loss.lecam=0.3 train.steps=1000",
        "optim.schedule=linear optim.decay_start=5000",
        "train.ema_decay=0.5 train.ema_start=5000",
    ],
)
def test_a_setting_that_needs_other_data_or_more_steps_is_named(overrides, capsys):
    words, packed = overrides.split(), SimpleNamespace(packed=True, remote=False, urls=["shard-000000.tar"])
    review_settings(load_settings("tiny", words), spec_of(), find_origin("tiny", words), {}, packed)
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [overrides.partition("=")[0]]


def test_a_file_gets_a_warning_and_a_run_that_had_the_setting_goes_on(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("extends: tiny\nloss: {lecam_start: 5}")
    review(tmp_path / "mine.yaml")
    assert "loss.lecam_start has no effect" in capsys.readouterr().err
    review("tiny", "loss.lecam_start=5", earlier={"settings": {"loss.lecam_start": 5}})
    review("tiny", "generator.architecture=deep", size=64)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("size, losers", [(32, ["discriminator", "generator"]), (64, ["discriminator"]), (128, [])])
def test_attention_that_a_smaller_size_loses_is_named(size, losers, capsys):
    review("biggan-imagenet128", f"data.size={size}", size=size)
    assert [line.split()[1].partition(".")[0] for line in capsys.readouterr().err.splitlines()] == losers


@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_has_nothing_idle(preset):
    settings, defaults = load_settings(preset), flatten(Settings())
    idle = idle_settings(settings, spec_for(settings))
    assert [key for key in idle if flatten(settings)[key] != defaults[key]] == []


def test_the_version():
    assert subprocess.check_output([sys.executable, "-m", "distgan", "--version"], text=True).startswith("distgan 0.")
