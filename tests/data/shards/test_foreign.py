import io
import json
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image

from distgan.config.data import DataSettings
from distgan.core.errors import UserError
from distgan.data.images.fitting import decode
from distgan.data.loading.dataset import open_dataset, preview_dataset
from distgan.data.packing.pack import pack
from distgan.data.shards import foreign
from distgan.data.sources.registry import open_source
from tests.data.making import encoded, numbered, take, write_files, write_tar
from tests.data.servers import Files, serving


def dataset(path, **settings):
    return open_dataset(DataSettings(path=str(path), **settings))


def shard(path, numbers, mode="w", **members):
    """Each keyword is a suffix, with a function from the number to that member's bytes."""
    members = {"png": numbered, **members}
    return write_tar(path, {f"{n}.{suffix}": make(n) for n in numbers for suffix, make in members.items()}, mode)


def npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


@pytest.mark.parametrize("pattern", ["", "train-{00..02}.tar", "*.tar"])
def test_uneven_shards_sorted_by_class(tmp_path, pattern):
    for label, numbers in enumerate((range(60), range(60, 100), range(100, 128))):
        with webdataset.TarWriter(str(tmp_path / f"train-{label:02d}.tar")) as writer:
            for n in numbers:
                writer.write({"__key__": f"n{n}", "png": numbered(n, 40 + n % 9, 33 + n % 5), "cls": label})
    shares = [take(tmp_path / pattern, 4, batch=32, rank=rank, ranks=2) for rank in range(2)]
    numbers, classes = (np.concatenate(parts) for parts in zip(*shares, strict=True))
    assert sorted(numbers.ravel()) == list(range(128))
    np.testing.assert_array_equal(classes, np.digitize(numbers, [60, 100]))
    assert all(len(set(batch.ravel())) > 1 for batch in classes)
    assert dataset(tmp_path / pattern).spec.size == 32


def test_one_shard_for_two_ranks_of_four_workers(tmp_path):
    path = shard(tmp_path / "a.tar", range(16), cls=lambda n: b"%d\n" % (n % 2))
    shares = [take(path, 2, batch=8, rank=rank, ranks=2, workers=4 - 4 * rank)[0] for rank in range(2)]
    assert sorted(np.ravel(shares)) == list(range(16))


def test_jpg_and_json_as_img2dataset_writes_them(tmp_path):
    files = {}
    for n in range(4):
        files[f"{n}.jpg"] = encoded(Image.new("L", (16, 16), 60 * n), "JPEG")
        files[f"{n}.json"] = json.dumps({"key": n, "label": n % 2, "class_name": "ab"[n % 2], "age": n + 0.5}).encode()
    path = write_tar(tmp_path / "00000.tar", files)
    assert (dataset(path).spec.condition.names, dataset(path).spec.channels) == (("0", "1"), 1)
    assert dataset(path, label="class_name").spec.condition.names == ("a", "b")
    assert dataset(path, label="age").spec.condition.mean == (2,)
    assert [(decode(item)[0, 0, 0], item.condition) for item in open_source(path).items()] == [
        (0, 0),
        (60, 1),
        (120, 0),
        (180, 1),
    ]
    with pytest.raises(UserError, match=r"data\.condition=vector"):
        dataset(path, label="key")
    with pytest.raises(UserError, match=r"no member or JSON key 'size'.*age"):
        dataset(path, label="size")


def test_vectors_in_members(tmp_path, capsys):
    path = shard(tmp_path / "a.tar", range(4), **{"clip.npy": lambda n: npy([n / 2, 1.5])})
    assert dataset(path).spec.condition.kind == "none"
    assert "clip.npy" in capsys.readouterr().err
    numbers, vectors = take(path, 1, label="clip.npy")
    assert vectors.reshape(4, 2).tolist() == [[n / 2, 1.5] for n in numbers.ravel()]


def test_pickled_labels_are_never_loaded(tmp_path):
    with pytest.raises(UserError, match="pickle"):
        dataset(shard(tmp_path / "a.tar", range(2), pkl=lambda n: b"x"), label="pkl")


def test_dots_litter_masks_and_scattered_members(tmp_path):
    files = {"img.v1.png": numbered(0), "img.v2.png": numbered(1), "._img.v1.png": b"x", "b.png": numbered(2)}
    files |= {"b.mask.png": numbered(99), "img.v2.cls": b"1", "b.cls": b"2", "img.v1.cls": b"0"}
    numbers, classes = take(write_tar(tmp_path / "a.tar", files), 1, batch=3)
    assert sorted(numbers.ravel()) == [0, 1, 2]
    np.testing.assert_array_equal(numbers, classes)


