"""Finding a VAE's two files, in a folder or on the Hugging Face Hub, and telling one VAE from another."""

import functools
import hashlib
import importlib.util
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from distgan.config.data import Latents
from distgan.core.errors import PassingFault, UserError
from distgan.core.files import sha256_of, weights_cache
from distgan.core.hub import REPOSITORY, answers
from distgan.core.waits import waiting_for

VARIABLE = "DISTGAN_VAE"
CONFIG, WEIGHTS = "config.json", "diffusion_pytorch_model.safetensors"
_PLACES = ("", "vae/")  # a repository of its own, or a whole pipeline's
_HUB_NAME = re.compile(rf"(?:hf:/*)?({REPOSITORY})(?:@([\w./-]+))?", re.ASCII)
_EXPECTED = f"A VAE is a diffusers model with a {CONFIG} and a {WEIGHTS}, such as stabilityai/sd-vae-ft-ema."


class VaeFiles(NamedTuple):
    folder: Path
    name: str
    revision: str
    checksum: str


def find_vae(name: str) -> VaeFiles:
    """A folder, or `OWNER/NAME[@REVISION]`."""
    if not importlib.util.find_spec("diffusers"):
        raise UserError("Latents need an extra. Run: pip install 'distgan[latents]'")
    if name and (root := Path(name).expanduser().absolute()).is_dir():
        folder = next((root / place for place in _PLACES if class_in(root / place)), None)
        if not folder or not (folder / WEIGHTS).is_file():
            raise UserError(f"'{name}' has no {WEIGHTS if folder else 'config of an autoencoder'}. {_EXPECTED}")
        checksum = _checksum(folder)
        return VaeFiles(folder, str(root), f"sha256:{checksum}", checksum)
    if not (parts := _HUB_NAME.fullmatch(name)):
        raise UserError(f"The VAE '{name}' is neither a folder nor a name on the Hugging Face Hub. {_EXPECTED}")
    folder, commit = _from_hub(*parts.groups())
    return VaeFiles(folder, parts[1], commit, _checksum(folder))


def vae_of(latents: Latents) -> VaeFiles:
    """The very one that made these latents."""
    is_folder = os.path.isabs(latents.vae)
    name = os.environ.get(VARIABLE) or (latents.vae if is_folder else f"hf:{latents.vae}@{latents.revision}")
    remedy = f"These latents need the VAE {latents}. Set {VARIABLE} to a folder with a copy of it."
    if os.path.isabs(name) and not os.path.isdir(name):
        raise UserError(f"There is no folder '{name}'. {remedy}")
    if (files := find_vae(name)).checksum != latents.checksum:
        raise UserError(f"The VAE in '{files.folder}' has been changed, or is another one. {remedy}")
    return files


def class_in(folder: Path) -> str | None:
    """The name of the autoencoder's class in diffusers."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        name = json.loads((folder / CONFIG).read_bytes())["_class_name"]
        return name if name.startswith("Autoencoder") else None
    return None


def _checksum(folder: Path) -> str:
    """Keys with an underscore say where and by which release the files were saved."""
    config = {key: value for key, value in json.loads((folder / CONFIG).read_bytes()).items() if key[:1] != "_"}
    return hashlib.sha256(json.dumps([config, sha256_of(folder / WEIGHTS)], sort_keys=True).encode()).hexdigest()


@waiting_for("outside")
def _from_hub(repository: str, revision: str | None) -> tuple[Path, str]:
    """The folder, and its commit. Downloads go to distgan's cache, which a job can see; the Hub's own comes last."""
    from huggingface_hub import hf_hub_download

    cause = "it is another kind of model"

    def fetch(cache: Path | None, cached: bool) -> tuple[Path, str] | None:
        nonlocal cause
        download = functools.partial(hf_hub_download, repository, cache_dir=cache, local_files_only=cached)
        for place in _PLACES:
            try:
                folder = Path(download(place + CONFIG, revision=revision)).parent
                commit = (folder.parent if place else folder).name
                if class_in(folder):
                    download(place + WEIGHTS, revision=commit)
                    return folder, commit
            except Exception as error:  # the Hub's client raises its own, its HTTP library's and built-in errors
                cause = type(error).__name__ if cache else cause
        return None

    if re.fullmatch("[0-9a-f]{40}", revision or "") and (found := fetch(weights_cache(), cached=True)):
        return found
    online = answers(repository, CONFIG)
    if found := fetch(weights_cache(), cached=not online) or fetch(None, cached=True):
        return found
    if online:
        raise UserError(
            f"'{repository}' is no folder, and the Hugging Face Hub gave no VAE of that name at {revision or 'main'} "
            f"({cause}). {_EXPECTED} A gated or private one needs HF_TOKEN."
        )
    raise PassingFault(
        f"The VAE '{repository}' is no folder, and the Hugging Face Hub cannot be reached. On a machine with internet, "
        f"run `hf download {repository}{f' --revision {revision}' * bool(revision)} --local-dir FOLDER`, and copy the "
        f"folder here. Give it to --latents, and to other commands as {VARIABLE}=FOLDER."
    )
