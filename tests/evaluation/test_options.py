"""Each option acts, or is named; and the table says only what was measured."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from distgan.core.errors import UserError
from distgan.evaluation import save_statistics, score
from distgan.evaluation.options import Options
from distgan.evaluation.tables import describe
from tests.evaluation.making import notes, pixels, snapshot, write

pytestmark = pytest.mark.usefixtures("stand_in")

VALUES = {
    "metrics": "kid",
    "protocol": "legacy_pytorch",
    "count": 4,
    "real_count": 4,
    "seed": 5,
    "truncation": 0.5,
    "model_frequencies": True,
    "size": 16,
    "any_size": True,
    "channels": 1,
    "intensity_range": (0, 4095),
    "real_range": (0, 4095),
    "bands": (2, 1, 0),
    "labels": "t.csv",
    "condition": "vector",
    "columns": ("age",),
    "split": "train",
    "encoding": "gbk",
    "picture": "near.png",
    "precision": "bf16",
}
ONLY_SPEED = {"batch_size", "workers", "cache"}


def test_every_option_is_listed():
    assert {field.name for field in fields(Options)} == VALUES.keys() | ONLY_SPEED | {"cross_check"}


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("real", ["real.npz", "model"])
def test_an_option_changes_the_result_or_is_named(name, real):
    save_statistics(pixels(8, 1), "real.npz", metrics="all")
    usual = {"real_count": 8} if real == "model" and snapshot("model") else {}
    try:
        result = score(pixels(8), real, **usual | {name: VALUES[name]})
    except UserError as error:
        assert {"intensity_range": "--range", "real_count": "count"}.get(name, f"--{name}").replace("_", "-") in str(
            error
        )
    else:
        plain = score(pixels(8), real, **usual)
        acted = any(result.get(key) != plain[key] for key in ("fid", "protocol", "arithmetic"))
        assert acted or "changes nothing here" in notes(result)


@pytest.mark.parametrize("options", [{"real_count": 4}, {"truncation": 0.5}, {"metrics": "psnr"}, {"split": "train"}])
def test_statistics_refuse_what_they_cannot_use(options):
    with pytest.raises(UserError, match=f"--{next(iter(options)).replace('_', '-')}"):
        save_statistics(pixels(8), "real.npz", **options)


def test_a_table_in_another_encoding():
    write("real", pixels(8))
    rows = "".join(f"{n:03}.png,{'鸟鱼'[n % 2]}\n" for n in range(8))
    Path("t.csv").write_bytes(f"file,label\n{rows}".encode("gbk"))
    generated = pixels(8, 1), list("鸟鱼" * 4)
    for options in ({}, {"encoding": "raw"}):
        with pytest.raises(UserError, match="--encoding"):
            score(generated, "real", labels="t.csv", **options)
    result = score(generated, "real", labels="t.csv", encoding="gbk", metrics="intra_fid")
    assert {row["name"]: row["real_count"] for row in result["classes"]} == {"鸟": 4, "鱼": 4}


def test_no_spread_is_shown_where_nothing_varies():
    result = score(pixels(3), pixels(3, 1), metrics="kid,is")
    assert (result["kid_std"], result["is_std"]) == (None, None) and "±" not in describe(result)


def test_the_worst_classes_are_scored_ones():
    names = np.array([f"class-{letter}" for letter in "abcdefghijklmn"])
    result = score((pixels(12), names[-3:].repeat(4)), (pixels(56, 1), names.repeat(4)), metrics="intra_fid")
    rows = [line.split()[0] for line in describe(result).splitlines() if line.startswith("class-")]
    excess = {row["name"]: row["excess"] for row in result["classes"] if row["count"]}
    assert rows == sorted(excess, key=excess.get, reverse=True) and "11 more" in describe(result)
