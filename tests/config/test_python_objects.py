"""An object's digest follows its formula, and nothing else."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from distgan.config.python_objects import object_digest, provide


def digest_of(source, **scope):
    exec(source, scope := {"__name__": "__main__", **scope})
    return object_digest(scope["term"])


@pytest.mark.parametrize(
    ("source", "holding"),
    [
        ("term = lambda p: w * p", lambda w: w),
        ("term = lambda p: w.loss.weight * p", lambda w: SimpleNamespace(loss=SimpleNamespace(weight=w))),
        ("term = lambda p: w['weight'] * p", lambda w: {"weight": w}),
        ("def scaled(p): return sum(w * x for x in p)\nterm = lambda p: scaled(p)", lambda w: w),
        ("term = (lambda weight: lambda p: weight * p)(w)", lambda w: w),
        ("class Term:\n def __init__(self): self.weight = w\nterm = Term()", lambda w: w),
    ],
)
def test_a_number_that_it_reads_counts(source, holding):
    assert digest_of(source, w=holding(0.1)) == digest_of(source, w=holding(0.1)) != digest_of(source, w=holding(0.2))


@pytest.mark.parametrize(
    ("source", "holding"),
    [
        ("term = lambda p: w.weight * p", lambda n: SimpleNamespace(weight=1, steps=n)),
        ("def term(p):\n global w\n w += 1", lambda n: n),
        ("def term(p): w.calls += 1", lambda n: SimpleNamespace(calls=n)),
        ("def term(p): w['calls'] += 1", lambda n: {"calls": n}),
        ("def term(p): w.append(p)", lambda n: [0] * n),
    ],
)
def test_its_surroundings_and_counters_do_not(source, holding):
    assert digest_of(source, w=holding(1)) == digest_of("# A comment.\n" + source, w=holding(2))


def test_a_library_is_not_followed_wherever_it_is_installed(monkeypatch):
    def with_library(constant, folder):
        library = ModuleType("library")
        library.__file__ = f"/elsewhere/{folder}/library.py"
        monkeypatch.setitem(sys.modules, "library", library)
        exec(f"def scaled(p): return {constant} * p", vars(library))
        return digest_of("term = lambda p: library.scaled(p)", library=library)

    assert with_library(1, "site-packages") == with_library(2, "site-packages")
    assert with_library(1, "project") != with_library(2, "project")


def test_objects_of_one_name_are_numbered_past_the_names_in_use():
    taken = {"<python>:len", "<python>:len_3"}
    assert provide([len, len], taken) == ["<python>:len_2", "<python>:len_4"]
