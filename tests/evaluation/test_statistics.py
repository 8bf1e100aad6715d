"""Saved, published and cached statistics."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from distgan.config.evaluation import EvalSettings
from distgan.core.errors import UserError
from distgan.data.packing.pack import pack
from distgan.evaluation import downloads, save_statistics, score
from distgan.evaluation.statistics import summary as statistics
from tests.evaluation.making import notes, pixels, write

pytestmark = pytest.mark.usefixtures("stand_in")

GENERATED, REAL = (pixels(24), ["ant", "bee"] * 12), (pixels(30, seed=1), ["ant", "bee", "bee"] * 10)
EVERYTHING = "fid,sfid,is,kid,prdc,intra_fid,diversity,agreement,memorisation"


def values(result):
    return {name: result[name] for name in result["metrics"]}


def as_another_tools(path, keys=("mu", "sigma"), source=REAL, **more):
    save_statistics(source, "ours.npz", metrics="all")
    np.savez(path, **{key: np.load("ours.npz")[key] for key in keys}, **more)
    return path


def test_statistics_stand_in_for_either_side():
    save_statistics(GENERATED, "a.npz", metrics="all")
    save_statistics(REAL, "b.npz", metrics="all")
    expected = score(GENERATED, REAL, metrics=EVERYTHING)
    for sides in ((GENERATED, "b.npz"), ("a.npz", REAL), ("a.npz", "b.npz")):
        result = score(*sides, metrics=EVERYTHING)
        assert values(result) == values(expected)
        assert (result["count"], result["real_count"], result["size"]) == (24, 30, 32)


def test_statistics_that_do_not_fit_are_refused(stand_in, monkeypatch):
    save_statistics(REAL, "real.npz")
    for generated, options, message in [
        (GENERATED, {"protocol": "legacy_pytorch"}, "protocol clean, not legacy_pytorch"),
        (GENERATED, {"metrics": "kid"}, "lack what it needs"),
        (GENERATED, {"metrics": "sfid"}, "lack what it needs"),
        (GENERATED, {"size": 16}, "are 32×32, not 16×16"),
        (GENERATED, {"real_count": 10}, "no subset"),
        (pixels(9, shape=(64, 64)), {}, "--size 32"),
    ]:
        with pytest.raises(UserError, match=message):
            score(generated, "real.npz", **options)
    monkeypatch.setattr(stand_in, "sha256", "other")
    with pytest.raises(UserError, match="another extractor"):
        score(GENERATED, "real.npz")


def test_statistics_that_name_no_protocol_need_one(stand_in, monkeypatch):
    as_another_tools("bare.npz")
    with pytest.raises(UserError, match="--protocol"):
        score(GENERATED, "bare.npz")
    assert score(GENERATED, "bare.npz", protocol="clean")["fid"] == score(GENERATED, REAL)["fid"]
    with pytest.raises(UserError, match="protocol legacy_pytorch, not clean"):
        score(GENERATED, as_another_tools("cifar10_legacy_pytorch_train_32.npz"), protocol="clean")
    np.savez("clip.npz", mu=np.zeros(512), sigma=np.eye(512))
    with pytest.raises(UserError, match=r"another extractor.*512"):
        score(GENERATED, "clip.npz", protocol="clean")
    monkeypatch.setattr(stand_in, "is_standard", False)
    with pytest.raises(UserError, match="another extractor than the 2015"):
        score(GENERATED, "bare.npz", protocol="clean")


def test_damaged_and_newer_statistics_are_refused():
    np.savez("nan.npz", mu=np.full(16, np.nan), sigma=np.eye(16))
    np.savez("half.npz", mu=np.zeros(16))
    np.savez("pickle.npz", mu=np.array([{}]), sigma=np.eye(16))
    np.savez("newer.npz", distgan=json.dumps({"version": 2}))
    save_statistics(REAL, "cut.npz")
    os.truncate("cut.npz", 1000)
    for name in ("nan", "half", "pickle", "cut", "newer"):
        with pytest.raises(UserError, match="version 2" if name == "newer" else "damaged"):
            score(GENERATED, f"{name}.npz", protocol="clean")


def test_statistics_of_an_earlier_release_serve_with_a_note():
    save_statistics(REAL, "new.npz")
    with np.load("new.npz") as file:
        np.savez("old.npz", **{name: file[name] for name in file if name != "revisions"})
    new, old = score(GENERATED, "new.npz"), score(GENERATED, "old.npz")
    assert new["fid"] == old["fid"] and "another release" in notes(old) and "another release" not in notes(new)


def test_the_cache_is_not_served_once_images_are_read_another_way(stand_in, monkeypatch):
    score(GENERATED, real := write("real", *REAL))
    monkeypatch.setitem(statistics.REVISIONS, "reading", 99)
    stand_in.images_seen = 0
    score(GENERATED, real)
    assert stand_in.images_seen == 24 + 30


def test_a_signed_url_is_in_no_result_or_file(server):
    pack(write("real", *REAL), server.folder / "shards", 32, workers=0)
    url = f"{server.url}/shards?sig=SECRET"
    save_statistics(url, "real.npz", metrics="all")
    result = score(url, url, metrics="all", picture="near.png")
    assert result["reference"] == f"{server.url}/shards" and "SECRET" not in json.dumps(result)
    for path in (Path("real.npz"), *Path("cache/statistics").iterdir()):
        assert "SECRET" not in str(np.load(path)["distgan"])


def test_stats_never_overwrites_another_file():
    np.savez("images.npz", REAL[0])
    with pytest.raises(UserError, match="exists"):
        save_statistics("images.npz", "images.npz")
    assert np.array_equal(np.load("images.npz")["arr_0"], REAL[0])


def test_adm_takes_distances_from_the_statistics_and_neighbours_from_the_images():
    sample = REAL[0][:10]
    batch = as_another_tools("batch.npz", ("mu", "sigma", "mu_s", "sigma_s"), arr_0=sample)
    with pytest.raises(UserError, match="add --protocol adm"):
        score(GENERATED, batch)
    with pytest.raises(UserError, match="protocol adm, not clean"):
        score(GENERATED, batch, protocol="clean")
    whole, part = (score(GENERATED, real, protocol="adm") for real in (REAL, sample))
    assert whole["fid"] != part["fid"] and whole["recall"] != part["recall"]
    assert values(score(GENERATED, batch, protocol="adm")) == values(part) | {
        key: whole[key] for key in ("fid", "sfid")
    }
    with pytest.raises(UserError, match="are 32×32, not 16×16"):
        score(GENERATED, batch, protocol="adm", size=16)


def test_published_statistics_load_by_name_and_download_once(server, monkeypatch):
    monkeypatch.setattr(downloads, "PUBLISHED_URL", server.url)
    as_another_tools(server.folder / "toy_clean_train_32.npz")
    np.savez(server.folder / "toy_clean_train_32_kid.npz", feats=np.load("ours.npz")["features"])
    monkeypatch.setattr(downloads, "find_inception", lambda: None)
    downloads.check_weights_present(EvalSettings(every=1, metrics=("kid",), reference="clean-fid:toy_clean_train_32"))
    assert len(server.requests) == 2  # before a job is queued
    for _ in range(2):
        result = score(GENERATED, "clean-fid:toy_clean_train_32", metrics="fid,kid")
        assert values(result) == values(score(GENERATED, REAL, metrics="fid,kid"))
    assert len(server.requests) == 2
    for generated, name, message in [
        (pixels(9, shape=(64, 64)), "toy_clean_train_32", "--size 32"),
        (GENERATED, "toy_clean_test_32", r"404.*copy it to"),
        (GENERATED, "../toy", "no name of clean-fid's"),
    ]:
        with pytest.raises(UserError, match=message):
            score(generated, f"clean-fid:{name}")


def test_the_cache_serves_again_and_grows_with_the_needs(stand_in):
    real = write("real", *REAL)

    def real_images_seen(**options):
        stand_in.images_seen = 0
        assert values(score(GENERATED, real, **options)) == values(score(GENERATED, real, cache=False, **options))
        return stand_in.images_seen - 2 * 24 - options.get("real_count", 30)

    assert [real_images_seen(metrics=names) for names in ("fid", "fid", "kid", "fid", "fid,intra_fid")] == [
        30,
        0,
        30,
        0,
        0,
    ]
    assert real_images_seen(size=16) == real_images_seen(protocol="legacy_pytorch") == 30
    assert real_images_seen(real_count=10) == real_images_seen(real_count=10, seed=1) == 10
    for entry in Path("cache/statistics").iterdir():
        os.truncate(entry, 2000)
    assert [real_images_seen(), real_images_seen()] == [30, 0]


def test_changed_images_at_an_old_path_are_not_scored_stale():
    path = Path(write("real", REAL[0], suffix="bmp"), "000.bmp")
    pack("real", Path("shards"), 32, workers=0)
    before, status = [score(GENERATED, real)["fid"] for real in ("real", "shards")], path.stat()
    write("real", pixels(1, seed=5), suffix="bmp")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    pack("real", Path("shards"), 32, workers=0, overwrite=True)
    fresh = score(GENERATED, "real", cache=False)["fid"]
    assert fresh != pytest.approx(before[0])
    assert [score(GENERATED, real)["fid"] for real in ("real", "shards")] == pytest.approx([fresh, fresh])


def test_a_stray_added_later_is_reported_despite_the_cache():
    score(GENERATED, write("real", *REAL))
    Path(write("other", pixels(1, shape=(64, 64))), "000.png").rename("real/grid.png")
    assert "grid.png" in notes(score(GENERATED, "real"))


def test_jobs_can_fill_the_cache_at_once():
    real = write("real", *REAL)
    with ThreadPoolExecutor(4) as pool:
        scores = set(pool.map(lambda _: score(GENERATED, real)["fid"], range(8)))
    assert scores == {score(GENERATED, real, cache=False)["fid"]}
    assert len(list(Path("cache/statistics").iterdir())) == 1


def test_a_cache_that_cannot_be_written_loses_no_score(capsys):
    Path("cache").write_text("a file")
    assert score(GENERATED, REAL)["fid"] == score(GENERATED, REAL, cache=False)["fid"]
    assert "could not be cached" in capsys.readouterr().err
