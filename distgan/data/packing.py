"""Any source to shuffled shards. The manifest comes last, so a set that has one is whole."""

import itertools
import operator
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from distgan.config.data import DataSpec
from distgan.data.conditions import Choice, Kind, with_moments
from distgan.data.images import Range, flattened
from distgan.data.items import Source, digest, is_litter, some
from distgan.data.locations import INDEX, MANIFEST, UNFINISHED
from distgan.data.manifest import VERSION, Manifest, ShardEntry, local_manifest, local_size
from distgan.data.opening import refuse_damage
from distgan.data.shardset import class_counts, index_checksum
from distgan.data.sources import open_source
from distgan.data.spool import DAMAGED, Encoder, Encoding, Recipe, Spool, chunks, journal_type, origin, read_or_empty
from distgan.data.workers import Workers, usable_cores
from distgan.data.writer import ShardPlan, ShardWriter, SpoolDamaged
from distgan.errors import PassingFault, UserError, notify
from distgan.files import atomic, check_writable, locked, remove, write_json, write_text

SIZES = range(8, 1025)
_SHARD_BYTES = 128 * 10**6
_IMAGES_A_WORKER = 16
_SHARD_IMAGES = 10_000
_WORTH_KEEPING_BYTES = 200 * 10**6
_ENOUGH_TO_JUDGE_DEPTH = 2000


