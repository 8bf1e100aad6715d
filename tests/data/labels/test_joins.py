"""Which image each row of a table is about."""

import pytest

from distgan.core.errors import UserError
from distgan.data.labels.columns import LabelChoice
from distgan.data.labels.tables import read_labels
from tests.data.labels.test_tables import CLEAN, NAMES, NUMBERS, column, labels, named


def test_a_name_that_fits_two_images():
    with pytest.raises(UserError, match="fits several images"):
        labels("file,label\n1.jpg,x\n", names=["a/1.jpg", "b/1.jpg"])


def test_unmatched_rows_and_images_are_left_out_on_request():
    kept, found = read_labels(CLEAN.replace("café", "tea").encode(), "t.csv", NAMES, LabelChoice(), skip_unmatched=True)
    assert (kept, found.values.tolist()) == ([0, 1], [0, 1])
    assert "café.jpg" in found.left_out[0] and "tea.jpg" in found.left_out[1]


@pytest.mark.parametrize(
    "table",
    [
        ",file,label\n0,2.jpg,c\n1,0.jpg,a\n2,1.jpg,b",
        ",image,label\n0,2,c\n1,0,a\n2,1,b",
        "Unnamed: 0,id,label\n0,2,c\n1,0,a\n2,1,b",
        "id,image_id,label\n0,2,c\n1,0,a\n2,1,b",
        ",label\n2,c\n0,a\n1,b",
        "id,url,label\n0,http://x/q.jpg,a\n1,http://x/r.jpg,b\n2,http://x/s.jpg,c",
        "similar,file,label\n0.png,2.png,c\n1.png,0.png,a\n2.png,1.png,b",
    ],
)
def test_the_join_is_on_the_file_names(table):
    assert named(labels(table, names=NUMBERS)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (",file,label\n0,x.jpg,c\n1,y.jpg,a\n2,z.jpg,b", "column 1 .0, 1, 2. and 'file' .x.jpg"),
        ("id,image,label\n0,x,c\n1,y,a\n2,z,b", "two columns that could name"),
        ("id,name,label\n0,img2,c\n1,img0,a\n2,img1,b", "two columns that could name"),
        (",url,label\n0,http://x/2.jpg?s=1,c\n1,http://x/0.jpg?s=1,a\n2,http://x/1.jpg?s=1,b", "two columns"),
        (",stem,label\n0,x,c\n1,y,a\n2,z,b", "two columns that could name"),
        ("id,sample,label\n0,2,c\n1,0,a\n2,7,b", "two columns that could name"),
        ("left,right,label\n0.png,2.png,c\n1.png,0.png,a\n2.png,1.png,b", "two columns that could name"),
        (",file,label\n0,2.jpg,c\n1,8.jpg,a\n2,9.jpg,b", "no image: '8.jpg'"),
        ("file,label\n0.jpg,x\n0.png,a\n1.png,b\n2.png,c", "no image: '0.jpg'"),
    ],
)
def test_a_doubtful_join_is_refused(table, message):
    with pytest.raises(UserError, match=message):
        labels(table, names=NUMBERS)


def test_row_numbers_are_no_values():
    found = labels("nr,file,age\n1,2.png,9.5\n2,0.png,7.5\n3,1.png,8.5", names=NUMBERS, kind="vector")
    assert found.values.tolist() == [[7.5], [8.5], [9.5]]


def test_names_that_differ_only_in_zeros_or_case():
    found = labels("file,label\n1,w\n01,x\na,y\nA,z", names=["01.png", "1.png", "A.png", "a.png"])
    assert named(found) == ["x", "w", "z", "y"]


def joined(rows, names, **place):
    return read_labels("\n".join(["file,label", *rows]).encode(), "t.csv", names, LabelChoice(), **place)[1]


def test_rows_of_another_folder_label_nothing(tmp_path):
    (tmp_path / "north").mkdir()
    for written, names, place in (
        ("test/a.png", ["a.png"], {"folder": tmp_path / "train"}),
        ("north/a.png", ["a.png"], {"folder": tmp_path / "south"}),
        ("east/a.png", ["a.png"], {"folder": tmp_path / "in.zip/west", "others": ["east/a.png"]}),
        ("dog/a.png", ["cat/a.png", "dog/b.png"], {}),
    ):
        with pytest.raises(UserError, match=f"no image: '{written}'"):
            joined([f"{written},x"], names, **place)
    with pytest.raises(UserError, match=r"no image: 'two/b\.png'"):
        joined(["one/a.png,x", "two/b.png,y"], ["one/a.png", "one/b.png"])
    assert named(joined(["north/a.png,x"], ["a.png"], folder=tmp_path / "north_small")) == ["x"]
    assert named(joined(["/old/place/a.png,x"], ["images/a.png"], folder=tmp_path)) == ["x"]


def test_one_table_for_all_splits(tmp_path):
    rows = ["test/a.png,x", "train/a.png,y", "c.png,z"]
    found = joined(rows, ["a.png"], folder=tmp_path / "train", others=["test/a.png", "test/c.png"])
    assert named(found) == ["y"] and "test/a.png, c.png" in found.left_out[0]


@pytest.mark.parametrize(("split", "kept"), [("train", [0, 2]), ("val", [1]), ("train+val", [0, 1, 2])])
def test_a_column_of_splits(split, kept):
    table = column("split,bird", "train,a", "validation,b", "train,c").encode()
    rows, found = read_labels(table, "t.csv", NAMES, LabelChoice(), split=split)
    assert (rows, named(found)) == (kept, ["abc"[row] for row in kept])
    assert named(labels(column("mode", "bus", "train", "car"))) == ["bus", "train", "car"]