def test_compressed_shards_and_repacking(tmp_path):
    shard(tmp_path / "in/0.tar.gz", range(6), "w:gz", cls=lambda n: b"%d" % (n % 2))
    assert sorted(take(tmp_path / "in", 1, batch=6)[0].ravel()) == list(range(6))
    assert pack(tmp_path / "in", tmp_path / "out", 8).class_counts == (3, 3)


def test_the_index_is_built_once_for_each_content(tmp_path, monkeypatch):
    path = shard(tmp_path / "a.tar", range(4))
    first = dataset(path).fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(foreign, "_scan")
        assert dataset(path).fingerprint == first
    assert dataset(shard(tmp_path / "b.tar", range(4))).fingerprint == first
    assert dataset(shard(path, range(1, 5))).fingerprint != first


@pytest.mark.parametrize("harm", ["cut between samples", "cut in a sample", "header", "zeroed header", "zeroed tail"])
def test_a_harmed_shard_is_never_a_shorter_one(tmp_path, harm):
    shard(tmp_path / "good.tar", range(3))
    path = shard(tmp_path / "harmed.tar", range(30))
    with tarfile.open(path) as tar:
        at = tar.getmembers()[10].offset
    data = path.read_bytes()
    tails = {"header": b"?" * 512 + data[at + 512 :], "zeroed header": bytes(512) + data[at + 512 :]}
    tails |= {"cut between samples": b"", "cut in a sample": data[at : at + 540], "zeroed tail": bytes(len(data) - at)}
    path.write_bytes(data[:at] + tails[harm])
    with pytest.raises(UserError, match=r"harmed\.tar"):
        dataset(tmp_path)


@pytest.mark.parametrize("blocks", [1, 2, 8, 20, 64, 126, 2048])
def test_whole_files_from_tar_with_any_usual_record(tmp_path, blocks):
    folder = write_files(tmp_path / "set", {f"{n}.png": numbered(n) for n in range(5)})
    subprocess.run(["tar", "-b", str(blocks), "-cf", tmp_path / "a.tar", "-C", folder, "."], check=True)
    assert len(dataset(tmp_path / "a.tar")) == open_source(tmp_path / "a.tar").count == 5


@pytest.mark.parametrize("zeros", [1024, 3072, 4096, 5120, 9216, 147456])
def test_only_the_end_mark_or_a_whole_record_is_padding(tmp_path, zeros):
    path = shard(tmp_path / "a.tar", range(8), cls=lambda n: b"0")
    path.write_bytes(path.read_bytes()[: 8 * 2048] + bytes(zeros))
    for count in (lambda: len(dataset(path)), lambda: open_source(path).count):
        if zeros in (1024, 4096):
            assert count() == 8
        else:
            with pytest.raises(UserError, match=r"a\.tar is zeroed from byte 16,384"):
                count()


def test_a_hot_pixel_does_not_hide_twelve_bits(tmp_path):
    frame = np.full((8, 8), 3000, np.uint16)
    frame[0, 0] = 65535
    with pytest.raises(UserError, match="reach only 3000 of 65535"):
        dataset(shard(tmp_path / "a.tar", range(2), png=lambda n: encoded(frame)))
    frame[0, 1] = 30000  # a star
    assert len(dataset(shard(tmp_path / "b.tar", range(2), png=lambda n: encoded(frame)))) == 2


def test_one_dark_frame_is_no_dark_set(tmp_path):
    def frame(n):
        return encoded(np.full((8, 8), 60000 if n else 900, np.uint16))

    assert len(dataset(shard(tmp_path / "a.tar", range(4), png=frame))) == 4


@pytest.mark.parametrize("version", ["INDEXING_VERSION", "READING_VERSION"])
def test_an_index_does_not_outlive_the_rules_that_made_it(tmp_path, monkeypatch, version):
    path = shard(tmp_path / "a.tar", range(2))
    first = dataset(path)
    monkeypatch.setattr(foreign, version, 0)
    assert dataset(path).shards.index != first.shards.index
    assert dataset(path).fingerprint == first.fingerprint


def ppm(n):
    return b"P6 8 8 255\n" + bytes([n]) * 192


