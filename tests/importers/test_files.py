"""The peers' folders as people have them, and the variants that are refused."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from distgan.cli import models as commands
from distgan.core.errors import UserError
from distgan.importers.conversion import import_checkpoint
from distgan.snapshots.snapshot import load_snapshot

BROCK, STUDIO = "biggan-pytorch-32", "studiogan-biggan-32"


@pytest.fixture
def copy(shared, tmp_path):
    def make(peer, *patterns):
        (tmp_path / "peer").mkdir()
        for pattern in (*(patterns or ["*"]), "expected.safetensors"):
            for path in (shared / "peers" / peer).glob(pattern):
                shutil.copyfile(path, tmp_path / "peer" / path.name)
        return tmp_path / "peer"

    return make


def imported(folder, source=None, **options):
    """The snapshot, once its images are seen to be the maker's."""
    import_checkpoint(source or folder, folder.parent / "out", **options)
    snapshot, expected = load_snapshot(folder.parent / "out"), load_file(folder / "expected.safetensors")
    images = snapshot.generator(expected["z"], expected["labels"])
    torch.testing.assert_close(images, expected["images"], atol=1e-4, rtol=0)
    return snapshot


def refused(folder, message):
    with pytest.raises(UserError, match=message):
        import_checkpoint(folder, folder.parent / "out")
    assert not (folder.parent / "out").exists()


def edit(path, change, **options):
    with torch.serialization.safe_globals([torch.nn.ReLU]):
        content = torch.load(path, weights_only=True)
    torch.save(change(content) or content, path, **options)


def edit_yaml(folder, line):
    text = (folder / "config.yaml").read_text()
    (folder / "config.yaml").write_text(text.replace("LOSS:", f"  {line}\nLOSS:"))


def test_the_command_gives_a_snapshot_with_names_and_no_paths(shared, tmp_path, capsys):
    commands.import_checkpoint(shared / "peers" / STUDIO, tmp_path / "out")
    said = capsys.readouterr().out
    snapshot = load_snapshot(tmp_path / "out")
    assert "model=G_ema" in said and snapshot.step == 2000 and snapshot.spec.condition.names[3] == "cat"
    assert not any(b"/peers/" in path.read_bytes() for path in snapshot.folder.iterdir())
    with pytest.raises(UserError, match="not empty"):
        import_checkpoint(shared / "peers" / BROCK, tmp_path / "out")


@pytest.mark.parametrize(
    ("peer", "files"),
    [
        (BROCK, ["G_ema.pth"]),
        ("biggan-pytorch-128", ["G_ema.pth"]),
        ("biggan-pytorch-deep-128", ["G_ema.pth"]),
        (BROCK, ["G_ema.pth", "state_dict.pth"]),
        (STUDIO, ["model=G_ema*", "config.yaml"]),
    ],
)
def test_the_averaged_generator_alone(copy, peer, files):
    assert imported(copy(peer, *files)).networks == ("generator",)


def test_files_from_an_old_torch_and_numpy(copy):
    folder = copy(BROCK)
    for path in folder.glob("*.pth"):
        score = {"best_FID": np.float64(3)} if path.stem == "state_dict" else {}
        edit(path, lambda content, score=score: content.update(score), _use_new_zipfile_serialization=False)
        path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert imported(folder).step == 2000


def test_one_of_several_checkpoints_is_chosen_by_a_file(copy):
    folder = copy(BROCK)
    for path in list(folder.glob("*.pth")):
        shutil.copy(path, path.with_stem(f"{path.stem}_copy0"))
        path.rename(path.with_stem(f"{path.stem}_best1"))
    shutil.copy(folder / "G_copy0.pth", folder / "G_ema_copy0.pth")
    refused(folder, "several checkpoints")
    assert len(imported(folder, folder / "D_best1.pth").networks) == 3


