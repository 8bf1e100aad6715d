"""Labels and splits in arrays, Parquet files and Hugging Face data sets."""

import numpy as np
import pytest

from distgan.core.errors import UserError
from distgan.data.images.fitting import decode
from distgan.data.labels.columns import LabelChoice
from distgan.data.sources.registry import open_source
from tests.data.making import numbered, numbers_of, write_files

FIRST = np.zeros((3, 8, 8, 3), np.uint8)
FIRST[..., 0] = np.arange(3)[:, None, None]
SECOND = FIRST + np.array([3, 0, 0], np.uint8)
ONE_HOT = np.eye(3)[[2, 0, 1]]


def listing(path, labels=None, split=None, **choice):
    """Each image's number, with its class."""
    source = open_source(path, labels, split, LabelChoice(**choice), strict=True)
    names = source.condition.names or [None]
    found = {numbers_of(decode(item))[0]: names[item.condition] for item in source.items()}
    assert source.count in (None, len(found))
    return found


@pytest.mark.parametrize(
    ("names", "split"),
    [
        ("x_test y_test x_train y_train", "x_train"),
        ("x_test y_test x_train y_train", "train"),
        ("train_images train_labels val_images val_labels", "val_images"),
        ("train_images train_labels val_images val_labels", "validation"),
        ("testX testY trainX trainY", "train"),
        ("Xtest Ytest Xtrain Ytrain", "train"),
        ("Xte Yte Xtr Ytr", "Xtr"),
        ("x_test y_test x y", "x"),
        ("arr_0 arr_1 arr_2 arr_3", "arr_2"),
    ],
)
def test_a_split_of_arrays_has_its_own_labels(tmp_path, names, split):
    np.savez(tmp_path / "a.npz", **dict(zip(names.split(), (FIRST, [0, 0, 0], SECOND, [1, 0, 2]), strict=True)))
    assert listing(tmp_path / "a.npz", split=split) == {3: "1", 4: "0", 5: "2"}
    source = open_source(tmp_path / "a.npz", split=split)
    assert source.split == names.split()[2] and names.split()[0] in source.left_out[0]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x_train": FIRST, "x_test": SECOND, "y_test": [0, 1, 1]}, {"split": "train", "kind": "class"}, "no labels"),
        ({"x": FIRST, "x_test": SECOND}, {}, "several arrays of images"),
        ({"x": FIRST}, {"split": "test"}, "named like 'test'"),
        ({"x": FIRST, "split": ["train", "test", "train"]}, {}, "splits test, train"),
        ({"x": FIRST, "y": np.ones((3, 2))}, {"kind": "class"}, "2 classes"),
        ({"x": FIRST, "y": np.array(["猫".encode("gbk"), b"\xff", b"a"])}, {}, "--encoding"),
        ({"x": FIRST, "y": [0, 1, 100_000]}, {}, "limit is 100,000"),
        ({"x": FIRST, "y": np.zeros(3, "i4,i4")}, {}, "as numbers or as text"),
    ],
)
def test_doubtful_arrays(tmp_path, arrays, options, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        listing(tmp_path / "a.npz", **options)


@pytest.mark.parametrize(
    ("arrays", "options", "expected"),
    [
        ({"y": ONE_HOT}, {"kind": "class"}, {0: "2", 1: "0", 2: "1"}),
        ({"y": ONE_HOT > 0, "class_names": [b"p", b"q", b"r"]}, {"kind": "class"}, {0: "r", 1: "p", 2: "q"}),
        ({"y": ["01", "500", "NA"]}, {"kind": "class"}, {0: "01", 1: "500", 2: "NA"}),
        ({"y": [name.encode() for name in "猫狗猫"]}, {}, {0: "猫", 1: "狗", 2: "猫"}),
        ({"y": list("pqr"), "split": ["train", "test", "train"]}, {"split": "train"}, {0: "p", 2: "r"}),
    ],
)
def test_label_arrays(tmp_path, arrays, options, expected):
    np.savez(tmp_path / "a.npz", x=FIRST, **arrays)
    assert listing(tmp_path / "a.npz", **options) == expected


def test_labels_in_a_file_of_their_own(tmp_path):
    np.save(images := tmp_path / "x.npy", FIRST)
    np.save(tmp_path / "y.npy", [2, 0, 1])
    np.save(tmp_path / "hot.npy", ONE_HOT)
    np.save(tmp_path / "short.npy", [2, 0])
    np.savez(tmp_path / "y.npz", labels=[[2], [0], [1]])
    tables = {"y.txt": b"2\n0\n1\n", "y.csv": b"digit\n2\n0\n1\n", "by row.csv": b",file,label\n1,b,0\n0,a,2\n2,c,1\n"}
    write_files(tmp_path, tables | {"long.txt": b"a\nb\na\nb\n", "in/0.png": numbered(0)})
    for name in ("y.npy", "hot.npy", "y.npz", *tables):
        assert listing(images, tmp_path / name, kind="class") == {0: "2", 1: "0", 2: "1"}
    for source, name, message in (
        (images, "short.npy", r"3 images, but .*short\.npy has shape \(2,\)"),
        (images, "long.txt", "4 labels for 3 images"),
        (tmp_path / "in", "y.npy", "no file names"),
    ):
        with pytest.raises(UserError, match=message):
            listing(source, tmp_path / name)


@pytest.fixture
def table(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    rows = {"image": [{"bytes": numbered(n), "path": None} for n in range(3)], "label": ["NA", "None", "nan"]}
    return datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())


def test_parquet_files_of_several_splits_are_not_pooled(tmp_path, table):
    table.select([0, 1]).to_parquet(tmp_path / "set/train-0.parquet")
    table.select([2]).to_parquet(tmp_path / "set/test-0.parquet")
    pattern = f"hf:{tmp_path}/set/*.parquet"
    assert listing(pattern) == {0: "NA", 1: "None"}
    assert listing(pattern, split="test") == listing(tmp_path / "set/test-0.parquet", split="test") == {2: "nan"}
    assert listing(tmp_path / "set", split="train+test") == {0: "NA", 1: "None", 2: "nan"}
    source = open_source(tmp_path / "set")
    assert source.split == "train" and "test" in source.left_out[0]
    with pytest.raises(UserError, match="only the split test"):
        listing(tmp_path / "set/test-0.parquet", split="train")


def test_the_metadata_of_an_image_folder_stay_text(tmp_path, table):
    files = {f"{n}.png": numbered(n) for n in range(3)}
    write_files(tmp_path / "set/train", files | {"metadata.csv": b"file_name,label\n0.png,01\n1.png,1\n2.png,1.10\n"})
    assert listing(f"hf:{tmp_path}/set", kind="class") == {0: "01", 1: "1", 2: "1.10"}


def test_a_column_of_splits_in_parquet(tmp_path, table):
    table.add_column("split", ["test", "train", "train"]).to_parquet(tmp_path / "all.parquet")
    assert listing(tmp_path / "all.parquet", split="train") == {1: "None", 2: "nan"}
    with pytest.raises(UserError, match="splits test, train"):
        listing(tmp_path / "all.parquet")
    table.save_to_disk(tmp_path / "saved")
    with pytest.raises(UserError, match="no splits"):
        listing(tmp_path / "saved", split="test")
