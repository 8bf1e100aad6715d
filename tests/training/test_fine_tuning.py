import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from distgan.config.data import Condition
from distgan.core.errors import UserError
from distgan.data.loading.prior import ConditionPrior
from distgan.importers.conversion import import_checkpoint
from distgan.runs.resuming import load_for_run
from distgan.runtime.ranks import Runtime
from distgan.snapshots.snapshot import load_snapshot, save_snapshot
from distgan.training import refitting
from distgan.training.networks import build_objective
from distgan.training.outputs.checkpoint import Position, write_checkpoint
from tests.cluster.runs import make_shards
from tests.helpers import distgan
from tests.networks import CPU, NARROW, advanced, make_trainer, spec_of

OTHER_CLASSES = spec_of().model_copy(update={"condition": Condition(kind="class", names=("7", "new", "2"))})
FAMILIES = {
    "resnet": ["generator.spectral_norm=true", "generator.attention=8"],
    "deep": [],
    "r3gan": [],
    "r3gan2": [],
    "transformer": ["generator.depth=4", "discriminator.depth=4"],
}


def start(*overrides, spec=None):
    """The networks before the first step."""
    return build_objective(load_for_run("tiny", overrides), spec or spec_of(), CPU, fresh=True)


def save(networks, folder):
    g, settings = networks.generator, networks.settings
    prior = ConditionPrior.uniform(len(g.spec.condition.names))
    save_snapshot(folder, g, settings.generator, g.spec, prior, 0, networks.discriminator, settings.discriminator)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run = tmp_path_factory.mktemp("source")
    trainer = advanced(make_trainer("generator.embedding=5", spec=spec_of(width=10)), 3)
    generator = trainer.averaged_generator()
    save_snapshot(run / "snapshots/3", generator, trainer.settings.generator, trainer.spec, trainer.prior, 3)
    write_checkpoint(run / "checkpoints/3", {k: v.clone() for k, v in trainer.state().items()}, Position(3), {})
    return run, trainer


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """A snapshot of 16 pixels whose widths differ from stage to stage, and in which every block does something."""
    words = [f"{network}.architecture={request.param}" for network in ("generator", "discriminator")]
    networks = start(*NARROW, *words, *FAMILIES[request.param])
    random = torch.Generator()
    for value in networks.generator.parameters():
        value.data += 0.05 * torch.randn(value.shape, generator=random)
    save(networks, folder := tmp_path_factory.mktemp(request.param))
    return folder, networks


def test_a_run_gives_both_networks_and_classes_carry_over_by_name(source, capsys):
    run, old = source
    new = make_trainer(f"train.init_from={run}", "run.seed=1", spec=OTHER_CLASSES)
    said = capsys.readouterr().err
    assert "anew: G's embedding (1 of 3 rows), D's head.embedding (1 of 3 rows)." in said
    assert_close(new.generator.stages.state_dict(), old.generator.stages.state_dict(), rtol=0, atol=0)
    assert_close(new.discriminator.trunk.state_dict(), old.discriminator.trunk.state_dict(), rtol=0, atol=0)
    assert torch.equal(new.generator.embedding.weight[[0, 2]], old.generator.embedding.weight[[7, 2]])
    assert torch.equal(new.core.average, new.core.g.flat)


def test_classes_that_are_only_counted_start_near_the_mean_of_the_old(source, capsys):
    new, old = (
        make_trainer(f"train.init_from={source[0]}").generator.embedding.weight,
        source[1].generator.embedding.weight,
    )
    assert "G's embedding (3 of 3 rows)" in capsys.readouterr().err
    distances = (new - old.mean(0)).norm(dim=1)
    assert 0 < distances.min() < distances.max() < 0.3 * (old - old.mean(0)).norm(dim=1).max()


def test_frozen_stages_stay_as_they_are(source):
    run, old = source
    new = advanced(make_trainer(f"train.init_from={run}", "train.freeze_d_stages=2", spec=OTHER_CLASSES), 2)
    stages = zip(new.discriminator.trunk.stages, old.discriminator.trunk.stages, strict=True)
    assert [torch.equal(a[0].conv1.weight, b[0].conv1.weight) for a, b in stages] == [True, True, False]


def test_without_its_d_a_generator_waits_for_a_new_one(source, capsys):
    new = make_trainer(f"train.init_from={source[0]}/snapshots/3", spec=spec_of(width=10))
    assert "anew: the whole discriminator, which it does not hold." in capsys.readouterr().err
    g, d = new.core.g.flat.clone(), new.core.d.flat.clone()
    advanced(new, 2)
    assert (new.core.g.flat - g).abs().max() < 1e-3 * (new.core.d.flat - d).abs().max()


def test_networks_that_do_not_fit_are_refused(source):
    with pytest.raises(UserError, match="do not fit"):
        make_trainer(f"train.init_from={source[0]}", "generator.width=8")


