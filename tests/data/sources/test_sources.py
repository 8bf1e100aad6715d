import json
import os
import pickle

import numpy as np
import pytest

from distgan.config.data import Condition
from distgan.core.errors import UserError
from distgan.data.images.fitting import decode
from distgan.data.labels.columns import LabelChoice
from distgan.data.packing.pack import pack
from distgan.data.sources import registry
from distgan.data.sources.items import InMemory, Item, Source
from distgan.data.sources.registry import open_source
from tests.data.making import class_files, contents, numbered, numbers_of, take, write_files, write_tar, write_zip

FILES = {"кот/a.v1.JPEG": numbered(0), "кот/deep/a.v2.Png": numbered(1), "sea lion/猫 1.png": numbered(2)}
LITTER = dict.fromkeys(
    ["кот/._a.v1.JPEG", ".DS_Store", "кот/Thumbs.db", ".ipynb_checkpoints/a.png", "__MACOSX/кот/b.png"], b"x"
)


def listing(source):
    """Each image's number, with its class."""
    items = pickle.loads(pickle.dumps(list(source.items())))
    names = source.condition.names or [None]
    return {numbers_of(decode(item))[0]: names[item.condition] for item in items}


def wrapped(files, folder="photos/train"):
    return {f"{folder}/{name}": data for name, data in files.items()}


def class_tars(folder):
    groups = {
        top: {n.partition("/")[2]: d for n, d in FILES.items() if n.startswith(top)} for top in ("кот", "sea lion")
    }
    return {f"{top}.tar": write_tar(folder / f"{top}.tar", files).read_bytes() for top, files in groups.items()}