def pack(
    source: str | Path,
    out: str | Path,
    size: int,
    *,
    labels: str | Path | None = None,
    split: str | None = None,
    condition: Kind | None = None,
    columns: tuple[str, ...] = (),
    channels: int | None = None,
    encoding: Encoding = "raw",
    text_encoding: str | None = None,
    intensity_range: Range | None = None,
    bands: tuple[int, ...] | None = None,
    seed: int = 0,
    shard_size: int | None = None,
    workers: int | None = None,
    skip_damaged: bool = False,
    skip_unmatched: bool = False,
    overwrite: bool = False,
) -> Manifest:
    """The same call goes on after an interruption, and does nothing once the set is whole."""
    out, recipe = Path(out), Recipe(size, channels, encoding, intensity_range, bands, seed)
    _check_recipe(recipe)
    existing = _check_target(out)
    if overwrite or not existing:
        check_writable(out, "OUT")
    choice = Choice(condition, columns, encoding=text_encoding)
    opened = open_source(source, labels, split, choice, skip_unmatched=skip_unmatched, strict=True)
    if existing and not overwrite:
        if not _is_packed_already(existing, out, opened, recipe):
            raise UserError(f"{out} holds another packed set. Choose another folder, or replace it with --overwrite.")
        notify(f"{out} is packed already.")
        shutil.rmtree(out / UNFINISHED, ignore_errors=True)
        return existing
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    job = _Job(opened, out, recipe)
    processes = usable_cores() if workers is None else workers
    if opened.count is not None:
        processes = min(processes, opened.count // _IMAGES_A_WORKER)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(job.work / "lock", wait=False))
        except BlockingIOError:
            raise UserError(
                f"Another `distgan pack` is writing {out}. Wait for it, or choose another folder."
            ) from None
        try:
            with Workers(operator.call, processes if processes > 1 else 0) as pool:
                return job.run(pool, skip_damaged, shard_size)
        except UserError as error:
            written = sum(path.stat().st_size for path in job.work.iterdir())
            if isinstance(error, SpoolDamaged) or (
                written < _WORTH_KEEPING_BYTES and not isinstance(error, PassingFault)
            ):
                shutil.rmtree(job.work, ignore_errors=True)
                for folder in created:
                    with suppress(OSError):
                        folder.rmdir()
            raise


class _Job:
    def __init__(self, source: Source, out: Path, recipe: Recipe) -> None:
        self.source, self.out, self.recipe = source, out, recipe
        self.work = out.absolute() / UNFINISHED

    def run(self, workers: Workers, skip_damaged: bool, shard_size: int | None) -> Manifest:
        spool = self._spool()
        self._encode(spool, workers)
        journal = spool.records()
        left_out = spool.damage()
        if not skip_damaged:
            refuse_damage(left_out, "--skip-damaged")
        for message in left_out:
            notify(f"Left out: {message}")
        kept = np.flatnonzero(journal["channels"] != DAMAGED)
        if not len(kept):
            raise UserError("The source has no image that can be read.")
        self._check_depth(journal["peak"], kept, whole=True)
        order = kept[np.argsort(journal["rank"][kept], kind="stable")]
        values = journal["condition"][order]
        spec = _spec(self.source, self.recipe, int(journal["channels"].max()), values)
        entries = self._write(spool, order, spec, workers, shard_size)
        manifest = Manifest(
            count=len(order),
            spec=spec,
            class_counts=class_counts(spec.condition, values),
            sizes={f"{spec.size}x{spec.size}": len(order)},
            encoding=self.recipe.encoding,
            seed=self.recipe.seed,
            source_checksum=_source_checksum(journal["origin"], self.source, self.recipe),
            left_out=tuple(sorted(left_out)),
            index_checksum=index_checksum(self.work / INDEX),
            shards=entries,
        )
        del journal, values  # NFS cannot delete a folder with a mapped file
        self._publish(manifest)
        return manifest

    def _write(
        self, spool: Spool, order: np.ndarray, spec: DataSpec, workers: Workers, shard_size: int | None
    ) -> tuple[ShardEntry, ...]:
        journal, offsets = spool.records(), spool.offsets()
        shard_size = shard_size or min(_SHARD_IMAGES, max(1, _SHARD_BYTES * len(order) // int(journal["size"].sum())))
        parts = np.array_split(order, -(-len(order) // shard_size))
        keys = itertools.accumulate(map(len, parts), initial=0)
        writer = ShardWriter(spool.data, spec, self.recipe.encoding)
        tasks = (
            partial(writer, ShardPlan(number, next(keys), offsets[part], np.array(journal[part])))
            for number, part in enumerate(parts)
        )
        entries = []
        with atomic(self.work / INDEX) as unfinished, open(unfinished, "wb") as index:
            for entry, records in tqdm(workers.map(tasks), "writing", len(parts), unit="shard", **_BAR):
                entries.append(entry)
                index.write(records.tobytes())
        return tuple(entries)

    def _spool(self) -> Spool:
        identity, record = digest([VERSION, self.source.fingerprint(), self.recipe]), self.work / "job"
        same = record.exists() and record.read_text() == identity
        if record.exists() and not same:
            notify("The source or the options have changed since the interrupted `pack`, so it starts anew.")
        for path in self.work.iterdir():
            if path.name not in (("lock", "job", "images", "journal") if same else ("lock",)):
                path.unlink()
        write_text(record, identity)
        spool = Spool(self.work, journal_type(self.source.condition))
        if spool.count:
            notify(f"Going on after {spool.count:,} images.")
        return spool

    def _encode(self, spool: Spool, workers: Workers) -> None:
        remaining = chunks(itertools.islice(self.source.items(), spool.count, None), self.recipe.size)
        encoder = Encoder(self.recipe, spool.kind)
        with tqdm(None, "packing", self.source.count, initial=spool.count, unit="image", **_BAR) as bar:
            for records, data in workers.map(partial(encoder, chunk) for chunk in remaining):
                spool.append(records, data)
                bar.update(len(records))
                if spool.count - len(records) < _ENOUGH_TO_JUDGE_DEPTH <= spool.count:
                    self._check_depth(spool.records()["peak"], np.arange(spool.count), whole=False)

    def _check_depth(self, peaks: np.ndarray, kept: np.ndarray, whole: bool) -> None:
        """One dark image is no sign of 12 or 14 bits in a 16-bit file, but a whole dark set is."""
        peak, all_deep = int(peaks.max()), bool(peaks[kept].min() >= 0)
        if self.recipe.intensity_range:
            if whole and peak < 0:
                raise UserError("--intensity-range is for images of more than 8 bits, and there are none.")
        elif 0 <= peak < (2**14 if all_deep else 2**12) and (whole or all_deep):
            example = next(itertools.islice(self.source.items(), int(peaks.argmax()), None)).name
            raise flattened(f"{example} and the rest of the set", peak)

    def _publish(self, manifest: Manifest) -> None:
        (self.out / MANIFEST).unlink(missing_ok=True)
        for old in _own_files(self.out):
            old.unlink()
        for name in (INDEX, *(shard.name for shard in manifest.shards)):
            (self.work / name).replace(self.out / name)
        write_json(self.out / MANIFEST, manifest.model_dump())
        remove(self.work)


# A log file gets a line now and then, a terminal a live bar.
_BAR: dict = {"mininterval": 0.2 if sys.stderr and sys.stderr.isatty() else 15}


def _spec(source: Source, recipe: Recipe, channels: int, values: np.ndarray) -> DataSpec:
    earlier = source.spec or DataSpec(size=recipe.size, channels=3)
    return DataSpec(
        size=recipe.size,
        channels=3 if channels == 3 else 1,
        condition=with_moments(source.condition, values),
        intensity_range=recipe.intensity_range or earlier.intensity_range,
        bands=earlier.bands if source.spec else recipe.bands,
    )


def _source_checksum(origins: np.ndarray, source: Source, recipe: Recipe) -> str:
    bounds = recipe.intensity_range and tuple(map(float, recipe.intensity_range))
    options = (recipe.size, recipe.channels, recipe.encoding, bounds, recipe.bands, recipe.seed)
    return digest([np.sort(origins), source.condition.kind, source.condition.names, options])


def _is_packed_already(manifest: Manifest, out: Path, source: Source, recipe: Recipe) -> bool:
    if manifest.spec.size != recipe.size or source.count not in (None, manifest.count + len(manifest.left_out)):
        return False
    if any(local_size(str(out / shard.name)) != shard.bytes for shard in manifest.shards) or not (out / INDEX).exists():
        raise UserError(f"{out} holds a packed set with missing or cut files. Replace it with --overwrite.")
    items = tqdm(source.items(), "comparing", source.count, unit="image", leave=False, **_BAR)
    origins = np.fromiter((origin(item, read_or_empty(item)) for item in items), np.uint64)
    return _source_checksum(origins, source, recipe) == manifest.source_checksum


def _own_files(out: Path) -> Iterator[Path]:
    return itertools.chain(out.glob(INDEX), out.glob(f"shard-{'[0-9]' * 6}.tar"))


def _check_target(out: Path) -> Manifest | None:
    if not out.exists():
        return None
    if not out.is_dir():
        raise UserError(f"{out} is a file. Give a new or empty folder for the shards.")
    manifest = local_manifest(str(out))
    ours = set(_own_files(out)) if (out / UNFINISHED).is_dir() else set()
    others = sorted(path.name for path in out.iterdir() if not is_litter(path.name) and path not in ours)
    if others and manifest is None:
        raise UserError(f"{out} holds other files ({some(others, 3)}). Give a new or empty folder for the shards.")
    return manifest


def _check_recipe(recipe: Recipe) -> None:
    if recipe.size not in SIZES:
        raise UserError(f"--size must be from {SIZES[0]} to {SIZES[-1]} pixels, not {recipe.size}.")
    if recipe.channels not in (None, 1, 3):
        raise UserError(f"--channels must be 1 or 3, not {recipe.channels}.")
    if recipe.bands is not None and (len(recipe.bands) not in (1, 3) or min(recipe.bands) < 0):
        raise UserError("--bands takes one or three band numbers, counted from 0, such as 3,2,1.")
    if (bounds := recipe.intensity_range) and not (len(bounds) == 2 and -np.inf < bounds[0] < bounds[1] < np.inf):
        raise UserError("--intensity-range takes LOW,HIGH with LOW below HIGH, such as 0,4095.")
