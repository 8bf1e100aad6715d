import json
import unicodedata

import numpy as np
import pytest

from distgan.core.errors import UserError
from distgan.data.labels.columns import LabelChoice
from distgan.data.labels.tables import read_labels

NAMES = ["a 1.jpg", "sub/b.v2.PNG", "café.jpg"]
CLEAN = 'file,label\na 1.jpg,Möwe\nsub/b.v2.PNG,"tench, Tinca"\ncafé.jpg,Möwe\n'
RECORDS = [{"file": name, "label": label} for name, label in zip(NAMES, ["Möwe", "tench, Tinca", "Möwe"], strict=True)]
NUMBERS = ["0.png", "1.png", "2.png"]


def labels(table, where="t.csv", names=NAMES, **choice):
    return read_labels(table.encode() if isinstance(table, str) else table, where, names, LabelChoice(**choice))[1]


def column(title, *values, separator=","):
    return "\n".join(
        f"{name}{separator}{value}" for name, value in zip(["file", *NAMES], [title, *values], strict=True)
    )


SAVED = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "big-endian": b"\xfe\xff" + CLEAN.encode("utf-16-be"),
    "unicode text": column("label", "Möwe", "tench, Tinca", "Möwe", separator="\t").encode("utf-16"),
    "semicolons": "sep=;\n" + column("Label", "Möwe", "tench, Tinca", "Möwe", separator=";"),
    "title and gaps": "My birds,\n,\n" + CLEAN.replace("\ncafé", "\n,\n\ncafé") + "\nChecked in May,\n",
    "title of two cells": "Exported,2024-05-01\n" + CLEAN,
    "units": CLEAN.replace("label\n", "label\n,-\n"),
    "no header": CLEAN.partition("\n")[2],
    "padded": CLEAN.replace(",M", " , M").replace("we\n", "we\u00a0\n"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "pandas": ',label,file\n0,Möwe,a 1.jpg\n1,"tench, Tinca",sub/b.v2.PNG\n2,Möwe,café.jpg\n',
    "windows paths": CLEAN.replace("sub/", "C:\\photos\\sub\\"),
    "bare names": CLEAN.replace("sub/", "").replace(".jpg", "").replace(".PNG", ""),
    "other suffixes": CLEAN.replace(".jpg", ".png").replace(".PNG", ".tif"),
    "row numbers": 'id,file,label\n1,a 1.jpg,Möwe\n2,sub/b.v2.PNG,"tench, Tinca"\n3,café.jpg,Möwe\n4,café.jpg,Möwe\n',
    "name and path": 'file,path,bird\na 1.jpg,x/a 1,Möwe\nb.v2.PNG,sub/b.v2,"tench, Tinca"\ncafé.jpg,x/café,Möwe\n',
    "repeated row": CLEAN + "café.jpg,Möwe\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_spreadsheets_save_them(form):
    found = labels(SAVED[form])
    assert (found.condition.names, found.values.tolist()) == (("Möwe", "tench, Tinca"), [0, 1, 0])


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS),
        json.dumps({r["file"]: r["label"] for r in RECORDS}),
        json.dumps({r["file"]: {"label": r["label"]} for r in RECORDS}),
    ],
)
def test_json_forms(text):
    assert labels(text, "t.json").values.tolist() == [0, 1, 0]


def test_class_numbers_sort_as_numbers():
    found = labels(column("class", "10", "2", "2"))
    assert (found.condition.names, found.values.tolist()) == (("2", "10"), [1, 0, 0])


def test_names_that_a_spreadsheet_took_for_numbers():
    assert labels("id,kind\n7,x\n12,y\n", names=["0007.png", "0012.png"]).values.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("table", "choice"),
    [
        (column("age", "1.5", "20", "-3e1"), {}),
        (column("age", "1,5", "20", "-30", separator=";"), {}),
        (column("age,site", "1.5,1", "20,2", "-30,3"), {"columns": ("Age",)}),
        (column("Unnamed: 0,age", "0,1.5", "1,20", "2,-30"), {"kind": "vector"}),
    ],
)
def test_real_values(table, choice):
    found = labels(table, **choice)
    assert (found.condition.kind, found.values.tolist()) == ("vector", [[1.5], [20], [-30]])
    np.testing.assert_allclose([*found.condition.mean, *found.condition.std], [-8.5 / 3, np.std([1.5, 20, -30])])


