"""Short news between ranks, which needs neither a collective nor a file."""

import json
import os
import threading
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from distgan.runtime.ranks import Runtime

Heartbeat = dict[str, Any]


class Heartbeats:
    """Kept in the store at which the ranks met. Its host may be what hangs, so no call waits beyond `patience`."""

    def __init__(self, runtime: Runtime, patience: float) -> None:
        self._runtime, self._patience = runtime, patience
        self._news: dict[int, Heartbeat] = {}
        self._store: dist.Store | None = None
        self._errand: threading.Thread | None = None
        self._closed = runtime.world_size == 1
        self._lock = threading.Lock()

    def swap(self, own: Heartbeat, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        """Post `own` and ask about `ranks`. Gives the last that is known of each rank: {} if it has posted nothing."""
        with self._lock:
            self._news[self._runtime.rank] = own
            if not self._closed and not (self._errand and self._errand.is_alive()):
                self._errand = threading.Thread(target=self._visit, args=(own, ranks), daemon=True)
                self._errand.start()
                self._errand.join(self._patience)
            return dict(self._news)

    def close(self) -> None:
        """After a visit that is under way: a thread inside torch must not outlive Python."""
        with self._lock:
            self._closed = True

    def _visit(self, own: Heartbeat, ranks: Iterable[int]) -> None:
        try:
            store = self._store = self._store or _connect()
            store.set(str(self._runtime.rank), json.dumps(own))
            for rank in ranks:
                self._news[rank] = json.loads(store.get(str(rank))) if store.check([str(rank)]) else {}
        except dist.DistError:
            self._store = None


def _connect() -> dist.Store:
    """A connection of its own, since torch's is taken while a rank waits on it."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=30))
    return dist.PrefixStore(f"distgan/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
