"""Whatever `distgan.train` is given as `data`, as shards."""

import itertools
import os
import re
import shutil
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from distgan.config.data import DataSettings, DataSpec
from distgan.core.errors import UserError, notify
from distgan.core.files import locked
from distgan.data.images.decoding import size_of
from distgan.data.labels.columns import LabelChoice
from distgan.data.layouts.tar_names import are_numbered
from distgan.data.loading.dataset import Preview
from distgan.data.objects.containers import reading_alone
from distgan.data.objects.source import ObjectSource
from distgan.data.packing.pack import SIZES, pack_source
from distgan.data.packing.staging import PackOptions
from distgan.data.remote.locations import MANIFEST, is_pattern, is_remote, is_shard, local_path
from distgan.data.shards.inspection import account
from distgan.data.sources.items import Source, digest, is_image, is_litter
from distgan.data.sources.registry import open_source
from distgan.data.sources.trees import MOST_STRAYS

_WORTH_WORKERS = _LOOKED_AT = 200
_SETTINGS = {
    "--condition ": "data.condition=",
    "--columns ": "data.label=",
    "--columns": "data.label",
    "--skip-damaged": "data.skip_damaged=true",
}
_RANDOM = (
    "`data` gives other items each time it is read, as with random transforms or shuffling. One reading is packed, and "
    "training sees only that copy. For fresh flips and crops at each step, use distgan's augmentation settings."
)


def as_shards(data: Any, settings: DataSettings, folder: Path, largest: int | None = None) -> str:
    """The value for `data.path`. What is not shards is packed below `folder`, once for each content and options.

    Without `data.size` the images must share one, unless the `largest` that will do is given.
    """
    with _in_terms_of_settings():
        if not isinstance(data, str | os.PathLike):
            with reading_alone():
                objects = ObjectSource(data, LabelChoice.of(settings))
                return str(_pack_object(objects, settings, folder.absolute(), largest))
        path = os.fspath(data)
        if _is_shards(path):
            return path
        if folder.resolve().is_relative_to(Path(path).expanduser().resolve()):
            raise UserError(f"The run folder lies in {path}, so its samples would count as data. Choose another.")
        source = open_source(path, choice=LabelChoice.of(settings), strict=True)
        out = folder.absolute() / _name(source.fingerprint(), settings)
        if not (out / MANIFEST).exists():
            _pack(source, settings, out, largest)
        return str(out)


def preview_unpacked(path: str, settings: DataSettings, largest: int) -> Preview | None:
    """What `as_shards` would make, but taken to be in colour. None for shards."""
    if _is_shards(path):
        return None
    with _in_terms_of_settings():
        source = open_source(path, choice=LabelChoice.of(settings), strict=True)
        size = settings.size or _usual_size(source, largest)
        counts = Counter(item.condition if isinstance(item.condition, int) else 0 for item in source.items())
    spec = DataSpec(size=size, channels=settings.channels or 3, condition=source.condition)
    return Preview(counts.total(), spec, list(counts.values()))


def _is_shards(path: str) -> bool:
    """Whether training reads this as it is."""
    if is_remote(path):
        return True
    local = Path(local_path(path))
    if local.is_dir():
        names = [name for name in os.listdir(local) if not is_litter(name)]
        tars = list(filter(is_shard, names))
        pictured = sum(map(is_image, names)) > MOST_STRAYS or any((local / name).is_dir() for name in names)
        return bool(tars) and (are_numbered(tars) or not pictured)
    return (is_pattern(path) and not path.endswith(".parquet")) or is_shard(path) or local.name == MANIFEST


def _pack_object(source: ObjectSource, settings: DataSettings, folder: Path, largest: int | None) -> Path:
    """Randomness that no seed governs leaves only the labels and their counts to know a set by."""
    first_read = source.fingerprint()
    out, unrepeatable = (folder / _name(mark, settings) for mark in (first_read, source.outline))
    if out.exists():
        return out
    is_random = source.is_random()
    if unrepeatable.exists() and all(source.items()) and source.fingerprint() != first_read:
        notify(f"`data` is random, so only its labels are compared with the copy in {unrepeatable}, which is used.")
        return unrepeatable
    if source.black is not None:
        notify(f"The floats in `data` are read as running from {source.black} (black) to 1 (white).")
    work = folder / ".unfinished"
    with locked(folder / ".lock"):
        shutil.rmtree(work, ignore_errors=True)  # a second reading may have another order, so none is continued
        _pack(source, settings, work, largest)
        out = out if source.fingerprint() == first_read else unrepeatable
        if not out.exists():
            work.rename(out)
    if is_random or out == unrepeatable:
        notify(_RANDOM)
    return out


def _name(fingerprint: str, settings: DataSettings) -> str:
    return digest([fingerprint, settings.size, settings.channels, settings.skip_damaged])[:16]


def _pack(source: Source, settings: DataSettings, out: Path, largest: int | None) -> None:
    workers = 0 if source.count and source.count < _WORTH_WORKERS else settings.workers
    size = settings.size or (_usual_size(source, largest) if largest else _shared_size(source))
    options = PackOptions(size, settings.channels, workers=workers, skip_damaged=settings.skip_damaged)
    manifest, remarks = pack_source(source, out, options)
    notify(account(manifest, source, "Packed `data`", remarks))


def _sizes(source: Source, every: int = 1) -> Iterator[tuple[tuple[int, ...], str]]:
    for item in itertools.islice(source.items(), 0, None, every):
        with suppress(Exception):  # packing names the damaged images
            payload = item.read()
            yield payload.shape[:2] if isinstance(payload, np.ndarray) else size_of(payload), item.name


def _usual_size(source: Source, largest: int) -> int:
    """So that most images are shrunk, and none is enlarged without need."""
    spread = _sizes(source, every=-(-(source.count or 1) // _LOOKED_AT))  # the first may all be of one class
    sides = [min(size) for size, _ in itertools.islice(spread, _LOOKED_AT)]
    return max(SIZES[0], min(statistics.median_low(sides or [largest]), largest))


def _shared_size(source: Source) -> int:
    sizes: dict[tuple[int, ...], str] = {}
    for size, name in _sizes(source):
        sizes.setdefault(size, name)
        if len(sizes) > 1:
            break
    height, width = next(iter(sizes), (SIZES[0], SIZES[0]))
    if len(sizes) > 1 or height != width or width not in SIZES:
        examples = " and ".join(f"{name} is {width}x{height}" for (height, width), name in sizes.items())
        raise UserError(
            f"In `data`, {examples}. Choose the side of the square training images, from {SIZES[0]} to {SIZES[-1]}, "
            'as in `settings={"data.size": 64}`.'
        )
    return width


@contextmanager
def _in_terms_of_settings() -> Iterator[None]:
    """The sources name the options of `pack`. Some of them have no setting."""
    try:
        yield
    except UserError as error:
        message = re.sub("|".join(_SETTINGS), lambda option: _SETTINGS[option[0]], str(error))
        if re.search(r"[ `]--[a-z]", message):
            message += " Only `distgan pack` has that option: give its output as `data`, or change the data itself."
        error.args = (message,)
        raise