def test_embeddings_with_a_constant_component():
    rows = [json.dumps({"file": name, "clip": [0.5 * n, 0.1]}) for n, name in enumerate(NAMES)]
    condition = labels("\n".join(rows), "t.jsonl").condition
    assert (condition.names, condition.std[1]) == (("clip_0", "clip_1"), 1)


@pytest.mark.parametrize(
    ("table", "where", "choice"),
    [
        (column("hat,tie", "1,1", "0,0", "0,1"), "t.csv", {}),
        (column("hat,tie", "TRUE,yes", "FALSE,no", "false,Yes"), "t.csv", {}),
        (column("hat,tie", "1,1", "-1,-1", "-1,1"), "t.csv", {}),
        (column("tags", "tie|hat", "", "tie"), "t.csv", {"kind": "multilabel"}),
        (json.dumps(dict(zip(NAMES, [["hat", "tie"], [], ["tie"]], strict=True))), "t.json", {}),
    ],
)
def test_several_labels(table, where, choice):
    found = labels(table, where, **choice)
    assert (found.condition.kind, found.condition.names) == ("multilabel", ("hat", "tie"))
    assert found.values.tolist() == [[1, 1], [0, 0], [0, 1]]


def test_celeba_attributes():
    found = labels("2\nBald Hat Young \n1.jpg -1  1  1\n2.jpg  1 -1 -1\n", "list_attr.txt", ["1.jpg", "2.jpg"])
    assert (found.condition.names, found.values.tolist()) == (("Bald", "Hat", "Young"), [[0, 1, 1], [1, 0, 0]])


def test_whole_numbers_mean_what_the_user_says():
    table = column("age", "31", "7", "31")
    assert labels(table, kind="class").condition.names == ("7", "31")
    assert labels(table, kind="vector").values.tolist() == [[31], [7], [31]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (column("age", "31", "7", "31"), "class numbers or a quantity.*--condition vector"),
        (column("age,site", "1.5,1", "2.5,2", "3.5,3"), "--columns"),
        (column("tags", "a|b", "a", "b"), "one class or several labels"),
        (column("label", "cat", "Cat", "dog"), "both 'Cat' and 'cat'"),
        (column("label", "1", "01", "2"), "both '01' and '1'"),
        (column("code", "1.1", "1.10", "2.1"), "both '1.1' and '1.10'.*--condition class.*--condition vector"),
        (column("label", "1.1", "1.2", "1.1"), "classes or a quantity"),
        (column("age", "NA", "NA", "3.5"), "'age' of a 1.jpg is 'NA'"),
        (column("labels", '"1,2"', "1", '"2,3"'), "'1,2'.*one number or two labels"),
        (column("found", '"3,17"', "5", '"12,40"'), "one number or two labels"),
        (column("found", "1,2", "2", "2,1", separator=";"), "one number or two labels"),
        (column("label", "16 0", "7", "5"), "'16 0'.*several labels"),
        (column("tags", "haze primary", "clear primary", "water"), "several labels"),
        (column("sky", "haze primary", "clear primary", "clear primary water"), "several labels"),
        (column("label", "cat dog", "dog bird", "cat bird"), "several labels"),
        (column("category", "1.1", "1.2", "2.1"), "classes or a quantity"),
        (column("part", "train", "test", "train"), "look like splits"),
        (column("label,split", "a,train", "b,test", "a,train"), "splits test, train.*--split"),
        (column("label,type", "a,train", "b,test", "a,train"), "splits test, train.*--split"),
        (column("label", "猫、狗", "猫", "鸟"), "several labels"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
        (column("label", "1", "#REF!", "2"), "sub/b.v2.PNG is '#REF!'"),
        (column("label", "cat", "", "dog"), "no value in 'label' for sub/b.v2.PNG"),
        (column("size", "1,234", "2,500", "12", separator=";"), "'1,234'.*thousands"),
        (column("hat,tie", "1,1", "0,-1", "0,1"), "'tie' of sub/b.v2.PNG is '-1'"),
        (column("label", "a", "b,c", "d"), "line 3 has more cells"),
        (CLEAN.replace("café", "tea"), r"no row for café.jpg.*no image: 'tea.jpg' \(row 4\)"),
        (CLEAN.replace("a 1", "first"), r"no image: 'first.jpg' \(row 2\)"),
        (CLEAN + "café.jpg,dog\n", "café.jpg has another row"),
        ("file,label\n", "no rows"),
        (b"PK\3\4sheet", "Save the table as CSV"),
    ],
)
def test_doubt_is_named(table, message):
    with pytest.raises(UserError, match=message):
        labels(table)


