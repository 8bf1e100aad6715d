"""Passwords and signed queries in the URLs among the settings."""

import re
from pathlib import Path

from distgan.files import atomic

_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?\w[\w-]*=[^\s\"]*")


def without_credentials(text: str) -> str:
    return _URL_SECRETS.sub("", text) if "://" in text else text


def write_guarded(target: Path, text: str) -> None:
    """A file that has to hold credentials is for its owner alone."""
    private = any(without_credentials(line) != line for line in text.splitlines())
    with atomic(target) as partial:
        partial.touch(0o600 if private else 0o666)
        partial.write_text(text, encoding="utf-8")
