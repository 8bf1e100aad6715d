"""Paths and URLs of shards: what a pattern stands for, and how to name it without its secrets."""

import glob
import itertools
import os

from braceexpand import braceexpand

from distgan.core.credentials import without_credentials, without_user
from distgan.core.errors import UserError

MANIFEST = "manifest.json"
INDEX = "index.bin"
LATENTS = "latents"
UNFINISHED = ".packing"
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_SHARDS = 200_000
_SCHEMES = ("http", "https", "s3", "gs", "gcs", "hf")


def is_remote(path: str) -> bool:
    return path.partition("://")[0] in _SCHEMES and "://" in path


def split_query(path: str) -> tuple[str, str]:
    at = path.find("?") if path.startswith(("http://", "https://")) else -1
    return (path, "") if at < 0 else (path[:at], path[at:])


def shown(path: str) -> str:
    """Without the password or the signed query."""
    return without_credentials(split_query(without_user(path))[0])


def join(folder: str, name: str) -> str:
    base, query = split_query(folder)
    return f"{base.rstrip('/')}/{name}{query}"


def is_shard(path: str) -> bool:
    return split_query(path)[0].lower().endswith(SHARD_SUFFIXES)


def is_folder_url(url: str) -> bool:
    return not (is_shard(url) or "{" in url or glob.has_magic(split_query(url)[0]))


def expand_braces(pattern: str) -> list[str]:
    try:
        paths = list(itertools.islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except ValueError:
        raise UserError(f"The braces in {shown(pattern)} do not match. Write a range as {{000..123}}.") from None
    if len(paths) > MAX_SHARDS:
        raise UserError(f"{shown(pattern)} stands for more than the limit of {MAX_SHARDS:,} shards.")
    return list(dict.fromkeys(paths))


def local_path(path: str) -> str:
    path = path.removeprefix("file://")
    if not path:  # which would stand for the working directory
        raise UserError("A path is empty. Is a shell variable unset?")
    if not os.path.exists(path) and (path.startswith("pipe:") or "://" in path):
        kind = path.partition(":")[0]
        raise UserError(f"`{kind}:` is not read. Give a path, or a URL with https://, s3://, gs:// or hf://.")
    return os.path.expanduser(path)


def as_folder(path: str) -> str:
    """A manifest stands for its folder."""
    base, query = split_query(path)
    return (os.path.dirname(base) or ".") + query if os.path.basename(base) == MANIFEST else path


def local_shards(path: str) -> list[str]:
    """The shards that a folder, a file, a glob or a brace pattern stands for."""
    if os.path.isdir(path):
        refuse_unfinished(path)
        if os.path.exists(join(path, INDEX)) and os.path.exists(join(path, "shard-000000.tar")):
            raise UserError(f"{path} is a packed set that has lost its {MANIFEST}. Copy or pack it again.")
        shards = [join(path, name) for name in sorted(os.listdir(path)) if is_shard(name) and name[0] != "."]
    elif os.path.exists(path):
        shards = [path] if is_shard(path) else []
    else:
        shards = [match for pattern in expand_braces(path) for match in _matches(pattern)]
    if not shards:
        raise UserError(f"{path} holds no shards (.tar files). Make some with `distgan pack {path} OUT --size N`.")
    for folder in {os.path.dirname(shard) for shard in shards}:
        refuse_unfinished(folder)
    return list(dict.fromkeys(map(os.path.abspath, shards)))


def refuse_unfinished(folder: str) -> None:
    if os.path.isdir(os.path.join(folder, UNFINISHED)) and not os.path.exists(os.path.join(folder, MANIFEST)):
        raise UserError(f"{folder} is only partly packed. Run the same `distgan pack` command again to finish it.")


def _matches(pattern: str) -> list[str]:
    if os.path.isfile(pattern):
        return [pattern]
    if pattern.startswith("hf:"):
        raise UserError(f"{pattern} is a Hugging Face data set. Run `distgan pack {pattern} OUT --size N` first.")
    if not glob.has_magic(pattern):
        raise UserError(f"{pattern} does not exist or is no shard. Check the path.")
    if matches := sorted(filter(is_shard, glob.glob(pattern, recursive=True))):
        return matches
    raise UserError(f"No shard matches {pattern}. Check the pattern.")


def is_pattern(path: str) -> bool:
    return (glob.has_magic(path) or "{" in path) and not os.path.exists(path)