def named(found):
    """Each image's class, or its set of labels."""
    names = np.array(found.condition.names)
    return [set(names[row > 0].tolist()) if row.ndim else str(names[row]) for row in found.values]


@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        (("猫", "狗", "猫"), None),
        (("é", "ü", "é"), None),
        (("NA", "None", "null"), None),
        (("nan", "N/A", "-"), None),
        (("yes", "no", "maybe"), None),
        (("NO", "NA", "NO"), None),
        (("007", "010", "120"), None),
        (("12345678901234567890", "12345678901234567891", "12E45"), None),
        (("golden retriever", "labrador retriever", "retriever"), None),
        (("hot dog", "not hot dog", "hot dog"), None),
        (("Mild Demented", "Very Mild Demented", "Non Demented"), None),
        (("1.1", "1.10", "01"), "class"),
        (("1", "1.0", "true"), "class"),
        (("1,234", "1,2", "nan"), "class"),
    ],
)
def test_a_class_is_the_text_that_was_written(texts, kind):
    assert named(labels(column("label", *(f'"{text}"' for text in texts)), kind=kind)) == list(texts)


@pytest.mark.parametrize(("text", "encoding"), [("猫", "gbk"), ("Möwe", "cp1252"), ("кот", "cp1251")])
def test_the_named_encoding_holds_unless_a_mark_says_otherwise(text, encoding):
    table = f"file,label\na.jpg,{text}\n"
    for codec in (encoding, "utf-8-sig", "utf-16"):
        assert named(labels(table.encode(codec), names=["a.jpg"], encoding=encoding)) == [text]