CONTAINERS = {
    "zip": lambda at: write_zip(at / "a.ZIP", wrapped(FILES | LITTER)),
    "tar": lambda at: write_tar(at / "a.tar", wrapped(dict(reversed(FILES.items())) | LITTER, ".")),
    "tar.gz": lambda at: write_tar(at / "a.tar.gz", wrapped(FILES), "w:gz"),
    "tar.xz": lambda at: write_tar(at / "a.tar.xz", FILES, "w:xz"),
    "tar of tars": lambda at: write_tar(at / "a.tar", class_tars(at / "inner")),
    "folder of tars": lambda at: class_tars(at / "inner") and at / "inner",
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_an_archive_packs_to_the_bytes_of_its_folder(tmp_path, kind):
    path = CONTAINERS[kind](tmp_path)
    assert listing(open_source(path)) == {0: "кот", 1: "кот", 2: "sea lion"}
    pack(write_files(tmp_path / "folder", FILES | LITTER), tmp_path / "one", 8)
    pack(path, tmp_path / "two", 8)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz", "tar.xz", "tar of tars"])
def test_a_cut_archive_is_named(tmp_path, kind):
    path = CONTAINERS[kind](tmp_path)
    os.truncate(path, 2048 if kind == "tar" else path.stat().st_size // 2)
    with pytest.raises(UserError, match=f"{path.name}.* cut"):
        open_source(path)


def test_one_folder_too_high(tmp_path):
    folder = write_files(tmp_path / "set", wrapped(class_files(6), "train") | wrapped(class_files(3), "val"))
    with pytest.raises(UserError, match=f"Give {folder / 'train'},"):
        pack(folder, tmp_path / "out", 8)
    assert not (tmp_path / "out").exists()


def test_a_lone_folder_above_the_classes_is_no_class(tmp_path):
    assert open_source(write_files(tmp_path, wrapped(class_files(6)))).condition.names == ("c0", "c1", "c2")


def test_a_class_may_be_called_train(tmp_path):
    files = {f"{name}/1.png": numbered(0) for name in ("car", "ship", "train")}
    assert open_source(write_files(tmp_path, files), strict=True).condition.names == ("car", "ship", "train")


def test_an_image_beside_the_class_folders(tmp_path):
    folder = write_files(tmp_path / "in", class_files(6) | {"grid.png": numbered(9)})
    with pytest.raises(UserError, match=r"grid\.png"):
        pack(folder, tmp_path / "out", 8)
    assert (open_source(folder).strays, open_source(folder).count) == (["grid.png"], 6)
    assert pack(folder, tmp_path / "out", 8, condition="none").count == 7


def test_links_are_followed_but_not_in_circles(tmp_path):
    folder = write_files(tmp_path / "in", {"a/0.png": numbered(0)})
    (folder / "b").symlink_to(write_files(tmp_path / "elsewhere", {"1.png": numbered(1)}))
    (folder / "a" / "loop").symlink_to(folder)
    assert listing(open_source(folder)) == {0: "a", 1: "b"}


@pytest.mark.parametrize("pairs", [None, [["00000/0.png", 2], ["00001/1.png", 0]]])
def test_stylegan_zip(tmp_path, pairs):
    files = {"00000/0.png": numbered(0), "00001/1.png": numbered(1), "dataset.json": json.dumps({"labels": pairs})}
    assert listing(open_source(write_zip(tmp_path / "a.zip", files))) == (
        {0: "2", 1: "0"} if pairs else {0: None, 1: None}
    )


def test_the_fingerprint_sees_a_rewrite_that_keeps_size_and_time(tmp_path):
    folder = write_files(tmp_path, {"0.bmp": b"a" * 9})
    before, status = open_source(folder).fingerprint(), (folder / "0.bmp").stat()
    assert open_source(folder).fingerprint() == before
    while (folder / "0.bmp").stat().st_ctime_ns == status.st_ctime_ns:
        (folder / "0.bmp").write_bytes(b"b" * 9)
    os.utime(folder / "0.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_source(folder).fingerprint() != before


STACK = np.zeros((3, 8, 8, 3), np.uint8)
STACK[..., 0] = np.arange(3)[:, None, None]


@pytest.mark.parametrize(
    ("arrays", "split", "classes"),
    [
        ({"arr_0": STACK, "arr_1": [1, 0, 1]}, None, "101"),
        ({"images": STACK.transpose(0, 3, 1, 2), "labels": ["x", "y", "x"]}, None, "xyx"),
        ({"x": np.asfortranarray(STACK), "y": [[1], [0], [1]], "class_names": ["p", "q"]}, None, "qpq"),
        ({"x_train": STACK, "y_train": [0, 0, 1], "x_test": STACK[::-1], "y_test": [1, 1, 1]}, "train", "001"),
        ({"arr_0": STACK, "mu": np.zeros(3)}, None, [None] * 3),
    ],
)
def test_npz(tmp_path, arrays, split, classes):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    assert listing(open_source(tmp_path / "a.npz", split=split)) == dict(enumerate(classes))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": STACK, "arr_1": [1, 0]}, "3 images, but arr_1"),
        ({"arr_0": STACK, "arr_1": np.array([{}, {}, {}])}, "pickles"),
        ({"arr_0": STACK / 255}, "--intensity-range"),
        ({"images": STACK, "age": [3, 4, 5]}, "--condition vector"),
        ({"mu": np.zeros(4)}, "no array of images"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        pack(tmp_path / "a.npz", tmp_path / "out", 8)


@pytest.fixture
def table(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    rows = {"img": [{"bytes": numbered(n), "path": None} for n in range(3)], "label": [1, 0, 1], "age": [0.5, 1, 2]}
    kinds = {
        "img": datasets.Image(),
        "label": datasets.ClassLabel(names=["dog", "cat"]),
        "age": datasets.Value("float32"),
    }
    return datasets.Dataset.from_dict(rows, datasets.Features(kinds))


def test_hugging_face_data_sets(tmp_path, table):
    table.to_parquet(tmp_path / "set/data/train-00000-of-00001.parquet")
    table.select([1]).to_parquet(tmp_path / "set/data/test-00000-of-00001.parquet")
    table.save_to_disk(tmp_path / "saved")
    for path in (f"hf:{tmp_path}/set", tmp_path / "set", f"hf:{tmp_path}/set/data/train*.parquet", tmp_path / "saved"):
        assert listing(open_source(path)) == {0: "cat", 1: "dog", 2: "cat"}
    assert listing(open_source(f"hf:{tmp_path}/set", split="test")) == {1: "dog"}
    ages = open_source(f"hf:{tmp_path}/set", choice=LabelChoice(columns=("age",)))
    assert [item.condition.tolist() for item in ages.items()] == [[0.5], [1], [2]]
    assert pack(f"hf:{tmp_path}/set", tmp_path / "out", 8, workers=0).class_counts == (1, 2)
    with pytest.raises(UserError, match="has the splits"):
        open_source(f"hf:{tmp_path}/set", split="validation")


def test_a_new_source_needs_only_its_opener(tmp_path, monkeypatch):
    class Counting(Source):
        condition, count = Condition(), 3

        def items(self):
            return (Item(str(n), 0, InMemory(numbered(n))) for n in range(3))

        def fingerprint(self):
            return "three"

    monkeypatch.setattr(
        registry, "OPENERS", [*registry.OPENERS, lambda path, _: Counting() if path == "count:" else None]
    )
    pack("count:", tmp_path / "out", 8)
    assert sorted(take(tmp_path / "out", 1, batch=3)[0].ravel()) == [0, 1, 2]
