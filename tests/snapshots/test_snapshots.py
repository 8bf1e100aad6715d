import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard

from distgan import load_generator
from distgan.config import plugin_code, plugins
from distgan.core.errors import UserError
from distgan.snapshots.snapshot import is_model, load_snapshot, open_snapshot
from tests.snapshots.making import make_snapshot

PLUGIN = """
from pathlib import Path
from distgan.models.families.resnet import ResNetGenerator

Path(__file__).with_name("ran").touch()

class Mine(ResNetGenerator):
    pass
"""


def test_a_run_opens_at_its_newest_snapshot(tmp_path):
    for step in (9, 100, 20):
        make_snapshot(tmp_path / "snapshots" / str(step), step=step)
    (tmp_path / "snapshots/.partial-1-200").mkdir()
    snapshot = load_snapshot(tmp_path)
    assert snapshot.step == 100 and open_snapshot(tmp_path).weights("discriminator") is None
    assert is_model(tmp_path) and is_model(snapshot.folder) and not is_model(tmp_path / "snapshots")


def test_the_generator_is_in_eval_mode_and_lets_gradients_reach_z(model):
    generator = load_generator(model)
    z, labels = torch.randn(64, generator.z_dim, requires_grad=True), torch.arange(64) % 4
    images = generator(z, labels)
    assert not generator.training and images.shape == (64, 3, 16, 16) and images.abs().max() <= 1
    torch.testing.assert_close(generator(z[5:6], labels[5:6]), images[5:6], atol=1e-5, rtol=0)
    assert torch.autograd.grad(images.sum(), z)[0].abs().min() > 0


def test_the_card_is_valid_its_example_runs_and_names_stay_text(tmp_path):
    model = make_snapshot(tmp_path / "model", names=("<script>x</script>", "a|b\n# c", "![](http://x/y)"))
    card = ModelCard.load(model / "README.md")
    assert card.data.library_name == "distgan"
    assert not any(markup in card.text for markup in ("<script", "a|b", "\n# c", "![", "http://x"))
    scope = {}
    exec(card.text.split("```python")[1].split("```")[0].replace("MODEL", str(model)), scope)
    assert scope["images"].shape == (4, 3, 16, 16)
    assert len({path.stat().st_mode for path in model.iterdir()}) == 1


def test_a_plug_in_leaves_no_path_and_runs_only_when_trusted(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(PLUGIN)
    model = make_snapshot(tmp_path / "model", architecture=f"{tmp_path}/mine.py:Mine")
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in model.iterdir())

    (tmp_path / "elsewhere").mkdir()
    shutil.copy(tmp_path / "mine.py", tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setattr(plugins, "_trusted", set())
    with pytest.raises(UserError, match="DISTGAN_PLUGINS"):
        load_generator(model)
    assert not (tmp_path / "elsewhere/ran").exists()
    monkeypatch.setenv("DISTGAN_PLUGINS", f"{tmp_path}/mine.py:Mine")
    assert type(load_generator(model)).__name__ == "Mine"
    assert not (tmp_path / "elsewhere/ran").exists() and "edited" not in capsys.readouterr().err
    (tmp_path / "mine.py").write_text(PLUGIN.replace("pass", "scale = 2"))
    plugin_code._first_digest.cache_clear()  # as in a new process
    load_generator(model)
    assert "has been edited" in capsys.readouterr().err


def overwrite_four_bytes(path, share):
    with path.open("r+b") as file:
        file.seek(int(path.stat().st_size * share))
        file.write(b"oops")


def other_step(folder):
    return make_snapshot(folder.with_name("other"), step=8)


def test_classes_can_be_renamed_in_the_config(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    edit_config(copy, lambda config: config["data"]["condition"].update(names=list("abcd")))
    assert load_generator(copy).spec.condition.names == tuple("abcd")


def test_a_loaded_generator_follows_its_weights_and_gives_their_gradients(model):
    generator = load_generator(model)
    z, labels = torch.randn(4, generator.z_dim), torch.arange(4)
    assert torch.equal(generator(z, labels), load_snapshot(model).generator(z, labels))
    generator.requires_grad_(True)
    generator(z, labels).square().sum().backward()
    assert all(value.grad is not None for value in generator.parameters()) and generator.stem.weight.grad.any()
    generator.output.conv.weight.data.zero_()
    expected = generator.output.conv.bias.tanh()[:, None, None].expand(4, 3, 16, 16)
    torch.testing.assert_close(generator(z, labels), expected)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_config(folder, lambda c: c.update(version=2, new=1)), "Upgrade distgan"),
        (lambda folder: edit_config(folder, lambda c: c["generator"].update(width=3)), "do not fit"),
        (lambda folder: (folder / "config.json").write_text("{"), "no snapshot's config"),
        (lambda folder: (folder / "config.json").unlink(), "no snapshot's config"),
        (lambda folder: (folder / "generator.safetensors").unlink(), "missing, truncated"),
        (lambda folder: (file := folder / "generator.safetensors").write_bytes(file.read_bytes()[:-9]), "truncated"),
        (lambda folder: overwrite_four_bytes(folder / "generator.safetensors", 0.5), "generator.safetensors.*checksum"),
        (lambda folder: overwrite_four_bytes(folder / "prior.safetensors", 0.97), "prior.safetensors.*checksum"),
        (lambda folder: edit_config(folder, lambda c: c["generator"].update(bn_eps=1e-3)), "changed or another"),
        (lambda folder: shutil.copy(other_step(folder) / "generator.safetensors", folder), "changed or another"),
    ],
)
def test_a_spoilt_snapshot_is_named(model, tmp_path, spoil, message):
    spoil(shutil.copytree(model, tmp_path / "copy"))
    with pytest.raises(UserError, match=message):
        load_generator(tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("runs/frist", "no run or snapshot at 'runs/frist'. Did you mean 'runs/first'"),
        ("rnus/first", "no run or snapshot at 'rnus/first'. Did you mean 'runs/first'"),
        ("runs", "Did you mean 'runs/first'"),
        ("runs/first/checkpoints/5", "Did you mean 'runs/first'"),
        ("runs/young", "no snapshot yet"),
        ("peer", "distgan import"),
    ],
)
def test_a_wrong_path_is_explained_without_asking_the_hub(model, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    shutil.copytree(model, "runs/first/snapshots/5")
    for path in ("runs/young/config.yaml", "runs/young/status.json", "runs/first/checkpoints/5/x", "peer/G.pth"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    with pytest.raises(UserError, match=message):
        load_generator(name)
