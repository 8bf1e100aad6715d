"""Text in any script on a picture. Pillow has no fallback between fonts, and its own font has little but ASCII."""

import functools
import itertools
import math
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_MOST_LETTERS = 80
_NO_LETTER = "\U0010fffe"
_INSTALLED = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "DroidSansFallbackFull.ttf")  # Pillow looks for these
_faces = [(str(Path(__file__).with_name("DejaVuSans.ttf")), 0), *((name, 0) for name in _INSTALLED)]
Face = tuple[str, int]  # a file, and a font's index in it


class Lettering:
    def __init__(self, size: int = 14) -> None:
        self.size = size
        self.plain: Any = ImageFont.load_default(self.size)
        self.lacking: set[str] = set()
        """Letters that no font has. They are written by their codes."""

    def width(self, text: str) -> int:
        return math.ceil(sum(font.getlength(run) for font, run in self._runs(text[:_MOST_LETTERS])))

    def write(self, image: Image.Image, left: float, top: int, text: str, room: int, ink: tuple[int, ...]) -> None:
        """What does not fit loses its middle, since long names often differ only at one end."""
        shown, kept = text, min(len(text), _MOST_LETTERS) // 2
        while kept and (len(shown) > _MOST_LETTERS or self.width(shown) > room):
            kept -= 1
            shown = f"{text[:kept]}...{text[len(text) - kept :]}"
        for font, run in self._runs(shown):
            ImageDraw.Draw(image).text((left, top + self.size), run, ink, font, anchor="ls")
            left += font.getlength(run)

    def _runs(self, text: str) -> list[tuple[Any, str]]:
        """One font writes all the letters that it has, so that a word is shaped as a whole."""
        text = "".join(letter if letter.isprintable() else " " for letter in text)
        if text.isascii():
            return [(self.plain, text)]
        self.lacking.update(itertools.filterfalse(_face_for, text))
        text = "".join(letter if _face_for(letter) else f"U+{ord(letter):04X} " for letter in text)
        main = _face_for(max(text))
        runs = itertools.groupby(text, lambda letter: main if _has(main, letter) else _face_for(letter))
        return [(_font(face, self.size), "".join(run)) for face, run in runs]


@functools.cache
def _face_for(letter: str) -> Face | None:
    return next((face for face in _candidates(letter) if _has(face, letter)), None)


def _candidates(letter: str) -> Iterator[Face]:
    """Last comes fontconfig's nearest match, where that is installed."""
    yield from _faces
    with suppress(OSError, ValueError):
        command = ["fc-match", "--format=%{index} %{file}", f"sans-serif:charset={ord(letter):x}"]
        index, path = subprocess.run(command, capture_output=True, text=True).stdout.split(" ", 1)
        if (face := (path, int(index))) not in _faces:
            _faces.append(face)
            yield face


@functools.cache
def _has(face: Face, letter: str) -> bool:
    font = _font(face, 14, ImageFont.Layout.BASIC)  # shaping sets a lone accent on a dotted circle, even if it lacks it
    return bool(font) and (letter == " " or bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER)))


@functools.cache
def _font(face: Face, size: int, layout: ImageFont.Layout | None = None) -> Any:
    with suppress(OSError):
        return ImageFont.truetype(face[0], size, face[1], layout_engine=layout)
