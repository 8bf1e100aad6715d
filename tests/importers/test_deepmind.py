"""DeepMind's generator makes its maker's images, with the statistics of the truncation that is asked for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy import stats

from distgan import load_generator
from distgan.core.errors import UserError
from distgan.evaluation import score
from distgan.importers.conversion import import_checkpoint
from distgan.runtime.ranks import start_runtime
from distgan.sampling.exporting import export_generator
from distgan.sampling.generation import noise
from distgan.sampling.request import SampleRequest, write_samples
from tests.evaluation.conftest import stand_in  # noqa: F401


@pytest.fixture(scope="module")
def peer(shared):
    return shared / "peers/pretrained-biggan-deep-128"


@pytest.fixture(scope="module")
def model(peer, tmp_path_factory):
    import_checkpoint(peer, out := tmp_path_factory.mktemp("deepmind") / "model")
    return out


def assert_makes_the_images(generator, peer):
    expected = load_file(peer / "expected.safetensors")
    torch.testing.assert_close(generator(expected["z"], expected["labels"]), expected["images"], atol=3e-4, rtol=0)


def test_the_statistics_are_those_of_1_unless_others_are_picked(peer, model):
    assert_makes_the_images(load_generator(model, truncation=0.4), peer)
    table = torch.load(peer / "pytorch_model.bin")["generator.bn.running_vars"]
    for truncation, row in ((None, 50), (0.58, 29), (0.94, 47), (0.015, 1)):
        assert torch.equal(load_generator(model, truncation=truncation).output.norm.variance, table[row])
    with pytest.raises(UserError, match="from 0 to 1"):
        load_generator(model, truncation=2)


def test_import_and_export_fix_the_truncation(peer, model, tmp_path):
    for name in ("pytorch_model.bin", "config.json"):  # under the names that they are downloaded by
        shutil.copyfile(peer / name, tmp_path / f"biggan-deep-128-{name}")
    import_checkpoint(tmp_path / "biggan-deep-128-pytorch_model.bin", tmp_path / "imported", truncation=0.4)
    export_generator(model, tmp_path / "exported", 0.4)
    for folder in ("imported", "exported"):
        assert_makes_the_images(load_generator(tmp_path / folder), peer)
    again = load_generator(tmp_path / "exported", truncation=1).state_dict()
    torch.testing.assert_close(again, load_generator(model).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("asked", "truncation"), [(None, 1), (0.4, 0.4)])
def test_samples_and_sweeps_come_from_deepmind_s_noise(model, tmp_path, asked, truncation):
    write_samples(SampleRequest(model, tmp_path / "a.npz", ["0"], count=1, truncation=asked), start_runtime())
    z = truncation * stats.truncnorm(-2, 2).ppf(stats.norm.cdf(noise(0, [0], [8])))
    expected = load_generator(model, truncation=truncation)(torch.tensor(z).float(), torch.tensor([0]))
    [image] = np.load(tmp_path / "a.npz")["arr_0"]
    np.testing.assert_allclose(image, expected[0].permute(1, 2, 0) * 127.5 + 127.5, atol=0.6)
    if asked:
        sweep = SampleRequest(model, tmp_path / "a.png", ["0"], count=1, sweep="truncation=0.4:1", frames=2)
        write_samples(sweep, start_runtime())
        assert image[64].tobytes() in Image.open(sweep.out).tobytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output_dim": 256}, "size as 256"),
        ({"n_stats": 3}, "3 rows"),
        ({"layers": []}, "cannot reproduce"),
        (None, "missing"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(peer, tmp_path, change, message):
    shutil.copyfile(peer / "pytorch_model.bin", tmp_path / "pytorch_model.bin")
    if change:
        (tmp_path / "config.json").write_text(json.dumps(json.loads((peer / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        import_checkpoint(tmp_path, tmp_path / "out")


def test_other_models_have_no_statistics_to_pick(shared, tmp_path):
    with pytest.raises(UserError, match="--truncation does not apply"):
        import_checkpoint(shared / "peers/studiogan-sngan-32", tmp_path / "out", truncation=0.5)
    import_checkpoint(shared / "peers/studiogan-sngan-32", tmp_path / "out")
    with pytest.raises(UserError, match="only an import of DeepMind's"):
        load_generator(tmp_path / "out", truncation=0.5)


@pytest.mark.parametrize(("asked", "truncation"), [(None, 1), (0.4, 0.4)])
def test_scores_are_of_the_same_samples_and_record_the_truncation(model, stand_in, asked, truncation):  # noqa: F811
    write_samples(SampleRequest(model, Path("a.npz"), ["0"], count=3, truncation=asked), start_runtime())
    result = score(model, "a.npz", count=3, truncation=asked, metrics="fid")
    assert result["truncation"] == truncation and result["fid"] == pytest.approx(0, abs=1e-5)
