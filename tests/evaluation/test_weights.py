"""Weights come once, whole, and never from anywhere else."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from distgan.config.evaluation import EvalSettings
from distgan.core.errors import UserError
from distgan.evaluation import downloads as weights
from distgan.evaluation import save_statistics, score
from distgan.evaluation.extractors.networks import Dinov2Extractor
from tests.evaluation.making import notes, pixels
from tests.helpers import run

CONTENT = b"weights" * 1000


@pytest.fixture
def official(server, monkeypatch, tmp_path):
    monkeypatch.delenv(weights.INCEPTION_VARIABLE, raising=False)
    monkeypatch.setenv("DISTGAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "INCEPTION_URL", f"{server.url}/inception.pth")
    monkeypatch.setattr(weights, "INCEPTION_SHA256", hashlib.sha256(CONTENT).hexdigest())
    return server.folder / "inception.pth"


def test_several_jobs_download_once(official, server):
    official.write_bytes(CONTENT)
    with ThreadPoolExecutor(4) as pool:
        (found,) = set(pool.map(lambda _: weights.find_inception(), range(8)))
    assert (found.path.read_bytes(), len(server.requests)) == (CONTENT, 1)
    found.path.write_bytes(CONTENT[:100])
    with pytest.raises(UserError, match="truncated"):
        weights.find_inception()


def test_a_failed_download_says_what_to_do_and_keeps_nothing(official, tmp_path):
    with pytest.raises(UserError, match=r"Could not download.*DISTGAN_INCEPTION_WEIGHTS"):
        weights.check_weights_present(EvalSettings(every=1))
    official.write_bytes(CONTENT[:-1])
    with pytest.raises(UserError, match=r"failed its check.*DISTGAN_INCEPTION_WEIGHTS"):
        weights.find_inception()
    assert not list(tmp_path.glob("cache/weights/*.pth"))


def test_a_named_file_is_never_replaced_by_a_download(official, server, monkeypatch):
    official.write_bytes(CONTENT)
    monkeypatch.setenv(weights.INCEPTION_VARIABLE, "missing.pth")
    with pytest.raises(UserError, match=r"missing\.pth"):
        weights.find_inception()
    weights.check_weights_present(EvalSettings())
    weights.check_weights_present(EvalSettings(every=1, metrics=("psnr", "ms_ssim")))
    assert not server.requests


def test_the_check_needs_no_torch(inception):
    code = (
        "import sys; from distgan.config.evaluation import EvalSettings; import distgan.evaluation.cli\n"
        "from distgan.evaluation.downloads import check_weights_present as check\n"
        "check(EvalSettings(every=1)); print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    )
    assert run([sys.executable, "-c", code]).stdout.strip() == "[]"


class Pickled:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path, good: path.write_bytes(good.read_bytes()[:5_000_000]), "truncated"),
        (lambda path, good: path.write_text("<html>Not found</html>"), "damaged"),
        (lambda path, good: torch.save({"fc.weight": Pickled()}, path), "no plain state dict"),
        (lambda path, good: torch.save({"fc.weight": torch.zeros(1000, 2048)}, path), "1000 classes"),
        (lambda path, good: torch.save({"conv1.weight": torch.zeros(1)}, path), "lacks 'Conv2d_1a"),
        (lambda path, good: torch.save(torch.zeros(1), path), "no plain state dict"),
    ],
)
def test_other_files_are_refused(save, message, inception, tmp_path, monkeypatch, capsys):
    save(tmp_path / "weights.pth", inception)
    monkeypatch.setenv(weights.INCEPTION_VARIABLE, str(tmp_path / "weights.pth"))
    with pytest.raises(UserError, match=message):
        score(pixels(2), pixels(2, 1))
    assert "ran" not in capsys.readouterr().out


def test_altered_weights_are_noticed_and_give_no_inception_score(inception_weights, tmp_path, monkeypatch):
    state = torch.load(inception_weights)
    state["Mixed_7c.branch1x1.bn.bias"] += 0.1
    torch.save(state, tmp_path / "weights.pth")
    monkeypatch.setenv(weights.INCEPTION_VARIABLE, str(tmp_path / "weights.pth"))
    result = score(pixels(2), pixels(2, 1), metrics="all", cache=False)
    assert "not the 2015 Inception's" in notes(result)
    assert "is" not in result and "no classifier" in notes(result)
    assert result["weights_sha256"] == {
        "inception": hashlib.sha256((tmp_path / "weights.pth").read_bytes()).hexdigest()
    }


def test_dinov2_features_equal_dgm_evals(tmp_path, monkeypatch):
    """The numbers are from facebookresearch/dinov2's own ViT-S/14 with these weights, after dgm-eval's transform."""
    pytest.importorskip("transformers")
    monkeypatch.setenv(weights.INCEPTION_VARIABLE, "not needed")
    monkeypatch.setenv(weights.DINOV2_VARIABLE, "facebook/dinov2-small")
    try:
        weights.find_dinov2()
    except UserError:
        pytest.skip("needs facebook/dinov2-small from the Hugging Face Hub")
    extractor = Dinov2Extractor(torch.device("cpu"), "fp32")
    with torch.no_grad():
        features = extractor(extractor.prepare(torch.from_numpy(pixels(3)[:1]).permute(0, 3, 1, 2)))["dinov2"]
    assert features[0, :4].tolist() == pytest.approx([-0.2442, 1.1407, -1.0049, -0.2735], abs=2e-4)
    save_statistics(pixels(3, 1), tmp_path / "real.npz", metrics="fd_dinov2")
    result = score(pixels(3), tmp_path / "real.npz", metrics="fd_dinov2")
    assert result["fd_dinov2"] == pytest.approx(37.97526, rel=1e-4)
    assert list(result["weights_sha256"]) == ["dinov2"]

    with np.load(tmp_path / "real.npz") as file:
        np.savez(tmp_path / "old.npz", **{name: file[name] for name in file if name != "revisions"})
    with pytest.raises(UserError, match="another release"):
        score(pixels(3), tmp_path / "old.npz", metrics="fd_dinov2")
