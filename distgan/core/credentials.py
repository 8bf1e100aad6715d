"""Passwords and signed queries in the URLs among the settings."""

import re
from typing import Any

_USER = r"(?<=://)(?:[^/\s:?\[]*:(?!\d+[/?])[^\s@]*@)?(?:[^/\s?]*@)?"  # a password may hold / or ?, unlike a port
_QUERY = r"(?P<kept>\bhttps?://[^\s?]*)\?[^\s\"]*|(?<=\S)\?\w[\w-]*=[^\s\"]*"  # elsewhere, a lone ? is a wildcard


def without_user(text: str) -> str:
    return re.sub(_USER, "", text)


def without_credentials(text: str) -> str:
    return re.sub(_QUERY, r"\g<kept>", without_user(text)) if "://" in text else text


def without_credentials_in(value: Any) -> Any:
    """For each text in plain data, such as settings."""
    if isinstance(value, dict):
        return {key: without_credentials_in(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_credentials_in, value))
    return without_credentials(value) if isinstance(value, str) else value
