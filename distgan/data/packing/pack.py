"""Any source to shuffled shards."""

import itertools
import operator
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.core.errors import PassingFault, UserError, notify
from distgan.core.files import atomic, check_writable, remove, write_text
from distgan.data.images import survey
from distgan.data.images.contact_sheet import place_for_sheet, save_contact_sheet
from distgan.data.images.fitting import READING_VERSION
from distgan.data.labels.columns import Kind, LabelChoice, with_moments
from distgan.data.loading.workers import Workers, usable_cores
from distgan.data.packing.destination import LOCK, check_destination, clear_leftovers, publish, working_in
from distgan.data.packing.staging import DAMAGED, PackOptions, Staging, chunks, origin, read_or_empty, stage
from distgan.data.packing.writer import StagingDamaged, write_shard
from distgan.data.remote.locations import INDEX, LATENTS, UNFINISHED
from distgan.data.shards.inspection import account
from distgan.data.shards.manifest import VERSION, Manifest, local_faults
from distgan.data.shards.opening import open_shards, refuse_damage
from distgan.data.shards.shardset import index_checksum
from distgan.data.sources.items import Source, digest
from distgan.data.sources.registry import open_source

SIZES = range(8, 1025)
_SHARD_BYTES = 128 * 10**6
_IMAGES_A_WORKER = 16
_SHARD_IMAGES = 10_000
_WORTH_KEEPING_BYTES = 200 * 10**6
_ENOUGH_FOR_A_WARNING = 2000
_PACKED_EARLIER = (
    "An earlier release packed these. If any has a colour profile, transparency or more than 8 bits, pack again with "
    "--overwrite."
)
# A log file gets a line now and then, a terminal a live bar.
bar = partial(tqdm, mininterval=0.2 if sys.stderr and sys.stderr.isatty() else 15)


@dataclass(frozen=True)
class Job:
    source: Source
    out: Path
    options: PackOptions
    overwrite: bool
    existing: Manifest | None
    """The set in `out`, unless it is to be replaced."""

    def report(self, manifest: Manifest, remarks: list[str], show: Callable[[str], None]) -> None:
        show(account(manifest, self.source, self.out, remarks))
        show(_sheet_lines(self.out))


def pack(
    source: str | Path, out: str | Path, size: int, *, show: Callable[[str], None] | None = None, **options: Any
) -> Manifest:
    """The same call goes on after an interruption, and does nothing once the set is whole.

    `show` gets an account of what was understood, for which a contact sheet is drawn in `out`.
    """
    job = open_job(source, out, size, **options)
    if any((job.out / UNFINISHED / LATENTS).glob("*.npy")) and not job.overwrite:
        raise UserError(f"{out} holds an interrupted `pack --latents`. Give that again, or drop it with --overwrite.")
    manifest, remarks = (job.existing, confirm(job)) if job.existing else pack_source(job.source, job.out, job.options)
    if show:
        job.report(manifest, remarks, show)
    return manifest


def open_job(
    source: str | Path,
    out: str | Path,
    size: int,
    *,
    labels: str | Path | None = None,
    split: str | None = None,
    condition: Kind | None = None,
    columns: tuple[str, ...] = (),
    text_encoding: str | None = None,
    skip_unmatched: bool = False,
    overwrite: bool = False,
    **pack_options: Any,
) -> Job:
    out, options = Path(out), PackOptions(size, **pack_options)
    _check_options(options)
    if condition == "none" and (labels or columns):
        option = "--labels" if labels else "--columns"
        raise UserError(f"`--condition none` packs no labels, so {option} would do nothing. Leave one of them out.")
    existing = check_destination(out)
    if overwrite or not existing:
        check_writable(out, "OUT")
    choice = LabelChoice(condition, columns, encoding=text_encoding)
    opened = open_source(source, labels, split, choice, skip_unmatched=skip_unmatched, strict=True)
    if opened.spec and (options.bands or options.intensity_range):
        option = "--bands" if options.bands else "--intensity-range"
        raise UserError(f"{option} cannot change a packed set, which holds 8-bit pictures. Pack the original images.")
    return Job(opened, out, options, overwrite, None if overwrite else existing)


