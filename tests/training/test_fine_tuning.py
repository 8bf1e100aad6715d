import pytest
import torch
from torch.testing import assert_close

from distgan.config.data import Condition
from distgan.core.errors import UserError
from distgan.runs.resuming import load_for_run
from distgan.snapshots.snapshot import save_snapshot
from distgan.training.outputs.checkpoint import Position, write_checkpoint
from tests.helpers import distgan
from tests.networks import advanced, make_trainer, spec_of

OTHER_CLASSES = spec_of().model_copy(update={"condition": Condition(kind="class", names=("7", "new", "2"))})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run = tmp_path_factory.mktemp("source")
    trainer = advanced(make_trainer("generator.embedding=5", spec=spec_of(width=10)), 3)
    generator = trainer.averaged_generator()
    save_snapshot(run / "snapshots/3", generator, trainer.settings.generator, trainer.spec, trainer.prior, 3)
    write_checkpoint(run / "checkpoints/3", {k: v.clone() for k, v in trainer.state().items()}, Position(3), {})
    return run, trainer


def test_a_run_gives_both_networks_and_classes_carry_over_by_name(source, capsys):
    run, old = source
    new = make_trainer(f"train.init_from={run}", "run.seed=1", spec=OTHER_CLASSES)
    said = capsys.readouterr().err
    assert "anew: G's embedding (1 of 3 rows), D's head.embedding (1 of 3 rows)." in said
    assert_close(new.generator.stages.state_dict(), old.generator.stages.state_dict(), rtol=0, atol=0)
    assert_close(new.discriminator.trunk.state_dict(), old.discriminator.trunk.state_dict(), rtol=0, atol=0)
    assert torch.equal(new.generator.embedding.weight[[0, 2]], old.generator.embedding.weight[[7, 2]])
    assert torch.equal(new.core.average, new.core.g.flat)


def test_frozen_stages_stay_as_they_are(source):
    run, old = source
    new = advanced(make_trainer(f"train.init_from={run}", "train.freeze_d_stages=2", spec=OTHER_CLASSES), 2)
    stages = zip(new.discriminator.trunk.stages, old.discriminator.trunk.stages, strict=True)
    assert [torch.equal(a[0].conv1.weight, b[0].conv1.weight) for a, b in stages] == [True, True, False]


def test_a_snapshot_without_d_says_so(source, capsys):
    make_trainer(f"train.init_from={source[0]}/snapshots/3", spec=spec_of(width=10))
    assert "anew: the whole discriminator, which it does not hold." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "size", "message"), [("generator.width=8", 16, "do not fit"), ("run.seed=0", 32, "data.size=16")]
)
def test_networks_that_do_not_fit_are_refused(source, override, size, message):
    with pytest.raises(UserError, match=message):
        make_trainer(f"train.init_from={source[0]}", override, spec=spec_of(size=size))


def test_a_snapshot_cannot_name_code_to_run(tmp_path):
    (tmp_path / "config.json").write_text('{"generator": {"architecture": "stranger.py:Net", "width": 3}}')
    generator = load_for_run("tiny", [f"train.init_from={tmp_path}"]).generator
    assert (generator.architecture, generator.width) == ("resnet", 3)


def test_a_peer_s_checkpoint_is_fine_tuned_on_other_data(shared, demo_shards, tmp_path):
    distgan("import", shared / "peers/studiogan-biggan-32", tmp_path / "imported")
    words = [f"data.path={demo_shards}", f"run.dir={tmp_path}/run", f"train.init_from={tmp_path}/imported"]
    said = distgan("train", "tiny", *words, "train.steps=2", "data.channels=3").stderr
    assert "anew: G's embedding (10 of 10 rows), D's head.embedding (10 of 10 rows)." in said