def relative_error(new, old):
    """Of the images for the same noise, at a coarse scale. Unrelated images give about 2."""
    z, labels = torch.randn(16, 2**13, generator=torch.Generator()), torch.arange(16) % 3
    with torch.no_grad():
        now, before = (F.adaptive_avg_pool2d(each(z[:, : each.z_dim], labels), 4) for each in (new, old))
    return (now - before).square().mean() / before.var()


@pytest.mark.parametrize("size", [12, 32])
def test_at_another_size_g_starts_from_its_old_images(family, size, tmp_path, monkeypatch):
    monkeypatch.setattr(refitting, "PIXELS", 2**12)
    monkeypatch.setattr(refitting, "ITERATIONS", 10)
    folder, old = family
    new = start(f"train.init_from={folder}", spec=spec_of(size=size))
    assert relative_error(new.generator, old.generator) < (1 if size < 16 else 0.3)
    save(new, tmp_path)
    images = load_snapshot(tmp_path).generator(torch.zeros(1, new.generator.z_dim), torch.tensor([0]))
    assert images.shape == (1, 3, size, size) and new.discriminator(images, torch.tensor([0])).isfinite().all()


def test_a_condition_can_go_and_come_back(family, tmp_path):
    plain = start(f"train.init_from={family[0]}", spec=spec_of("none"))
    save(plain, tmp_path)
    assert relative_error(start(f"train.init_from={tmp_path}").generator, plain.generator) < 0.02


def test_a_larger_r3gan_is_the_old_one_between_two_resamplings(shared, tmp_path, capsys):
    import_checkpoint(shared / "peers/r3gan-32", tmp_path)
    old, new = (start(f"train.init_from={tmp_path}", spec=spec_of(size=size, width=10)) for size in (32, 64))
    assert "anew: G's stages.4.blocks, D's trunk.stages.0.blocks." in capsys.readouterr().err
    z, labels = torch.randn(2, 8), torch.arange(2)
    large = new.generator(z, labels)
    resized = F.interpolate(old.generator(z, labels), scale_factor=2, mode="bilinear")
    assert_close(large[..., 1:-1, 1:-1], resized[..., 1:-1, 1:-1], atol=1e-4, rtol=0)
    taps = torch.tensor([1, 3, 3, 1]) / 8
    small = F.conv2d(large, taps.outer(taps).expand(3, 1, 4, 4), stride=2, padding=1, groups=3)
    assert_close(new.discriminator(large, labels), old.discriminator(small, labels), atol=1e-4, rtol=0)


def test_a_source_brings_a_recipe_and_a_discriminator_that_suit_it(shared, tmp_path):
    import_checkpoint(shared / "peers/r3gan-32", tmp_path / "r3gan", generator_only=True)
    settings = load_for_run("tiny", [f"train.init_from={tmp_path}/r3gan", "optim.d_lr=0.5"])
    assert settings.loss == load_for_run("r3gan-cifar10").loss and settings.optim.d_lr == 0.5
    assert (settings.discriminator.architecture, settings.train.batch_size) == ("r3gan", 32)
    assert 100 < load_for_run("tiny", [f"train.init_from={tmp_path}/r3gan", "data.size=256"]).loss.r1 < 300
    on_64 = [f"train.init_from={tmp_path}/r3gan", f"data.path={make_shards(tmp_path, size=64)}"]
    assert load_for_run("tiny", on_64).loss.r1 == pytest.approx(16 * 0.05)
    import_checkpoint(shared / "peers/pretrained-biggan-deep-128", tmp_path / "deep")
    settings = load_for_run("r3gan-cifar10", [f"train.init_from={tmp_path}/deep"])
    assert (settings.loss.adversarial, settings.train.bn_group) == ("hinge", None)
    d = settings.discriminator
    assert (d.architecture, d.width, d.multipliers, d.spectral_norm) == ("deep", 8, (1, 2, 4, 8, 16, 16), True)


def test_a_snapshot_cannot_name_code_to_run(tmp_path):
    (tmp_path / "config.json").write_text('{"generator": {"architecture": "stranger.py:Net", "width": 3}}')
    generator = load_for_run("tiny", [f"train.init_from={tmp_path}"]).generator
    assert (generator.architecture, generator.width) == ("resnet", 3)


def test_a_peer_s_checkpoint_is_fine_tuned_on_other_data(shared, demo_shards, tmp_path):
    distgan("import", shared / "peers/studiogan-biggan-32", tmp_path / "imported")
    words = [f"data.path={demo_shards}", f"run.dir={tmp_path}/run", f"train.init_from={tmp_path}/imported"]
    said = distgan("train", "tiny", *words, "train.steps=2", "data.channels=3").stderr
    assert "anew: G's embedding (10 of 10 rows), D's head.embedding (10 of 10 rows)." in said


@pytest.mark.gpu
def test_the_last_layer_is_fitted_on_the_gpu(family):
    settings = load_for_run("tiny", [f"train.init_from={family[0]}"])
    new = build_objective(settings, spec_of(size=32), Runtime(torch.device("cuda", 0)), fresh=True)
    assert relative_error(new.generator.cpu(), family[1].generator) < 0.3