def pack_source(source: Source, out: Path, options: PackOptions) -> tuple[Manifest, list[str]]:
    """With remarks on what was done to the images."""
    with packing_in(out) as work:
        manifest, remarks = write_pixels(source, work, options)
        publish(manifest, out)
    return manifest, remarks


@contextmanager
def packing_in(out: Path) -> Iterator[Path]:
    """The work folder. A refusal leaves nothing behind, unless that would be costly to make again."""
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    with working_in(out) as work:
        try:
            clear_leftovers(out)
            yield work
        except UserError as error:
            costly = sum(path.stat().st_size for path in work.iterdir()) >= _WORTH_KEEPING_BYTES
            costly = costly or any((work / LATENTS).glob("*.npy"))
            if isinstance(error, StagingDamaged) or not (costly or isinstance(error, PassingFault)):
                shutil.rmtree(work, ignore_errors=True)
                for folder in created:
                    with suppress(OSError):
                        folder.rmdir()
            raise


def write_pixels(source: Source, work: Path, options: PackOptions) -> tuple[Manifest, list[str]]:
    processes = usable_cores() if options.workers is None else options.workers
    if source.count is not None:
        processes = min(processes, source.count // _IMAGES_A_WORKER)
    staging = _resumed(source, work, options)
    with Workers(operator.call, processes if processes > 1 else 0) as workers:
        remarks = _stage(source, staging, options, workers)
        return _write(source, staging, options, workers), remarks


def job_identity(source: Source, options: PackOptions) -> str:
    return digest([VERSION, READING_VERSION, source.fingerprint(), options])


def _resumed(source: Source, work: Path, options: PackOptions) -> Staging:
    identity, record = job_identity(source, options), work / "job"
    same = record.exists() and record.read_text() == identity
    if record.exists() and not same:
        notify("The source, the options or distgan have changed since the interrupted `pack`, so it starts anew.")
    for path in list(work.iterdir()):
        if path.name not in ((LOCK, "job", "images", "journal", LATENTS) if same else (LOCK,)):
            remove(path)
    write_text(record, identity)
    staging = Staging(work, source.condition)
    if staging.count:
        notify(f"Going on after {staging.count:,} images.")
    return staging


def _stage(source: Source, staging: Staging, options: PackOptions, workers: Workers) -> list[str]:
    """Encodes the images that are not staged yet, and judges all. Returns the remarks."""

    def sound_images() -> tuple[np.ndarray, Callable[[int], str]]:
        kept = np.flatnonzero(staging.records()["channels"] != DAMAGED)
        return staging.records()["traits"][kept], lambda number: source.name_at(kept[number])

    reading = survey.Reading.of(source.items(), options.intensity_range, options.bands)
    remaining = chunks(itertools.islice(source.items(), staging.count, None), options.size)
    with bar(None, "packing", source.count, initial=staging.count, unit="image") as progress:
        for records, data in workers.map(partial(stage, options, reading, staging.kind, chunk) for chunk in remaining):
            staging.append(records, data)
            progress.update(len(records))
            is_time = staging.count - len(records) < _ENOUGH_FOR_A_WARNING <= staging.count
            if is_time and (doubt := survey.objection(*sound_images(), reading)):
                notify(f"Unless later images differ, `pack` will stop at its end. {doubt}")
    if not options.skip_damaged:
        refuse_damage(staging.damage(), "--skip-damaged")
    traits, name_of = sound_images()
    if not len(traits):
        raise UserError("The source has no image that can be read.")
    if reading.intensity_range and not reading.scales_8_bits and not traits["deep"].any():
        raise UserError(
            "--intensity-range is for images of more than 8 bits, and there are none; or for 8-bit images that "
            "all stay within a range below 128, such as 0,1."
        )
    if objection := survey.objection(traits, name_of, reading):
        raise UserError(objection)
    return survey.remarks(traits, name_of)


def _write(source: Source, staging: Staging, options: PackOptions, workers: Workers) -> Manifest:
    """The shards and their index, in the work folder."""
    journal, offsets, index = staging.records(), staging.offsets(), staging.data.with_name(INDEX)
    order = np.argsort(journal["rank"], kind="stable")
    order = order[journal["channels"][order] != DAMAGED]
    values, earlier = journal["condition"][order], source.spec or options
    spec = DataSpec(
        size=options.size,
        channels=3 if journal["channels"].max() == 3 else 1,
        condition=with_moments(source.condition, values),
        intensity_range=earlier.intensity_range,
        bands=earlier.bands,
    )
    most = options.shard_size or min(_SHARD_IMAGES, max(1, _SHARD_BYTES * len(order) // int(journal["size"].sum())))
    parts = np.array_split(order, -(-len(order) // most))
    keys = itertools.accumulate(map(len, parts), initial=0)
    write = partial(write_shard, staging.data, spec, options.encoding)
    tasks = (partial(write, n, next(keys), np.array(journal[part]), offsets[part]) for n, part in enumerate(parts))
    entries = []
    with atomic(index) as unfinished, open(unfinished, "wb") as file:
        for entry, records in bar(workers.map(tasks), "writing", len(parts), unit="shard"):
            entries.append(entry)
            file.write(records.tobytes())
    return Manifest(
        count=len(order),
        spec=spec,
        class_counts=kind_of(spec.condition).counts(values),
        sizes={f"{spec.size}x{spec.size}": len(order)},
        encoding=options.encoding,
        seed=options.seed,
        source_checksum=_source_checksum(journal["origin"], source, options, READING_VERSION),
        left_out=tuple(sorted(staging.damage())),
        index_checksum=index_checksum(index),
        shards=tuple(entries),
    )


def confirm(job: Job, latents: tuple[str, bool] | None = None) -> list[str]:
    """That the set in the folder is the one that was asked for, with this VAE's checksum and flips. Returns remarks."""
    manifest, source, out, options = job.existing, job.source, job.out, job.options
    assert manifest
    if latents != ((held := manifest.spec.latents) and (held.checksum, held.mirrored)):
        what = f"latents of {held}{'' if held.mirrored else ', without flips'}" if held else "no latents"
        raise UserError(f"{out} holds a set with {what}. Choose another folder, or replace it with --overwrite.")
    if options.shard_size and (most := max(shard.count for shard in manifest.shards)) > options.shard_size:
        raise UserError(f"{out} has shards of {most:,} images. For --shard-size to act, add --overwrite.")
    another = UserError(f"{out} holds another packed set. Choose another folder, or replace it with --overwrite.")
    if manifest.spec.size != options.size or source.count not in (None, manifest.count + len(manifest.left_out)):
        raise another
    if local_faults(str(out), manifest) or not (out / INDEX).exists():
        raise UserError(f"{out} holds a packed set with missing or cut files. Replace it with --overwrite.")
    items = bar(source.items(), "comparing", source.count, unit="image", leave=False)
    origins = np.fromiter((origin(item, read_or_empty(item)) for item in items), np.uint64)
    by_version = [_source_checksum(origins, source, options, n) for n in range(1, READING_VERSION + 1)]
    if manifest.source_checksum not in by_version:
        raise another
    notify(f"{out} is packed already.")
    if (out / UNFINISHED).exists():
        with working_in(out) as work:
            shutil.rmtree(work, ignore_errors=True)
    return [] if manifest.source_checksum == by_version[-1] else [_PACKED_EARLIER]


def _source_checksum(origins: np.ndarray, source: Source, options: PackOptions, version: int) -> str:
    bounds = options.intensity_range and tuple(map(float, options.intensity_range))
    deciding = (options.size, options.channels, options.encoding, bounds, options.bands, options.seed)
    return digest(
        [np.sort(origins), source.condition.kind, source.condition.names, deciding, *[version] * (version > 1)]
    )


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
