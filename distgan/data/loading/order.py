"""Which sample comes at each position of the endless stream.

The order is a pure function of the seed and the set, so the whole state of a stream is its position. It is part of the
released format: a run that an earlier version began must go on in the same order.
"""

import numpy as np

RUN_BYTES = 4_000_000
WINDOW_RUNS = 2048
_ROUNDS = 8


def run_length(count: int, stored_bytes: int) -> int:
    """Samples in a run: neighbours in the shards that one request fetches together."""
    return max(1, RUN_BYTES * count // stored_bytes)


class Shuffled:
    """Each sample once an epoch.

    An epoch deals the runs to windows of about 8 GB at random, and shuffles the samples of each window. So a set of up
    to 8 GB is shuffled as a whole, and a larger one needs only one window at a time in a cache.
    """

    def __init__(self, count: int, run: int, seed: int, window_runs: int = WINDOW_RUNS) -> None:
        self.count, self.run, self.seed = count, run, seed
        self.window = -(-count // -(-count // (run * window_runs)))
        self.windows = -(-count // self.window)

    def samples(self, positions: np.ndarray) -> np.ndarray:
        epoch, within = np.divmod(positions, self.count)
        window, place = np.divmod(within, self.window)
        start = window * self.window
        place = permute(place, np.minimum(self.window, self.count - start), _key(self.seed, 0, epoch, window))
        return self._dealt(start + place, epoch)

    def window_at(self, position: int) -> int:
        """Counted through all epochs."""
        epoch, within = divmod(position, self.count)
        return epoch * self.windows + within // self.window

    def run_starts(self, window: int) -> np.ndarray:
        """A sample of each run in a window."""
        epoch, window = divmod(window, self.windows)
        end = min((window + 1) * self.window, self.count)
        places = np.append(np.arange(window * self.window, end, self.run), end - 1)
        return self._dealt(places, np.full_like(places, epoch))

    def _dealt(self, places: np.ndarray, epoch: np.ndarray) -> np.ndarray:
        """The sample at each place, once the runs are shuffled. The short last run goes between any two others."""
        full, rest = divmod(self.count, self.run)
        if self.windows == 1:
            return places
        gap = (_key(self.seed, 1, epoch) % np.uint64(full + 1)).astype(np.int64) * self.run
        in_short = (places >= gap) & (places < gap + rest)
        run, offset = np.divmod(np.where(in_short, 0, places - rest * (places >= gap)), self.run)
        shuffled = permute(run, np.full_like(run, full), _key(self.seed, 2, epoch)) * self.run + offset
        return np.where(in_short, full * self.run + places - gap, shuffled)


class Balanced:
    """Each class once a round, in a fresh order. A class shows all its images before it repeats one."""

    windows = 1

    def __init__(self, classes: np.ndarray, seed: int) -> None:
        self.seed = seed
        self.by_class = np.argsort(classes, kind="stable").astype(np.uint32)
        counts = np.bincount(classes)
        self.counts = counts[counts > 0]
        self.starts = np.cumsum(self.counts) - self.counts

    def samples(self, positions: np.ndarray) -> np.ndarray:
        turn, place = np.divmod(positions, len(self.counts))
        chosen = permute(place, np.full_like(place, len(self.counts)), _key(self.seed, 3, turn))
        lap, member = np.divmod(turn, self.counts[chosen])
        member = permute(member, self.counts[chosen], _key(self.seed, 4, chosen, lap))
        return self.by_class[self.starts[chosen] + member].astype(np.int64)


def permute(values: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each key, a random bijection of range(size) that needs no table.

    A Feistel network permutes a square that holds the range; a value that lands outside goes round again.
    """
    result = values.astype(np.uint64)
    limits = sizes.astype(np.uint64)
    # An odd side would give only even permutations.
    sides = (2 * np.maximum(np.ceil(np.sqrt(sizes) / 2), 3)).astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        side, key = sides[pending], keys[pending]
        left, right = np.divmod(result[pending], side)
        for number in range(_ROUNDS):
            scrambled = _mix(key + (right << np.uint64(8)) + np.uint64(number)) >> np.uint64(1)
            left, right = right, (left + scrambled) % side
        result[pending] = left * side + right
        pending = pending[result[pending] >= limits[pending]]
    return result.astype(np.int64)


def _key(seed: int, purpose: int, *parts: np.ndarray) -> np.ndarray:
    key = _mix(_mix(np.array([seed % 2**64], np.uint64)) + np.uint64(purpose))
    for part in parts:
        key = _mix(key + part.astype(np.uint64))
    return key


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64, written out so that no library update can change the order."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
