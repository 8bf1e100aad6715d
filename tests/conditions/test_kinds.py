import io
import sys
import typing

import numpy as np
import pytest
import torch

from distgan.conditions import KINDS, kind_of
from distgan.config.data import Condition
from distgan.models.conditioning import ConditionEncoder
from tests.helpers import run

NAMES = ("a", "b", "c")


def test_the_stored_record_and_the_classes_know_the_same_kinds():
    assert set(typing.get_args(Condition.model_fields["kind"].annotation)) == KINDS.keys()


def test_the_kinds_and_the_table_of_families_load_no_torch():
    script = "import sys, distgan.conditions, distgan.models.families as f; print(*f.HEADS, 'torch' in sys.modules)"
    assert run([sys.executable, "-c", script]).stdout.split()[-2:] == ["none", "False"]


@pytest.mark.parametrize(
    ("condition", "labels", "expected"),
    [
        (Condition(), [0, 0], [[1], [1]]),
        (Condition(kind="class", names=NAMES), [2, 0], [[0, 0, 1], [1, 0, 0]]),
        (Condition(kind="class", names=NAMES), [[0.5, 0.5, 0]], [[0.5, 0.5, 0]]),
        (Condition(kind="multilabel", names=NAMES), [[1, 0, 1]], [[1, 0, 1]]),
        (Condition(kind="vector", names=("a",), mean=(10,), std=(2,)), [14.0, 9.0], [[2], [-0.5]]),
    ],
)
def test_encoding(condition, labels, expected):
    assert ConditionEncoder(condition)(torch.tensor(labels)).tolist() == expected


@pytest.mark.parametrize(("name", "values"), [("class", [0, 1, 0]), ("multilabel", [[1, 0, 0], [0, 0, 0], [1, 1, 0]])])
def test_stored_conditions(name, values):
    kind = kind_of(Condition(kind=name, names=NAMES))
    stored = np.array(values, kind.stored_dtype)
    assert stored.shape[1:] == kind.shape and kind.counts(stored) == (2, 1, 0)
    assert kind.has(stored, 0).tolist() == [True, False, True]
    [(suffix, content)] = kind.members(stored[2]).items()
    assert (int(content) if suffix == "cls" else np.load(io.BytesIO(content)).tolist()) == values[2]
