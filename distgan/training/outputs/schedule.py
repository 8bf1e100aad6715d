"""What is due after which step."""

from typing import NamedTuple

from distgan.config.settings import Settings
from distgan.training.averaging.profiles import kept_averages


class Due(NamedTuple):
    fresh_means: bool
    """Only the regular lines of the log start new means, so no score, stop or end changes a later line."""
    line: bool
    score: bool
    snapshot: bool
    averages: bool
    """Besides those of each snapshot, so that a short run too fills all the places that retention has for them."""
    checkpoint: bool


def due_after(step: int, settings: Settings) -> Due:
    def falls_on(every: int) -> bool:
        return every > 0 and step % every == 0

    last = step == settings.train.steps
    regular = falls_on(settings.log.every)
    score = falls_on(settings.eval.every) or (last and settings.eval.every > 0)
    places = settings.snapshot.keep + settings.snapshot.milestones
    return Due(
        fresh_means=regular,
        line=regular or score or last,
        score=score,
        snapshot=falls_on(settings.snapshot.every) or score or last,
        averages=falls_on(-(-settings.train.steps // places)) and any(kept_averages(settings).values()),
        checkpoint=falls_on(settings.checkpoint.every) or score or last,  # any scored step may be the best
    )
