"""Signs of life between ranks, which need neither a collective nor a file."""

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
        self._known: dict[int, Heartbeat] = {}
        self._store: dist.Store | None = None
        self._request: threading.Thread | None = None

    def swap(self, own: Heartbeat, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        """Post `own` and ask about `ranks`. Gives the last that is known of each rank: {} if it has posted nothing."""
        self._known[self._runtime.rank] = own
        if self._runtime.world_size > 1 and not (self._request and self._request.is_alive()):
            self._request = threading.Thread(target=self._exchange, args=(own, ranks), daemon=True)
            self._request.start()
            self._request.join(self._patience)
        return dict(self._known)

    def _exchange(self, own: Heartbeat, ranks: Iterable[int]) -> None:
        try:
            store = self._store = self._store or _connect()
            store.set(str(self._runtime.rank), json.dumps(own))
            for rank in ranks:
                self._known[rank] = json.loads(store.get(str(rank))) if store.check([str(rank)]) else {}
        except dist.DistError:
            self._store = None


def _connect() -> dist.Store:
    """A connection of its own, since torch's is taken while a rank waits on it."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=30))
    return dist.PrefixStore(f"distgan/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
