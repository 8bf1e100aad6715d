"""What scoring reads from a snapshot's folder without loading its networks."""

from pathlib import Path

from distgan.config.plugin_code import running_code
from distgan.config.plugins import require_trusted
from distgan.core.files import sha256_of
from distgan.data.sources.items import digest
from distgan.runs.folder import read_object
from distgan.snapshots.snapshot import CONFIG


def model_fingerprint(folder: Path) -> str:
    """Of all that decides the samples: weights, settings, class names, the prior, and a plug-in's code."""
    files = [sha256_of(folder / name) for name in ("generator.safetensors", "prior.safetensors", CONFIG)]
    architecture = str(read_object(folder / CONFIG).get("generator", {}).get("architecture", ""))
    return digest([*files, running_code(require_trusted(architecture))])
