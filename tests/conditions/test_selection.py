"""Classes, labels and values as users name them."""

import unicodedata

import numpy as np
import pytest

from distgan.conditions.parsing import parse_indices
from distgan.core.errors import UserError
from tests.snapshots.making import ANIMALS, arrays, files_in, make_snapshot, sample

NUMBERS = ("1", "10", "2")


@pytest.mark.parametrize(
    ("text", "names", "indices"),
    [
        ("3,1", ANIMALS, [3, 1]),
        ("dog, 0,", ANIMALS, [1, 0]),
        ("1-3", ANIMALS, [1, 2, 3]),
        ("2", NUMBERS, [2]),
        ("10,#0,1-2", NUMBERS, [1, 0, 2]),
        ("7", ("003", "007"), [1]),
        ("18-25", ("0-17", "18-25"), [1]),
        ("tench, Tinca tinca", ("eel", "tench, Tinca tinca"), [1]),
        ('"a, b",c', ("c", "a, b"), [1, 0]),
        ("café", ("tea", unicodedata.normalize("NFD", "café")), [1]),
    ],
)
def test_names_and_numbers(text, names, indices):
    assert parse_indices([text], names) == indices


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("dgo", ANIMALS, "Did you mean 'dog'"),
        ("4", ANIMALS, "from 0 to 3"),
        ("-1", ANIMALS, "knows no '-1'"),
        ("0-99999999999", ANIMALS, "from 0 to 3"),
        ("3-1", ANIMALS, "empty"),
        (",", ANIMALS, "at least one"),
        ("0", NUMBERS, "'#0'"),
        ("crane", ("crane", "crane"), "2 classes"),
    ],
)
def test_unclear_classes_are_refused(text, names, message):
    with pytest.raises(UserError, match=message):
        parse_indices([text], names)


def test_vector_values(tmp_path):
    model = make_snapshot(tmp_path / "model", kind="vector", names=("age", "angle"))
    images, values = arrays(model, tmp_path, values=["30,-5", "angle=-5,age=70"], count=4)
    assert values.tolist() == [[30, -5], [70, -5]] * 2
    assert not np.array_equal(images[0], images[1])
    _, values = arrays(model, tmp_path, values=["age=30"], count=20)
    assert set(values[:, 0]) == {30} and len(set(values[:, 1])) > 10 and values[:, 1].min() >= 20
    assert len(np.unique(arrays(model, tmp_path, count=40)[1], axis=0)) > 20
    np.save(tmp_path / "rows.npy", [[30, -5], [30, -5]])
    first, second = arrays(model, tmp_path, values=[f"{tmp_path}/rows.npy"], count=2)[0]
    assert np.array_equal(first, images[0]) and not np.array_equal(second, first)
    files = files_in(sample(model, tmp_path / "out", values=["age=30", "age=40"], count=2))
    assert list(files) == ["age=30/000000.png", "age=40/000000.png"]


def test_multilabel_values(tmp_path):
    model = make_snapshot(tmp_path / "model", kind="multilabel")
    _, labels = arrays(model, tmp_path, values=["dog,owl", "none", "1,0,0,1"], count=3)
    assert labels.tolist() == [[0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 1]]
    _, labels = arrays(model, tmp_path, classes=["fox"], count=30)
    assert labels[:, 2].all() and 0 < labels[:, 0].mean() < 1


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("none", {"classes": ["0"]}, "unconditional"),
        ("class", {"values": ["1"]}, "Use --classes"),
        ("class", {"classes": ["0-3"], "count": 2}, "is the total"),
        ("class", {"truncation": float("nan")}, "0 or more"),
        ("class", {"count": 10**9}, "at most"),
        ("vector", {"classes": ["0"]}, "Use --values"),
        ("vector", {"values": ["1,2"]}, "takes 4"),
        ("vector", {"values": ["cat=inf"]}, "finite"),
        ("vector", {"values": ["dgo=1"]}, "Did you mean 'dog'"),
        ("multilabel", {"values": ["cat=2"]}, "between 0"),
        ("image", {}, "distgan enlarge"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, kind, options, message):
    model = make_snapshot(
        tmp_path / "model", kind, **{"architecture": "superres", "size": 32} if kind == "image" else {}
    )
    with pytest.raises(UserError, match=message):
        sample(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
