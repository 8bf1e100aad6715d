"""What `pack` says and draws at its end."""

import sys

import numpy as np
import pytest
from PIL import Image

from distgan.data.images.lettering import Lettering
from distgan.data.packing import pack as packing
from distgan.data.packing.pack import pack
from tests.data.making import class_files, encoded, numbered, write_files
from tests.helpers import run


def shown(tmp_path, files, **options):
    pack(write_files(tmp_path / "in", files), tmp_path / "out", 8, workers=0, show=(lines := []).append, **options)
    return "\n".join(lines)


def rows_of_numbers(tmp_path):
    """Of each row of tiles, which `numbered` images it shows, from the left."""
    sheet = np.asarray(Image.open(tmp_path / "out/contact-sheet.png")).astype(int)
    lines = [tuple(dict.fromkeys(line[(line[:, 2] == 7) & (line[:, 1] == 0), 0].tolist())) for line in sheet]
    return [line for line, above in zip(lines[1:], lines, strict=False) if line and not above]


def test_the_split_the_classes_and_what_was_left_out_and_cut(tmp_path):
    files = {f"train/{name}": data for name, data in class_files(7, 2).items()}
    files |= {"train/c1/wide.png": numbered(9, 32), "train/c0/cut.png": b"x", "test/c0/a.png": numbered(50)}
    text = shown(tmp_path, files, split="train", skip_damaged=True)
    for part in (
        "split      train",
        "4  c0",
        "4  c1",
        "c0/cut.png",
        "1 of the 8 images",
        "75%",
        "out/contact-sheet.png",
    ):
        assert part in text
    assert any("test" in line for line in text.splitlines() if line.startswith("left out"))
    assert list(map(set, rows_of_numbers(tmp_path))) == [{0, 2, 4, 6}, {1, 3, 5, 9}]


def test_the_stored_values_stand_beside_the_range(tmp_path):
    files = {f"{n}.tif": encoded(np.full((8, 8), n - 0.5, np.float32), "TIFF") for n in range(3)}
    text = shown(tmp_path, files, intensity_range=(0, 255))
    assert "range      0 to 255" in text and "run from -0.5 to 1.5" in text


def test_a_long_dark_start_gives_a_warning_and_no_refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(packing, "_ENOUGH_FOR_A_WARNING", 1)
    shown(tmp_path, {f"{n}.png": encoded(np.full((8, 8), n, np.uint16)) for n in (100, 60000)})
    assert "reach only 100 of 65535" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("condition", "table", "rows"),
    [
        ("multilabel", "file,a,b\np0,1,0\np1,1,1\np2,0,1\n", [{0, 1}, {1, 2}]),
        ("vector", "file,a,b\np0,2.5,1\np1,0.5,3\np2,1.5,2\n", [(1, 2, 0), (0, 2, 1)]),
    ],
)
def test_each_label_or_value_has_a_row(tmp_path, condition, table, rows):
    (tmp_path / "t.csv").write_text(table)
    shown(tmp_path, {f"p{n}.png": numbered(n) for n in range(3)}, labels=tmp_path / "t.csv", condition=condition)
    assert list(map(type(rows[0]), rows_of_numbers(tmp_path))) == rows


def test_many_classes_are_shown_from_the_first_to_the_last(tmp_path):
    shown(tmp_path, {f"c{n:02}/a.png": numbered(n) for n in range(45)})
    rows = rows_of_numbers(tmp_path)
    assert (len(rows), rows[0], rows[-1]) == (20, (0,), (44,))


def written(lettering, text):
    lettering.write(image := Image.new("RGB", (200, 20), "white"), 0, 0, text, 200, (0, 0, 0))
    return image.tobytes()


def test_names_in_any_script_can_be_told_apart():
    lettering, names = Lettering(), ["кот", "пёс", "猫", "狗", "a" * 300 + "1", "a" * 300 + "2", "two\nlines"]
    assert len({written(lettering, name) for name in names}) == len(names)


def test_european_names_need_no_font_or_program_of_the_system(tmp_path):
    code = "from distgan.data.images.lettering import Lettering\n"
    code += "(pen := Lettering()).width('Łódź crème γάτα пёс \\u732b'); print(ascii(pen.lacking))"
    bare = dict.fromkeys(("PATH", "XDG_DATA_HOME", "XDG_DATA_DIRS"), str(tmp_path))
    assert run([sys.executable, "-c", code], bare).stdout == "{'\\u732b'}\n"
