"""The light family, its frozen backbone, reused fakes and the sketch term."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from distgan import load_discriminator, load_generator
from distgan.config.loading import load_settings
from distgan.core.errors import UserError
from distgan.models.backbone import Backbone, as_maps
from distgan.models.build import build_discriminator, build_generator
from distgan.objectives.sketch import SPREAD, Sketch
from tests.backbones import write_backbone
from tests.cluster.runs import assert_same_outcome
from tests.helpers import distgan, refusal
from tests.networks import advanced, float64, make_trainer, spec_of


def light(backbone, *more, **options):
    return make_trainer(f"discriminator.backbone={backbone}", *more, config="light", **options)


@pytest.mark.parametrize("architecture", ["test_efficientnet", "test_resnet"])
def test_the_backbone_gives_timm_s_maps_without_its_batch_norms(architecture, tmp_path):
    import timm

    folder, images = write_backbone(tmp_path / "net", architecture), torch.rand(2, 3, 64, 64)
    theirs = timm.create_model(architecture, features_only=True).eval()
    theirs.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    expected = theirs((images - torch.tensor([[[0.4]], [[0.5]], [[0.6]]])) / torch.tensor([[[0.2]], [[0.3]], [[0.4]]]))
    ours = Backbone(str(folder), 64).train()
    assert_close(as_maps(ours(2 * images - 1), ours.shapes), expected[-4:], rtol=1e-3, atol=1e-3)
    assert sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in ours.modules()) <= 1  # behind a nested stem
    assert not any(layer.training for layer in ours.modules())


@pytest.mark.parametrize(
    "name, content, cause",
    [("config.json", '{"architecture": "hf-hub:a/b"}', "no model of timm's"), ("model.safetensors", "", "damaged")],
)
def test_a_folder_that_holds_no_backbone_is_named(backbone, tmp_path, name, content, cause):
    (shutil.copytree(backbone, tmp_path / "net") / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        Backbone(str(tmp_path / "net"), 64)


@pytest.mark.parametrize(
    "kind, size, channels", [("class", 8, 3), ("none", 28, 1), ("vector", 50, 3), ("multilabel", 200, 1)]
)
def test_any_size_and_condition(backbone, kind, size, channels):
    trainer = advanced(light(backbone, "train.batch_size=2", spec=spec_of(kind, size, channels)))
    assert all(map(torch.isfinite, map(torch.tensor, trainer.take_metrics().values())))
    assert trainer.core.g.gradient.any()


def test_each_logit_is_a_projection(backbone):
    """So it is linear in the condition."""
    settings, spec = load_settings("light", [f"discriminator.backbone={backbone}"]), spec_of("vector", 32)
    discriminator, images = build_discriminator(settings.discriminator, spec).eval(), torch.randn(1, 3, 32, 32)
    a, b = torch.randn(2, 1, 3)
    at_a, at_b, between = (discriminator(images, y) for y in (a, b, (a + b) / 2))
    assert_close(between, (at_a + at_b) / 2, atol=1e-4, rtol=0)
    assert (at_a != at_b).all()
    assert build_generator(settings.generator, spec).stem.bias is None


@pytest.mark.parametrize("more", [(), ("loss.r1=1", "loss.penalty_every=1", "loss.adversarial=relativistic")])
def test_one_pass_for_both_updates_equals_two(backbone, more):
    recipe = "train.bn_group=4", "optim.eps=1e-4", *more
    with float64():
        once, twice = (advanced(light(backbone, *recipe, f"train.micro_batch={micro}"), 3) for micro in (8, 4))
        first = light(backbone, *recipe).frozen()
    assert_close(once.state(), twice.state(), rtol=0, atol=1e-7)
    assert first and all(torch.equal(value, first[name]) for name, value in once.frozen().items())


def test_the_sketch_has_the_data_s_means_and_covariance():
    torch.manual_seed(0)
    labels, means, axes = torch.arange(2000) % 3, torch.randn(3, 64), torch.randn(5, 64)
    sketch = Sketch(load_settings("light"), spec_of(channels=1), z_dim=16)
    sketch.fit(means[labels] + torch.randn(2000, 5) @ axes, labels)
    assert_close(sketch.mean + sketch.offsets, means, rtol=0, atol=0.4)
    assert (sketch.axes.T @ sketch.axes / SPREAD**2 - axes.T @ axes).norm() < 0.1 * (axes.T @ axes).norm()


def test_a_run_resumes_exactly_and_its_scores_name_the_teacher(backbone, shards, inception_weights, tmp_path):
    words = ["light", f"data.path={shards}", f"discriminator.backbone={backbone}", "optim.schedule=constant"]
    words += ["log.every=2", "log.trackers=[]", "generator.width=2", "snapshot.trainable=true"]
    for run, steps in (("a", 4), ("b", 2), ("b", 4)):
        distgan("train", *words, f"run.dir={tmp_path / run}", f"train.steps={steps}")
    assert_same_outcome(tmp_path / "b", tmp_path / "a")
    assert str(backbone.parent) not in (tmp_path / "a/snapshots/4/config.json").read_text()
    distgan("export", tmp_path / "a", tmp_path / "out")
    scoring = ["eval", tmp_path / "out", shards, "--count", 2, "--real-count", 2, "--json", "-"]
    result = json.loads(distgan(*scoring, env={"DISTGAN_INCEPTION_WEIGHTS": inception_weights}).stdout)
    assert result["teachers"] == {"frozen": "inception"}
    assert any("can flatter" in note for note in result["notes"])


def test_a_run_can_be_fine_tuned_exported_and_loaded(backbone, shards, tmp_path):
    words = ["light", f"data.path={shards}", "train.steps=2", "log.trackers=[]"]
    distgan("train", *words, f"run.dir={tmp_path / 'a'}", f"discriminator.backbone={backbone}", "generator.width=4")
    words += [f"run.dir={tmp_path / 'b'}", f"train.init_from={tmp_path / 'a'}"]
    assert "keep their shape" in refusal("train", *words, "data.size=16")
    assert "anew: nothing" in distgan("train", *words).stderr
    distgan("export", tmp_path / "b", tmp_path / "g.pt2")
    z, labels = torch.randn(2, 64), torch.arange(2)
    images = load_generator(tmp_path / "b")(z, labels)
    assert_close(torch.export.load(tmp_path / "g.pt2").module()(z, labels), images, rtol=0, atol=1e-4)
    assert load_discriminator(tmp_path / "b")(images, labels).isfinite().all()
