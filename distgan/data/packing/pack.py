"""Any source to shuffled shards."""

import itertools
import operator
import shutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.core.errors import PassingFault, UserError, notify
from distgan.core.files import atomic, check_writable, locked, write_text
from distgan.data.images import survey
from distgan.data.images.colour import Range
from distgan.data.images.contact_sheet import place_for_sheet, save_contact_sheet
from distgan.data.images.fitting import READING_VERSION
from distgan.data.labels.columns import Kind, LabelChoice, with_moments
from distgan.data.loading.workers import Workers, usable_cores
from distgan.data.packing.destination import LOCK, check_destination, clear_leftovers, publish
from distgan.data.packing.staging import (
    DAMAGED,
    Encoder,
    Encoding,
    PackOptions,
    Staging,
    chunks,
    journal_type,
    origin,
    read_or_empty,
)
from distgan.data.packing.writer import ShardPlan, ShardWriter, StagingDamaged
from distgan.data.remote.locations import INDEX, UNFINISHED
from distgan.data.shards.manifest import VERSION, Manifest, ShardEntry, local_size
from distgan.data.shards.opening import open_shards, refuse_damage
from distgan.data.shards.shardset import index_checksum
from distgan.data.shards.summary import packed_lines
from distgan.data.sources.items import Source, digest
from distgan.data.sources.registry import open_source

SIZES = range(8, 1025)
_SHARD_BYTES = 128 * 10**6
_IMAGES_A_WORKER = 16
_SHARD_IMAGES = 10_000
_WORTH_KEEPING_BYTES = 200 * 10**6
_ENOUGH_FOR_A_WARNING = 2000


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
    show: Callable[[str], None] | None = None,
) -> Manifest:
    """The same call goes on after an interruption, and does nothing once the set is whole.

    `show` gets an account of what was understood, for which a contact sheet is drawn in `out`.
    """
    out, options = Path(out), PackOptions(size, channels, encoding, intensity_range, bands, seed)
    _check_options(options)
    if condition == "none" and (labels or columns):
        option = "--labels" if labels else "--columns"
        raise UserError(f"`--condition none` packs no labels, so {option} would do nothing. Leave one of them out.")
    existing = check_destination(out)
    if overwrite or not existing:
        check_writable(out, "OUT")
    choice = LabelChoice(condition, columns, encoding=text_encoding)
    opened = open_source(source, labels, split, choice, skip_unmatched=skip_unmatched, strict=True)
    if opened.spec and (bands or intensity_range):
        option = "--bands" if bands else "--intensity-range"
        raise UserError(f"{option} cannot change a packed set, which holds 8-bit pictures. Pack the original images.")
    job = _Job(opened, out, options)
    if existing and not overwrite:
        manifest = job.confirm(existing, shard_size)
    else:
        manifest = job.run(usable_cores() if workers is None else workers, skip_damaged, shard_size)
    if show:
        show("\n".join(packed_lines(manifest, opened, out, job.remarks)))
        show(_sheet_lines(out))
    return manifest


def pack_source(source: Source, out: Path, options: PackOptions, skip_damaged: bool, workers: int | None) -> list[str]:
    """Into a folder that holds no whole set. Returns the account of what was understood."""
    job = _Job(source, out, options)
    manifest = job.run(usable_cores() if workers is None else workers, skip_damaged, None)
    return packed_lines(manifest, source, "Packed `data`", job.remarks)