@pytest.mark.parametrize(
    ("title", "cells", "expected"),
    [
        ("tags", ("haze primary", "clear primary", ""), [{"haze", "primary"}, {"clear", "primary"}, set()]),
        ("tags", ("sea lion|seal", "sea otter", "NA"), [{"sea lion", "seal"}, {"sea otter"}, {"NA"}]),
        ("tags", ("sea lion", "red fox", ""), [{"sea lion"}, {"red fox"}, set()]),
        ("tags", ("a;b", "a, b", "tench, Tinca;a"), [{"a", "b"}, {"a", "b"}, {"tench, Tinca", "a"}]),
        ("tags", ("['a, b', 'c']", "['c' 'd']", "[]"), [{"a, b", "c"}, {"c", "d"}, set()]),
        ("tags", ("a/b", "b", "a/c"), [{"a", "b"}, {"b"}, {"a", "c"}]),
        ("tags", ("{'a', 'b'}", "('a',)", "{b,c}"), [{"a", "b"}, {"a"}, {"b", "c"}]),
        ("tags", ("猫，狗", "猫", "鸟"), [{"猫", "狗"}, {"猫"}, {"鸟"}]),
        ("tags", ("sea lion\nseal", "sea lion", ""), [{"sea lion", "seal"}, {"sea lion"}, set()]),
        ("seen", ("polar bear|", "brown bear", ""), [{"polar bear"}, {"brown bear"}, set()]),
        ("seen", ("red ball", "red cube", "blue cube"), [{"red", "ball"}, {"red", "cube"}, {"blue", "cube"}]),
        ("Smiling", ("Y", "N", "y"), [{"Smiling"}, set(), {"Smiling"}]),
        ("Target", ("16 0", "7 1", "5"), [{"16", "0"}, {"7", "1"}, {"5"}]),
        ("labels", ("1,234", "1", "0,1"), [{"1", "234"}, {"1"}, {"0", "1"}]),
        ("labels", ("0", "1", "0,1"), [{"0"}, {"1"}, {"0", "1"}]),
        ("Smiling", ("1", "-1", "-1"), [{"Smiling"}, set(), set()]),
        ("Smiling", ("0", "1.0", "0"), [set(), {"Smiling"}, set()]),
        ("Smiling", ("No", "No", "yes"), [set(), set(), {"Smiling"}]),
    ],
)
def test_labels_listed_in_one_column(title, cells, expected):
    assert named(labels(column(title, *(f'"{cell}"' for cell in cells)), kind="multilabel")) == expected


def test_names_that_share_a_word_are_not_split_on_a_guess():
    with pytest.raises(UserError, match=r"'brown\|bear' for several, or 'brown bear\|'"):
        labels(column("seen", "polar bear", "brown bear", "fox"), kind="multilabel")


def test_json_numbers_as_classes():
    table = '{"0.png": 1.1, "1.png": 1.10, "2.png": 2.0}'
    assert named(labels(table, "t.json", NUMBERS, kind="class")) == ["1.1", "1.10", "2"]


def test_a_list_whose_classes_have_spaces():
    assert named(labels("0 Boeing 737\n1 A320\n2 Boeing 747", names=NUMBERS)) == ["Boeing 737", "A320", "Boeing 747"]


def test_decimal_commas_where_they_are_usual():
    assert labels(column("dose", "0,5", "1", "1,5", separator=";")).values.tolist() == [[0.5], [1], [1.5]]
    assert labels(column("dose", '"1,2"', "1", "2"), kind="vector").values[0] == np.float32(1.2)


def test_one_hot_columns_are_classes():
    table = column("MEL,NV,UNK,BCC", "0.0,1.0,0.0,0.0", "0.0,0.0,0.0,1.0", "1.0,0.0,0.0,0.0")
    found = labels(table, kind="class")
    assert (found.condition.names, named(found)) == (("MEL", "NV", "BCC"), ["NV", "BCC", "MEL"])
    assert named(labels(column("y", '"[0, 1]"', '"[1, 0]"', '"[0, 1]"'), kind="class")) == ["1", "0", "1"]
    with pytest.raises(UserError, match=r"sub/b\.v2\.PNG 2 classes.*--condition multilabel"):
        labels(column("a,b", "0,1", "1,1", "1,0"), kind="class")


@pytest.mark.parametrize("kind", [None, "class"])
def test_imagenet_solution_files(kind):
    table = column("PredictionString", "n02 1 2 30 40 ", "n01 0 0 9 9 n01 5 5 20 20 ", "n02 7 7 8 8")
    assert named(labels(table, kind=kind)) == ["n02", "n01", "n02"]


def test_the_limit_on_classes(monkeypatch):
    monkeypatch.setattr("distgan.data.labels.columns.MAX_CLASSES", 2)
    for table, kind in (
        (column("label", "a", "b", "c"), None),
        (column("label", "1", "2", "3"), None),
        (column("tags", "a|b", "b", "c"), "multilabel"),
        (column("a,b,c", "1,0,0", "0,1,0", "0,0,1"), "class"),
    ):
        with pytest.raises(UserError, match="limit of 2"):
            labels(table, kind=kind)
