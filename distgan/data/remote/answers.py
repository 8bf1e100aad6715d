"""A server's answer that the ranks of a job share through the cache, so that only the first one asks."""

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from distgan.core.files import cache_root, locked, write_json
from distgan.data.remote.cache import STARTED, again_if_evicted
from distgan.data.sources.items import digest
from distgan.runs.folder import read_object

_FRESH_SECONDS = 60


class Answer(NamedTuple):
    time: float
    value: dict[str, Any]

    @property
    def is_fresh(self) -> bool:
        """One from before this command began may miss a change that the user made for it."""
        return self.time >= STARTED and abs(time.time() - self.time) < _FRESH_SECONDS


def shared_answer(question: list[Any], ask: Callable[[], dict[str, Any]]) -> Answer:
    def ask_now() -> Answer:
        value = ask()
        return Answer(time.time(), value)

    if os.environ.get("WORLD_SIZE", "1") == "1":  # nobody else needs it, and a dry run must write nothing
        return ask_now()
    path = cache_root().absolute() / "listings" / f"{digest(question)}.json"
    with locked(path.with_suffix(".lock")):
        stored = again_if_evicted(lambda: read_object(path))
        answer = Answer(stored.get("time", 0), stored.get("value", {}))
        if not answer.is_fresh:
            answer = ask_now()
            write_json(path, answer._asdict())
    return answer
