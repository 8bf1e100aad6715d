"""Text in any script on a picture. Pillow has no fallback between fonts, and its own font has little but ASCII."""

import functools
import itertools
import math
import subprocess
from contextlib import suppress
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_MOST_LETTERS = 80
_NO_LETTER = "\U0010fffe"


class Lettering:
    def __init__(self, size: int = 14) -> None:
        self.size = size
        self.plain: Any = ImageFont.load_default(self.size)
        self.installed: list[ImageFont.FreeTypeFont] = []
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
        """A font keeps going while it has the letters, so that a word is shaped as a whole."""
        text = "".join(letter if letter.isprintable() else " " for letter in text)
        if text.isascii():
            return [(self.plain, text)]
        font, letters = self._font_for(max(text)) or self.plain, []
        for letter in text:
            found = font if _has(font, letter) else self._font_for(letter)
            font = found or self.plain
            letters.append((font, letter if found else f"U+{ord(letter):04X} "))
        groups = itertools.groupby(letters, lambda pair: pair[0])
        return [(font, "".join(letter for _, letter in group)) for font, group in groups]

    def _font_for(self, letter: str) -> Any:
        if letter.isascii():
            return self.plain
        if font := next((font for font in self.installed if _has(font, letter)), None):
            return font
        if letter not in self.lacking:
            with suppress(OSError, ValueError):  # fontconfig gives its nearest match, even if that lacks the letter
                command = ["fc-match", "--format=%{index} %{file}", f"sans-serif:charset={ord(letter):x}"]
                index, path = subprocess.run(command, capture_output=True).stdout.split(b" ", 1)
                if _has(font := ImageFont.truetype(path, self.size, int(index)), letter):
                    self.installed.append(font)
                    return font
        if _has(self.plain, letter):
            return self.plain
        self.lacking.add(letter)
        return None


def _has(font: Any, letter: str) -> bool:
    unshaped = _unshaped(font)
    return letter == " " or bytes(unshaped.getmask(letter)) != bytes(unshaped.getmask(_NO_LETTER))


@functools.lru_cache(32)
def _unshaped(font: Any) -> Any:
    """Shaping sets a lone accent on a dotted circle, and so hides that the font lacks it."""
    return font.font_variant(layout_engine=ImageFont.Layout.BASIC) if isinstance(font.path, bytes) else font
