"""`pack --latents`: the main rank packs the pixels, and then all ranks encode them."""

import itertools
import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from distgan.config.data import Latents
from distgan.core.errors import UserError, notify
from distgan.core.files import atomic, remove, remove_partials, sha256_of, write_json, write_text
from distgan.data.loading.reader import Batches, Reader
from distgan.data.loading.workers import Workers
from distgan.data.packing.destination import publish
from distgan.data.packing.pack import Job, bar, confirm, job_identity, open_job, packing_in, write_pixels
from distgan.data.remote.locations import INDEX, LATENTS
from distgan.data.shards.manifest import LATENTS_VERSION, LatentFiles, Manifest, ShardEntry, local_faults
from distgan.data.shards.opening import open_packed
from distgan.data.shards.shardset import index_checksum
from distgan.runtime.ranks import Runtime, start_runtime
from distgan.vae.files import VaeFiles, find_vae
from distgan.vae.networks import Encoder

_PIXELS, _ENCODING = "pixels.json", "encoding"
_SMALLEST_SIDE = 4
_LEAST_STD = 1e-4  # of a channel that is constant over the set


def pack_latents(
    source: str | Path,
    out: str | Path,
    size: int,
    vae: str,
    *,
    flips: bool = True,
    show: Callable[[str], None] | None = None,
    **options: Any,
) -> Manifest:
    """Collective. Otherwise as `pack`, whose options it takes."""
    runtime, jobs, remarks = start_runtime(), list[Job](), list[str]()
    runtime.on_main(lambda: jobs.append(open_job(source, out, size, **options)))
    first = runtime.on_main(lambda: find_vae(vae))
    checksum = first.checksum

    def confirmed() -> Manifest | None:
        remarks.extend(confirm(jobs[0], (checksum, flips)) if jobs[0].existing else ())
        return jobs[0].existing

    def pixels() -> tuple[Path, Manifest]:
        work = held.enter_context(packing_in(jobs[0].out))
        return work, _pixels(jobs[0], work, f"{checksum} {flips}", remarks)

    if not (manifest := runtime.on_main(confirmed)):
        files = runtime.together(lambda: first if runtime.is_main else _found_again(first))
        encoder = runtime.together(lambda: _checked(Encoder(files, runtime.device), size))
        with ExitStack() as held:
            work, plain = runtime.on_main(pixels)
            runtime.together(lambda: _check_channels(encoder, plain))
            _encode(work, plain, encoder, flips, runtime)
            manifest = whole = _with_latents(work, plain, encoder, flips, runtime)
            runtime.on_main(lambda: publish(whole, jobs[0].out))
    if show and runtime.is_main:
        jobs[0].report(manifest, remarks, show)
    return manifest


def _found_again(files: VaeFiles) -> VaeFiles:
    """Another machine may have a Hub cache of its own."""
    return files if files.folder.is_dir() else find_vae(f"{files.name}@{files.revision}")


def _checked(encoder: Encoder, size: int) -> Encoder:
    factor = encoder.factor
    if size % factor or size < _SMALLEST_SIDE * factor:
        nearest = max(round(size / factor), _SMALLEST_SIDE) * factor
        raise UserError(
            f"This VAE shrinks each side {factor} times, so --size must be a multiple of {factor}, from "
            f"{_SMALLEST_SIDE * factor} on. Use --size {nearest}."
        )
    return encoder


def _check_channels(encoder: Encoder, manifest: Manifest) -> None:
    if manifest.spec.channels not in (1, encoder.image_channels):
        raise UserError(
            f"This VAE takes images of {encoder.image_channels} channel(s). Add --channels 1, or use another VAE."
        )


def _pixels(job: Job, work: Path, encoding: str, remarks: list[str]) -> Manifest:
    """Leaves the shards in the work folder, beside those latents of an interrupted start that still hold."""
    folder, record, identity = work / LATENTS, work / _PIXELS, job_identity(job.source, job.options)
    if any(folder.glob("*.npy")) and (folder / _ENCODING).read_text() != encoding:
        if not job.overwrite:
            raise UserError(
                f"The interrupted `pack` in {job.out} had another VAE, or differed in --no-flips. Give the same "
                "command again, or drop its work with --overwrite."
            )
        remove(folder)
    done = json.loads(record.read_bytes()) if record.exists() else {}
    manifest = Manifest.model_validate(done["manifest"]) if done.get("identity") == identity else None
    if not manifest or local_faults(str(work), manifest) or not (work / INDEX).exists():
        manifest, found = write_pixels(job.source, work, job.options)
        write_json(record, done := {"identity": identity, "manifest": manifest.model_dump(), "remarks": found})
    remarks += done["remarks"]
    write_text(folder / _ENCODING, encoding)
    remove_partials(folder, ".*")
    return manifest