STORED_FINGERPRINTS = {
    "1c7240eabae869681e6158137ba986f3": {"cls": lambda n: b"%d" % (n % 3)},
    "a8f9edd9e391822719930d4ae55453ce": {
        "json": lambda n: b'{"key": %d, "label": "%s"}' % (n, b"ab"[n % 2 :][:1]),
        "txt": lambda n: b"hi",
    },
    "b233e6895a298d91d708bc00008fd991": {"mask.ppm": ppm, "txt": lambda n: b"hi"},
}


@pytest.mark.parametrize("stored", STORED_FINGERPRINTS)
def test_runs_of_the_first_release_still_know_their_shards(tmp_path, stored):
    members = {"ppm": ppm, **STORED_FINGERPRINTS[stored]}
    for part in range(2):
        numbers = reversed(range(5 * part, 5 * part + 5))
        files = {f"{n}.{suffix}": make(n) for n in numbers for suffix, make in members.items()}
        write_tar(tmp_path / f"in/data-{part}.tar", files)
    assert dataset(tmp_path / "in").fingerprint == stored


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_preview_of_local_shards_writes_nothing(tmp_path, name):
    path = shard(tmp_path / name, range(4), "w:gz" if "gz" in name else "w", cls=lambda n: b"%d" % (n % 2))
    count, spec, _ = preview_dataset(DataSettings(path=str(path)))
    assert (count, spec.size, spec.condition.names) == (4, 8, ("0", "1"))
    assert list(tmp_path.iterdir()) == [path]


def test_a_preview_downloads_no_shard(tmp_path, packed):
    shard(shutil.copytree(packed, tmp_path / "served") / "other/0.tar", range(4))
    with serving(Files, folder=tmp_path / "served", token=None, fail_every=0, ranges=True) as server:
        other = DataSettings(path=f"{server.url}/other/{{0..0}}.tar")
        assert preview_dataset(DataSettings(path=server.url))[0] == 103
        assert preview_dataset(other) is None
        assert server.log == ["manifest.json"] and not (tmp_path / "cache").exists()
        spec = open_dataset(other).spec
        assert preview_dataset(other)[:2] == (4, spec)


def test_damaged_images_are_named_at_the_start(tmp_path):
    path = shard(tmp_path / "a.tar", range(5), png=lambda n: numbered(n)[: 50 if n == 3 else None], cls=lambda n: b"1")
    with pytest.raises(UserError, match=r"(?s)3\.png in a\.tar.*data\.skip_damaged=true"):
        dataset(path)
    assert sorted(take(path, 1, skip_damaged=True)[0].ravel()) == [0, 1, 2, 4]
    with pytest.raises(UserError, match=r"3\.png"):
        pack(path, tmp_path / "out", 8)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0.png": numbered(0), "0.cls": b"0", "1.png": numbered(1)}, r"no value in 'cls' for 1\.png"),
        ({"0.png": numbered(0), "0.cls": b"-1"}, "a class number from 0"),
        ({"0.png": numbered(0), "0.cls": b"0", "1.cls": b"0"}, r"1\.cls has no image"),
        ({"notes.txt": b""}, "no usable images"),
    ],
)
def test_bad_samples(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        dataset(write_tar(tmp_path / "a.tar", files))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "does not exist"),
        ("a-{0..1}.tar", r"a-1\.tar does not exist"),
        ("b*.tar", "No shard matches"),
        ("a-{0..1.tar", "braces"),
        ("photos", "distgan pack photos"),
        ("pipe:cat a-0.tar", "`pipe:` is not read"),
        ("", "data.path"),
    ],
)
def test_bad_paths(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    shard(tmp_path / "a-0.tar", range(2))
    (tmp_path / "photos").mkdir()
    with pytest.raises(UserError, match=message):
        dataset(path)


def test_scientific_shards_must_be_packed_and_can_be(tmp_path):
    path = shard(
        tmp_path / "0.tar", range(2), png=lambda n: encoded(np.full((8, 8), 4095, np.uint16)), cls=lambda n: b"0"
    )
    with pytest.raises(UserError, match=r"--intensity-range.*pack these shards"):
        dataset(path)
    pack(path, tmp_path / "out", 8, intensity_range=(0, 4095))
    assert decode(next(open_source(tmp_path / "out").items())).min() == 255


def test_a_packed_set_without_its_manifest_is_not_taken_for_foreign(packed, tmp_path):
    shutil.copytree(packed, tmp_path / "copy", ignore=lambda *_: ["manifest.json", "shard-000002.tar"])
    with pytest.raises(UserError, match=r"lost its manifest\.json"):
        dataset(tmp_path / "copy")
