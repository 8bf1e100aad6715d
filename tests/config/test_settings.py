from pathlib import Path

import numpy as np
import pytest

from distgan.config.batches import plan_batches
from distgan.config.loading import load_settings, preset_names, setting_fields, to_yaml
from distgan.config.training import TrainSettings
from distgan.core.errors import UserError
from distgan.runs.resuming import find_origin, load_for_run


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "Did you mean 'train.steps'"),
        ("batch_size=5", "Did you mean 'train.batch_size'"),
        ("train.g_lr=1", "Did you mean 'optim.g_lr'"),
        ("train.steps=many", "train.steps='many': Input should be a valid integer"),
        ("train.steps=0", "greater than 0"),
        ("train.steps=true", "train.steps"),
        ("optim.g_lr=.nan", "finite"),
        ("run.precision=fp8", "'bf16'"),
        ("steps", "KEY=VALUE"),
        ("train.options.scale=4", "no setting 'train.options.scale'"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_settings("tiny", [override])


def test_overrides_take_their_setting_s_type():
    words = ["run.dir=2024", "data.path=a: b #{0..3}.tar", "optim.g_lr=1e-4", "generator.attention=16,32"]
    settings = load_settings("tiny", [*words, "train.steps=1e5", "eval.metrics=fid"])
    assert (settings.run.dir, settings.data.path) == ("2024", "a: b #{0..3}.tar")
    assert (settings.optim.g_lr, settings.generator.attention, settings.train.steps) == (1e-4, (16, 32), 100_000)
    assert settings.eval.metrics == ("fid",)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_extend_files_and_presets(tmp_path, encoding):
    (tmp_path / "base.yaml").write_text("extends: tiny\ntrain:\n  steps: 7\nrun:\n  dir: 2024\nloss:\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\r\noptim.g_lr: 3e-4  # größer\r\n", encoding)
    settings = load_settings(tmp_path / "mine.yaml")
    assert (settings.train.steps, settings.optim.g_lr, settings.train.batch_size) == (7, 3e-4, 32)
    assert settings.run.dir == "2024"


def test_one_option_can_be_set_and_leaves_the_others(tmp_path):
    (tmp_path / "mine.yaml").write_text("discriminator: {options: {scale: 1, shift: 2}}")
    settings = load_settings(tmp_path / "mine.yaml", ["discriminator.options.scale=4", "generator.options.mode=fast"])
    assert (settings.discriminator.options, settings.generator.options) == ({"scale": 4, "shift": 2}, {"mode": "fast"})


def test_python_values_mean_what_words_do():
    words = ["run.dir=a/b", "train.steps=7", "optim.betas=0.5,0.9", "generator.options.scale=4", "log.every=2"]
    values = {"run.dir": Path("a/b"), "train.steps": np.int64(7), "optim.betas": (0.5, 0.9), "log": {"every": 2}}
    values["generator.options.scale"] = 4
    assert load_for_run("tiny", values) == load_for_run("tiny", words)
    assert find_origin("tiny", values) == find_origin("tiny", words)
    with pytest.raises(UserError, match=r"generator\.options\.scale is a function"):
        load_for_run("tiny", {"generator.options.scale": lambda: 4})
    with pytest.raises(UserError, match=r"Did you mean 'train\.steps'"):
        load_for_run("tiny", {"steps": 4})


def test_fine_tuning_takes_no_further_discriminator_from_a_stranger(tmp_path):
    (tmp_path / "config.json").write_text('{"discriminator": {"others": ["stranger.py:Net"], "width": 3}}')
    discriminator = load_for_run("tiny", {"train.init_from": tmp_path}).discriminator
    assert (discriminator.others, discriminator.width) == ((), 3)


def test_a_file_named_like_its_preset_can_extend_it(tmp_path):
    (tmp_path / "tiny.yaml").write_text("extends: tiny")
    assert load_settings(tmp_path / "tiny.yaml") == load_settings("tiny")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: mine.yaml", "extends itself"),
        ("train: [", "not valid YAML"),
        pytest.param("data: " + "[" * 20_000 + "]" * 20_000, "mine.yaml' is nested too deeply", id="deep"),
        ("- 1", "sections of settings"),
        ("extends: tini", "Did you mean 'tiny'"),
        ("trian: {steps: 1}", "Did you mean 'train.steps'"),
        ("train: {steps: 1}\ntrain: {d_steps: 2}", "'train' twice"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(tmp_path / "mine.yaml")


@pytest.mark.parametrize("preset", preset_names())
def test_resolved_settings_read_back_the_same(preset, tmp_path):
    (tmp_path / "resolved.yaml").write_text(to_yaml(load_settings(preset)))
    assert load_settings(tmp_path / "resolved.yaml") == load_settings(preset)


def test_every_setting_is_described():
    assert [key for key, field in setting_fields().items() if not field.description] == []


@pytest.mark.parametrize(("ranks", "share", "spanned"), [(1, 32, 1), (64, 32, 1), (256, 8, 4)])
def test_the_bn_group_is_the_same_on_any_number_of_ranks(ranks, share, spanned):
    plan = plan_batches(TrainSettings(batch_size=2048, bn_group=32), ranks)
    assert (plan.group_share, plan.group_ranks) == (share, spanned)
    assert all(micro % share == 0 and plan.local % micro == 0 for micro in plan.micro_choices())


@pytest.mark.parametrize(
    ("values", "ranks", "message"),
    [
        ({"batch_size": 50}, 4, "such as 52"),
        ({"batch_size": 50, "bn_group": 16}, 1, "does not divide"),
        ({"batch_size": 48, "bn_group": 16}, 2, "neither a multiple nor a divisor"),
        ({"batch_size": 64, "bn_group": 16, "micro_batch": 8}, 1, r"\[64, 32, 16\]"),
    ],
)
def test_a_batch_that_cannot_be_dealt_is_refused(values, ranks, message):
    with pytest.raises(UserError, match=message):
        plan_batches(TrainSettings(**values), ranks)