class _Job:
    def __init__(self, source: Source, out: Path, options: PackOptions) -> None:
        self.source, self.out, self.options = source, out, options
        self.work = out.absolute() / UNFINISHED
        self.remarks: list[str] = []

    def run(self, processes: int, skip_damaged: bool, shard_size: int | None) -> Manifest:
        created = [folder for folder in (self.out, *self.out.parents) if not folder.exists()]
        if self.source.count is not None:
            processes = min(processes, self.source.count // _IMAGES_A_WORKER)
        with self._lock():
            try:
                with Workers(operator.call, processes if processes > 1 else 0) as pool:
                    manifest = self._build(pool, skip_damaged, shard_size)
                publish(manifest, self.out)
            except UserError as error:
                written = sum(path.stat().st_size for path in self.work.iterdir())
                if isinstance(error, StagingDamaged) or (
                    written < _WORTH_KEEPING_BYTES and not isinstance(error, PassingFault)
                ):
                    shutil.rmtree(self.work, ignore_errors=True)
                    for folder in created:
                        with suppress(OSError):
                            folder.rmdir()
                raise
        return manifest

    def confirm(self, manifest: Manifest, shard_size: int | None) -> Manifest:
        """That the set in the folder is the one that was asked for."""
        if shard_size and (most := max(shard.count for shard in manifest.shards)) > shard_size:
            raise UserError(f"{self.out} has shards of {most:,} images. For --shard-size to act, add --overwrite.")
        version = _version_that_packed(manifest, self.out, self.source, self.options)
        if version is None:
            raise UserError(
                f"{self.out} holds another packed set. Choose another folder, or replace it with --overwrite."
            )
        notify(f"{self.out} is packed already.")
        if version != READING_VERSION:
            self.remarks.append(
                "An earlier release packed these. If any has a colour profile, transparency or more than 8 bits, pack "
                "again with --overwrite."
            )
        if self.work.exists():
            with self._lock():
                shutil.rmtree(self.work, ignore_errors=True)
        return manifest

    def _lock(self) -> AbstractContextManager[None]:
        refusal = f"Another `distgan pack` is writing {self.out}. Wait for it, or choose another folder."
        return locked(self.work / LOCK, refusal)

    def _build(self, workers: Workers, skip_damaged: bool, shard_size: int | None) -> Manifest:
        clear_leftovers(self.out)
        reading = survey.Reading.of(self.source.items(), self.options.intensity_range, self.options.bands)
        staging = self._staging()
        self._encode(staging, reading, workers)
        journal = staging.records()
        left_out = staging.damage()
        if not skip_damaged:
            refuse_damage(left_out, "--skip-damaged")
        kept = np.flatnonzero(journal["channels"] != DAMAGED)
        if not len(kept):
            raise UserError("The source has no image that can be read.")
        self._judge(journal["traits"][kept], partial(self._name, kept), reading)
        order = kept[np.argsort(journal["rank"][kept], kind="stable")]
        values = journal["condition"][order]
        spec = _spec(self.source, self.options, int(journal["channels"].max()), values)
        entries = self._write(staging, order, spec, workers, shard_size)
        return Manifest(
            count=len(order),
            spec=spec,
            class_counts=kind_of(spec.condition).counts(values),
            sizes={f"{spec.size}x{spec.size}": len(order)},
            encoding=self.options.encoding,
            seed=self.options.seed,
            source_checksum=_source_checksum(journal["origin"], self.source, self.options, READING_VERSION),
            left_out=tuple(sorted(left_out)),
            index_checksum=index_checksum(self.work / INDEX),
            shards=entries,
        )

    def _write(
        self, staging: Staging, order: np.ndarray, spec: DataSpec, workers: Workers, shard_size: int | None
    ) -> tuple[ShardEntry, ...]:
        journal, offsets = staging.records(), staging.offsets()
        shard_size = shard_size or min(_SHARD_IMAGES, max(1, _SHARD_BYTES * len(order) // int(journal["size"].sum())))
        parts = np.array_split(order, -(-len(order) // shard_size))
        keys = itertools.accumulate(map(len, parts), initial=0)
        writer = ShardWriter(staging.data, spec, self.options.encoding)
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

    def _staging(self) -> Staging:
        identity = digest([VERSION, READING_VERSION, self.source.fingerprint(), self.options])
        record = self.work / "job"
        same = record.exists() and record.read_text() == identity
        if record.exists() and not same:
            notify("The source, the options or distgan have changed since the interrupted `pack`, so it starts anew.")
        for path in self.work.iterdir():
            if path.name not in ((LOCK, "job", "images", "journal") if same else (LOCK,)):
                path.unlink()
        write_text(record, identity)
        staging = Staging(self.work, journal_type(self.source.condition))
        if staging.count:
            notify(f"Going on after {staging.count:,} images.")
        return staging

    def _encode(self, staging: Staging, reading: survey.Reading, workers: Workers) -> None:
        remaining = chunks(itertools.islice(self.source.items(), staging.count, None), self.options.size)
        encoder = Encoder(self.options, reading, staging.kind)
        with tqdm(None, "packing", self.source.count, initial=staging.count, unit="image", **_BAR) as bar:
            for records, data in workers.map(partial(encoder, chunk) for chunk in remaining):
                staging.append(records, data)
                bar.update(len(records))
                if staging.count - len(records) < _ENOUGH_FOR_A_WARNING <= staging.count:
                    kept = np.flatnonzero(staging.records()["channels"] != DAMAGED)
                    if doubt := survey.objection(staging.records()["traits"][kept], partial(self._name, kept), reading):
                        notify(f"Unless later images differ, `pack` will stop at its end. {doubt}")

    def _judge(self, traits: np.ndarray, name_of: Callable[[int], str], reading: survey.Reading) -> None:
        if reading.intensity_range and not reading.scales_8_bits and not traits["deep"].any():
            raise UserError(
                "--intensity-range is for images of more than 8 bits, and there are none; or for 8-bit images that "
                "all stay within a range below 128, such as 0,1."
            )
        if objection := survey.objection(traits, name_of, reading):
            raise UserError(objection)
        self.remarks = survey.remarks(traits, name_of)

    def _name(self, kept: np.ndarray, number: int) -> str:
        return self.source.name_at(kept[number])


# A log file gets a line now and then, a terminal a live bar.
_BAR: dict = {"mininterval": 0.2 if sys.stderr and sys.stderr.isatty() else 15}


def _spec(source: Source, options: PackOptions, channels: int, values: np.ndarray) -> DataSpec:
    earlier = source.spec or DataSpec(size=options.size, channels=3)
    return DataSpec(
        size=options.size,
        channels=3 if channels == 3 else 1,
        condition=with_moments(source.condition, values),
        intensity_range=options.intensity_range or earlier.intensity_range,
        bands=earlier.bands if source.spec else options.bands,
    )


def _source_checksum(origins: np.ndarray, source: Source, options: PackOptions, version: int) -> str:
    bounds = options.intensity_range and tuple(map(float, options.intensity_range))
    deciding = (options.size, options.channels, options.encoding, bounds, options.bands, options.seed)
    return digest(
        [np.sort(origins), source.condition.kind, source.condition.names, deciding, *[version] * (version > 1)]
    )


def _version_that_packed(manifest: Manifest, out: Path, source: Source, options: PackOptions) -> int | None:
    """The image reader's. None if the set is of another source, or was packed with other options."""
    if manifest.spec.size != options.size or source.count not in (None, manifest.count + len(manifest.left_out)):
        return None
    if any(local_size(str(out / shard.name)) != shard.bytes for shard in manifest.shards) or not (out / INDEX).exists():
        raise UserError(f"{out} holds a packed set with missing or cut files. Replace it with --overwrite.")
    items = tqdm(source.items(), "comparing", source.count, unit="image", leave=False, **_BAR)
    origins = np.fromiter((origin(item, read_or_empty(item)) for item in items), np.uint64)
    versions = {_source_checksum(origins, source, options, n): n for n in range(1, READING_VERSION + 1)}
    return versions.get(manifest.source_checksum or "")


def _sheet_lines(out: Path) -> str:
    """It shows what training will get, as it is drawn from the shards."""
    path, notes = place_for_sheet(out), []
    if not path.exists():
        try:
            notes = save_contact_sheet(open_shards(str(out.absolute()), LabelChoice()), path)
        except OSError as error:  # the set is whole, and may lie in a folder of someone else's
            return f"sheet      none, as {path} cannot be written: {error.strerror}. `distgan inspect` draws one."
    return "\n".join(f"sheet      {line}" for line in (path, *notes))


def _check_options(options: PackOptions) -> None:
    if options.size not in SIZES:
        raise UserError(f"--size must be from {SIZES[0]} to {SIZES[-1]} pixels, not {options.size}.")
    if options.channels not in (None, 1, 3):
        raise UserError(f"--channels must be 1 or 3, not {options.channels}.")
    if options.bands is not None and (len(options.bands) not in (1, 3) or min(options.bands) < 0):
        raise UserError("--bands takes one or three band numbers, counted from 0, such as 3,2,1.")
    if (bounds := options.intensity_range) and not (len(bounds) == 2 and -np.inf < bounds[0] < bounds[1] < np.inf):
        raise UserError("--intensity-range takes LOW,HIGH with LOW below HIGH, such as 0,4095.")