def _parts(work: Path, count: int) -> dict[Path, range]:
    """Each file's samples. A file is what a kill can lose and what a rank takes, whatever the number of ranks."""
    length = 16 * min(-(-count // 4096), 64)
    starts = enumerate(range(0, count, length))
    return {work / LATENTS / f"{number:06d}.npy": range(at, min(at + length, count)) for number, at in starts}


def _encode(work: Path, manifest: Manifest, encoder: Encoder, flips: bool, runtime: Runtime) -> None:
    spec, parts, views = manifest.spec, _parts(work, manifest.count), 1 + flips
    missing = runtime.on_main(lambda: [path for path in parts if not path.exists()])
    if runtime.is_main and len(missing) < len(parts):
        notify(f"Going on after {manifest.count - sum(len(parts[path]) for path in missing):,} encoded images.")
    step = max(1, encoder.batch_size(spec.size) // views)
    own = {
        path: np.split(np.array(parts[path]), range(step, len(parts[path]), step))
        for path in missing[runtime.rank :: runtime.world_size]
    }

    def encode() -> None:
        if not work.is_dir():
            raise UserError(f"One machine cannot see {work.parent}. Put OUT on a file system that all of them share.")
        encoder.prepare_for(manifest.count * views * spec.size**2)
        read = Batches(Reader(open_packed(str(work), manifest)), spec.size, spec.channels)
        title = "encoding" + " rank 0's share" * (runtime.world_size > 1)
        total = sum(len(parts[path]) for path in own)
        with (
            Workers(read, 0 if runtime.device.type == "cpu" else 2) as workers,
            bar(None, title, total, unit="image", disable=not runtime.is_main) as progress,
        ):
            batches = workers.map(itertools.chain.from_iterable(own.values()))
            for path, numbers in own.items():
                moments = []
                for pixels, _ in itertools.islice(batches, len(numbers)):
                    images = torch.from_numpy(pixels).to(runtime.device)
                    both = torch.stack([images, images.flip(2)][:views], 1)
                    moments.append(encoder(both.flatten(0, 1)).unflatten(0, (-1, views)))
                    progress.update(len(images))
                if not (whole := torch.cat(moments)).isfinite().all():
                    raise UserError(f"The VAE '{encoder.files.name}' gives values that are not finite. Use another.")
                with atomic(path) as partial:
                    np.save(partial, whole.contiguous().cpu().numpy())

    runtime.together(encode)


def _with_latents(work: Path, manifest: Manifest, encoder: Encoder, flips: bool, runtime: Runtime) -> Manifest:
    """Writes their index, and measures them."""
    paths, files, spec = list(_parts(work, manifest.count)), encoder.files, manifest.spec
    shares = runtime.on_each(lambda: {path: _survey(path) for path in paths[runtime.rank :: runtime.world_size]})
    entries, places, sums = zip(*(shares[n % len(shares)][path] for n, path in enumerate(paths)), strict=True)
    side = spec.size // encoder.factor
    first, second = np.sum(sums, 0) / (manifest.count * (1 + flips) * side**2)
    mean, (square, variance) = first[: encoder.channels], np.split(second, 2)
    latents = Latents(
        vae=files.name,
        revision=files.revision,
        checksum=files.checksum,
        image_size=spec.size,
        image_channels=spec.channels,
        size=side,
        mirrored=flips,
        mean=tuple(mean),
        std=tuple(np.sqrt(np.maximum(square + variance - mean**2, _LEAST_STD**2))),
    )

    def write_index() -> str:
        index = np.concatenate(list(open_packed(str(work), manifest).records()))
        index["offset"], index["checksum"], index["span"] = np.concatenate(places).T
        index["shard"] = np.repeat(range(len(entries)), [entry.count for entry in entries])
        index["lead"], index["size"] = 0, index["span"]
        with atomic(work / LATENTS / INDEX) as partial:
            index.tofile(partial)
        return index_checksum(work / LATENTS / INDEX)

    stored = LatentFiles(index_checksum=runtime.on_main(write_index), shards=entries)
    changes = {"version": LATENTS_VERSION, "spec": spec.model_copy(update={"latents": latents}), "latents": stored}
    return manifest.model_copy(update=changes)


def _survey(path: Path) -> tuple[ShardEntry, np.ndarray, np.ndarray]:
    """A file's entry; each sample's offset, checksum and length; and each channel's sum and sum of squares."""
    moments, size = np.load(path), path.stat().st_size
    start, span = size - moments.nbytes, moments[0].nbytes
    places = [(start + n * span, xxhash.xxh3_64_intdigest(sample.data), span) for n, sample in enumerate(moments)]
    blocks = (block.double() for block in torch.from_numpy(moments).flatten(0, -2).split(2**16))
    sums = np.sum([torch.stack([block.sum(0), block.square().sum(0)]).numpy() for block in blocks], 0)
    entry = ShardEntry(name=path.name, count=len(moments), bytes=size, sha256=sha256_of(path))
    return entry, np.array(places, np.uint64), sums
