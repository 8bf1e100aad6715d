"""A quick look at the data before a job is queued."""

from pathlib import Path

from distgan.core.errors import UserError
from distgan.data.remote.locations import as_folder, expand_braces, is_remote, join, local_path, local_shards
from distgan.data.shards.manifest import local_manifest, local_size, size_fault

NO_PATH = "No data was given. Set data.path to a folder written by `distgan pack`, or to other shards."


def check_data_present(path: str | Path | None) -> None:
    """A URL is only checked for its form: a login node may have other access than the job will."""
    if not path:
        raise UserError(NO_PATH)
    if is_remote(str(path)):
        expand_braces(str(path))
        return
    folder = as_folder(local_path(str(path)))
    manifest = local_manifest(folder)
    if manifest is None:
        local_shards(folder)
        return
    for shard in manifest.shards:
        if fault := size_fault(join(folder, shard.name), local_size(join(folder, shard.name)), shard.bytes):
            raise UserError(fault)