@pytest.mark.parametrize("count", [16.0, 9.7])
def test_standing_statistics_that_are_stored_as_sums(copy, tmp_path, count):
    def as_sums(weights):
        for key in [key for key in weights if ".stored_" in key]:
            layer, _, name = key.rpartition(".")
            weights[f"{layer}.bn.{name}"] = weights.pop(key) * 16
            weights[f"{layer}.bn.accumulation_counter"] = torch.tensor([count])

    folder = copy(BROCK)
    edit(folder / "G_ema.pth", as_sums)
    if count == 16:
        imported(folder)
        return
    assert "taken anew" in import_checkpoint(folder, tmp_path / "out")
    generator = load_snapshot(tmp_path / "out").generator
    inputs = torch.randn(500, 16, generator=torch.Generator().manual_seed(1)), torch.arange(500) % 10
    with_standing, with_own = generator(*inputs), generator.train()(*inputs)
    assert (with_standing - with_own).std() < 0.1 * with_own.std()


def test_studiogans_config_and_the_class_names_from_elsewhere(copy, tmp_path):
    folder = copy(STUDIO)
    (folder / "config.yaml").rename(tmp_path / "BigGAN.yaml")
    refused(folder, "--config")
    (tmp_path / "names.txt").write_bytes("\r\n".join("abcdefghié").encode("utf-8-sig") + b"\r\n\r\n")
    snapshot = imported(folder, config=tmp_path / "BigGAN.yaml", class_names=tmp_path / "names.txt")
    assert snapshot.spec.condition.names == tuple("abcdefghié")


@pytest.mark.parametrize(
    "line", ["backbone: stylegan2", "g_act_fn: ELU", "z_prior: uniform", "info_type: both", "g_cond_mtd: cAdaIN"]
)
def test_a_studiogan_variant_is_refused_by_name(copy, line):
    edit_yaml(folder := copy(STUDIO), line)
    refused(folder, line)


@pytest.mark.parametrize("line", ["d_cond_mtd: 2C", "aux_cls_type: TAC", "aux_cls_type: ADC", "apply_d_sn: False"])
def test_a_foreign_discriminator_still_leaves_the_generator(copy, line):
    edit_yaml(folder := copy(STUDIO), line)
    refused(folder, f"{line}.*--generator-only")
    assert imported(folder, generator_only=True).discriminator_settings is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm_style": "in"}, "norm_style=in"),
        ({"cross_replica": True}, "cross_replica"),
        ({"model": "Mine"}, "model=Mine"),
        ({"G_activation": torch.nn.LeakyReLU()}, "G_activation=LeakyReLU"),
        ({"resolution": 64}, "image size as 64"),
    ],
)
def test_a_biggan_pytorch_variant_is_refused_by_name(copy, change, message):
    edit((folder := copy(BROCK)) / "state_dict.pth", lambda state: state["config"].update(change))
    refused(folder, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.update(noise_gain=torch.ones(1)), "'noise_gain' is extra"),
        (lambda weights: weights.__delitem__("linear.bias"), "'stem.bias' is missing"),
        (lambda weights: weights.__delitem__("linear.weight"), "'stem.weight' is missing"),
        (lambda weights: weights.update({"linear.bias": weights["linear.bias"] / 0}), "not finite"),
    ],
)
def test_patched_weights_are_never_loaded_in_part(copy, change, message):
    edit((folder := copy(BROCK)) / "G_ema.pth", change)
    refused(folder, message)


@pytest.mark.parametrize("name", ["state_dict.pth", "G_ema.pth"])
def test_pickled_code_never_runs_and_damage_is_named(copy, tmp_path, name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = copy(BROCK) / name
    whole = path.read_bytes()
    edit(path, lambda content: content.update(extra=MakesAFolder()))
    refused(path.parent, "mkdir.*never runs pickled code")
    assert not (tmp_path / "ran").exists()
    for damaged in (whole[: len(whole) // 2], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(damaged)
        refused(path.parent, f"{name}' is truncated")
