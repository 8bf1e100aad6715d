"""`--cross-check`, with the real network."""

import socket
import warnings
from pathlib import Path

import cleanfid
import numpy as np
import pytest
import scipy.linalg
import torch

from distgan.core.errors import UserError
from distgan.data.packing.pack import pack
from distgan.evaluation import save_statistics, score
from distgan.evaluation.extractors import networks
from distgan.evaluation.tables import describe
from tests.evaluation.making import notes, pixels, snapshot, write


@pytest.fixture(autouse=True)
def offline(inception_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGAN_INCEPTION_WEIGHTS", str(inception_weights))
    monkeypatch.setenv("DISTGAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(socket, "create_connection")
    monkeypatch.delattr(torch.jit, "load")


def test_a_grey_model_against_shards_on_a_scipy_without_disp(monkeypatch):
    root = scipy.linalg.sqrtm
    monkeypatch.setattr(scipy.linalg, "sqrtm", lambda matrix: root(matrix))
    pack(write("real", pixels(3)), Path("shards"), 32, workers=0)
    result = score(snapshot("model", channels=1), "shards", count=2, protocol="legacy_pytorch", cross_check=True)
    assert result["clean_fid"] == pytest.approx(result["fid"], abs=0.01) and result["fid"] > 1
    assert f"FID by clean-fid  {result['clean_fid']:.4f}" in describe(result)
    assert ("ignore", None, Warning, None, 0) not in warnings.filters


def test_it_exposes_a_wrong_resize_and_takes_statistics_from_clean_fids_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(cleanfid, "__file__", str(tmp_path / "__init__.py"))
    save_statistics(pixels(2, 1), "ours.npz")
    Path("stats").mkdir()
    np.savez("stats/my-set_clean_custom_na.npz", **{key: np.load("ours.npz")[key] for key in ("mu", "sigma")})
    right, resize = score(pixels(2), "ours.npz")["fid"], networks.resize
    monkeypatch.setattr(networks, "resize", lambda images, side, kind: resize(images, side, "bilinear"))
    result = score(pixels(2), "clean-fid:my-set_clean_custom_na", cross_check=True)
    assert result["clean_fid"] == pytest.approx(right, abs=0.01) and abs(result["fid"] - right) > 1
    assert "'clean-fid:my-set_clean_custom_na' cannot be cross-checked" in notes(result)
    with pytest.raises(UserError, match="both sets are statistics"):
        score("ours.npz", "ours.npz", cross_check=True)


def test_tensorflows_resize_cannot_be_cross_checked():
    with pytest.raises(UserError, match="adm cannot be cross-checked"):
        score(pixels(2), pixels(2, 1), protocol="adm", cross_check=True)
