"""The real network on real images, against clean-fid and torch-fidelity."""

import numpy as np
import pytest
import torch
import torch_fidelity
from cleanfid import fid as clean_fid
from cleanfid import inception_pytorch
from cleanfid.resize import build_resizer
from PIL import Image
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x

from distgan.evaluation import save_statistics, score
from distgan.evaluation.extractors.networks import Extractors
from distgan.evaluation.extractors.resizing import resize
from distgan.evaluation.options import Options
from tests.evaluation.making import ALONE, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the peers' own


def read(paths):
    return [np.array(Image.open(path).convert("RGB")) for path in sorted(paths)]


def nchw(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None]


@pytest.mark.parametrize("shape", [(32, 32), (299, 299), (375, 500), (16, 700)])
def test_resizes_equal_the_peers(shape):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    tensorflow = interpolate_bilinear_2d_like_tensorflow1x(nchw(image).float(), (299, 299), align_corners=False)
    for kind, expected, tolerance in (
        ("bicubic", nchw(build_resizer("clean")(image)), 1e-3),
        ("bilinear", nchw(build_resizer("legacy_pytorch")(image)), 0.02),  # torch fuses a multiply-add in the position
        ("tensorflow", tensorflow, 1e-3),
    ):
        assert (resize(nchw(image), 299, kind) - expected).abs().max() < tolerance
    pillow = nchw(np.array(Image.fromarray(image).resize((224, 224), Image.Resampling.BICUBIC)))
    assert (resize(nchw(image), 224, "bicubic", rounded=True) != pillow).float().mean() < 0.005


def test_the_reference_value_of_clean_fids_own_code(inception, cifar10):
    train, test = (np.stack(read((cifar10 / split).glob("*/000?.jpg"))) for split in ("train", "test"))
    assert score(train, test, device="cpu", cache=False)["fid"] == pytest.approx(175.1396, abs=0.002)


@pytest.mark.parametrize("protocol", ["clean", "legacy_pytorch"])
def test_photographs_of_mixed_sizes_equal_clean_fid(protocol, inception, imagenet_sample, tmp_path, monkeypatch):
    monkeypatch.setattr(inception_pytorch, "load_state_dict_from_url", lambda *_, **__: torch.load(inception))
    # clean-fid's network for `clean` is a download; its other one has the same layers and weights.
    network = inception_pytorch.InceptionV3(resize_input=False, normalize_input=protocol != "clean").eval()

    def model(x):
        return network((x - 128) / 128 if protocol == "clean" else x / 255)[0].flatten(1)

    photographs = read(imagenet_sample.glob("*/*"))[:8]
    folders = write(tmp_path / "a", photographs[:4], suffix="bmp"), write(tmp_path / "b", photographs[4:], suffix="bmp")
    a, b = (
        clean_fid.get_folder_features(folder, model, 0, device=torch.device("cpu"), mode=protocol, verbose=False)
        for folder in folders
    )
    # The distance is the same within the span of the samples, where clean-fid's formula takes no time.
    span = np.linalg.qr(np.concatenate([a, b]).astype(np.float64).T)[0]
    first, second = np.cov((a @ span).T), np.cov((b @ span).T)
    root_trace = np.sqrt(np.linalg.eigvals(first @ second).real.clip(0)).sum()
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(first + second) - 2 * root_trace

    result = score(*folders, metrics="fid,kid", protocol=protocol, any_size=True, device="cpu")
    assert result["fid"] == pytest.approx(expected, abs=0.01)
    assert result["kid"] == pytest.approx(clean_fid.kernel_distance(a, b), abs=1e-5)
    assert result["size"] == "mixed"


def test_legacy_tensorflow_equals_torch_fidelity(inception, cifar10, tmp_path):
    generated = write(tmp_path / "a", read((cifar10 / "train").glob("*/000[01].jpg")))
    real = write(tmp_path / "b", read((cifar10 / "test").glob("[a-d]*/000[01].jpg")))
    expected = torch_fidelity.calculate_metrics(
        input1=generated,
        input2=real,
        **dict.fromkeys(["fid", "isc", "kid", "prc"], True),
        **dict.fromkeys(["cuda", "cache", "verbose"], False),
        kid_subset_size=12,
        feature_extractor="inception-v3-compat",
        feature_layer_prc="2048",
        feature_extractor_weights_path=str(inception),
    )
    result = score(generated, real, metrics="fid,is,kid,precision,recall", protocol="legacy_tensorflow", device="cpu")
    assert result["fid"] == pytest.approx(expected["frechet_inception_distance"], abs=0.01)
    for ours, theirs in {
        "is": "inception_score_mean",
        "is_std": "inception_score_std",
        "kid": "kernel_inception_distance_mean",
        "precision": "precision",
        "recall": "recall",
    }.items():
        assert result[ours] == pytest.approx(expected[theirs], abs=1e-5), ours


def test_spatial_features_are_the_first_channels_of_mixed_6(inception, cifar10, tmp_path):
    images = np.stack(read((cifar10 / "test").glob("[a-b]*/0000.jpg")))
    peer, maps = FeatureExtractorInceptionV3("peer", ["2048"], str(inception)), []
    peer.Mixed_6d.branch1x1.register_forward_hook(lambda _, __, output: maps.append(output))
    peer(torch.from_numpy(images).permute(0, 3, 1, 2))
    save_statistics(images, tmp_path / "adm.npz", protocol="adm", device="cpu")
    expected = maps[0].permute(0, 2, 3, 1)[..., :7].flatten(1).mean(0)
    np.testing.assert_allclose(np.load(tmp_path / "adm.npz")["mu_s"], expected, atol=1e-4)


def test_the_callers_autocast_does_not_reach_the_extractor(inception):
    extractors = Extractors({"inception"}, Options(), ALONE)
    ramp = (torch.arange(3 * 299 * 299) % 256).to(torch.uint8).view(1, 3, 299, 299)
    with torch.autocast("cpu", torch.bfloat16):
        features = extractors([ramp], {"inception"})["inception"]
    assert (features.sum().item(), features.norm().item()) == pytest.approx((408.9421, 16.53389), rel=1e-5)
