"""`python -m distgan.runtime.launcher` is `accelerate launch` for a scheduler, which has its own deadline for a stop.

On SIGTERM torch's launcher kills the ranks after 30 s, even as they save, and torch 2.11 has no setting for that.
"""

import os
import signal
from contextlib import suppress

import psutil


def pass_on(number: int, _: object) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        raise SystemExit(128 + number)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


if __name__ == "__main__":
    from accelerate.commands import launch

    os.environ["PET_SIGNALS_TO_HANDLE"] = "SIGINT,SIGHUP,SIGQUIT"
    signal.signal(signal.SIGTERM, pass_on)
    launch.main()
