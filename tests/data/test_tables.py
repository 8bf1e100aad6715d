import json
import unicodedata

import numpy as np
import pytest

from distgan.data.conditions import Choice
from distgan.data.tables import read_labels
from distgan.errors import UserError

NAMES = ["a 1.jpg", "sub/b.v2.PNG", "café.jpg"]
CLEAN = 'file,label\na 1.jpg,Möwe\nsub/b.v2.PNG,"tench, Tinca"\ncafé.jpg,Möwe\n'
RECORDS = [{"file": name, "label": label} for name, label in zip(NAMES, ["Möwe", "tench, Tinca", "Möwe"], strict=True)]


def labels(table, where="t.csv", names=NAMES, **choice):
    return read_labels(table.encode() if isinstance(table, str) else table, where, names, Choice(**choice))[1]


def column(title, *values, separator=","):
    return "\n".join(
        f"{name}{separator}{value}" for name, value in zip(["file", *NAMES], [title, *values], strict=True)
    )


SAVED = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "windows": CLEAN.encode("cp1252"),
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
    "repeated row": CLEAN + "café.jpg,Möwe\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_spreadsheets_save_them(form):
    found = labels(SAVED[form])
    assert (found.condition.names, found.values.tolist()) == (("Möwe", "tench, Tinca"), [0, 1, 0])


@pytest.mark.parametrize(
    "text",
    ["\n".join(map(json.dumps, RECORDS)), json.dumps(RECORDS), json.dumps({r["file"]: r["label"] for r in RECORDS})],
)
def test_json_forms(text):
    assert labels(text, "t.json").values.tolist() == [0, 1, 0]


def test_class_numbers_sort_as_numbers():
    found = labels(column("class", "10", "2.0", "2"))
    assert (found.condition.names, found.values.tolist()) == (("2", "10"), [1, 0, 0])


def test_names_that_a_spreadsheet_took_for_numbers():
    assert labels("id,kind\n7,x\n12,y\n", names=["0007.png", "0012.png"]).values.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("table", "choice"),
    [
        (column("age", "1.5", "20", "-3e1"), {}),
        (column("age", "1,5", "20", "-30", separator=";"), {}),
        (column("age,id", "1.5,1", "20,2", "-30,3"), {"columns": ("Age",)}),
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
        (column("age,id", "1.5,1", "2.5,2", "3.5,3"), "--columns"),
        (column("tags", "a|b", "a", "b"), "one class or several labels"),
        (column("label", "cat", "Cat", "dog"), "both 'Cat' and 'cat'"),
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


def test_a_name_that_fits_two_images():
    with pytest.raises(UserError, match="fits several images"):
        labels("file,label\n1.jpg,x\n", names=["a/1.jpg", "b/1.jpg"])


def test_unmatched_rows_and_images_are_left_out_on_request(capsys):
    kept, found = read_labels(CLEAN.replace("café", "tea").encode(), "t.csv", NAMES, Choice(), skip_unmatched=True)
    assert (kept, found.values.tolist()) == ([0, 1], [0, 1])
    assert "café.jpg" in capsys.readouterr().err
