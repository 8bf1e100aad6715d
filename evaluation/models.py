"""What scoring reads from a snapshot's folder without loading its networks."""

import json
from pathlib import Path
from typing import Any

from distgan.config.plugin_code import running_code
from distgan.config.plugins import require_trusted
from distgan.data.items import digest
from distgan.files import sha256_of
from distgan.inference.snapshots import CONFIG


def model_fingerprint(folder: Path) -> str:
    """Of all that decides the samples: weights, settings, class names, the prior, and a plug-in's code."""
    files = [sha256_of(folder / name) for name in ("generator.safetensors", "prior.safetensors", CONFIG)]
    architecture = str(_config(folder).get("generator", {}).get("architecture", ""))
    return digest([*files, running_code(require_trusted(architecture))])


def is_imported(folder: Path) -> bool:
    return bool(_config(folder).get("origin"))


def _config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (ValueError, RecursionError):  # loading the snapshot names the damage
        return {}
    return config if isinstance(config, dict) else {}
